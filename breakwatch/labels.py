"""The names that `breakwatch.prompt` gave its sections, kept beside the wire so that nothing extra is sent."""

from collections import OrderedDict
from contextlib import suppress

from breakwatch.exchange import Label

_MAX_KNOWN = 10_000

known: OrderedDict[str, Label] = OrderedDict()  # by the block's digest, in hex


def remember(digest: str, label: Label) -> None:
    """Takes no lock, which a forked child could inherit held. Each step is atomic, and a race only forgets a name."""
    known[digest] = label
    with suppress(KeyError):
        known.move_to_end(digest)
        if len(known) > _MAX_KNOWN:
            known.popitem(last=False)
