import re
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.log import COMMAND


@contextmanager
def proxying(upstream, *options):
    """`breakwatch proxy` in a process of its own, with its `url`. Afterwards it has its standard error in `said`."""
    command = [*COMMAND, "proxy", "--upstream", upstream, "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy, ExitStack() as stack:
        proxy.closed_with_it = stack.enter_context
        try:
            proxy.url = next(found[1] for line in proxy.stderr if (found := re.match(r"Relaying (\S+)", line)))
            yield proxy
            if not getattr(proxy, "is_stopping", False):
                proxy.terminate()
            proxy.said = proxy.stderr.read()
            assert proxy.wait() == 0, proxy.said
            assert "internal error" not in proxy.said
        finally:
            proxy.kill()
