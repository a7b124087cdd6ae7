"""docs/walkthrough.md, run as it is written."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.chat import prose
from tests.support.log import ROOT, rows, run, stored
from tests.support.postgres import free_port, wait_for_port

PAGE = (ROOT / "docs/walkthrough.md").read_text()
FILES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
REQUESTS = 24
PROVIDER = "https://api.anthropic.com"


def deploy(release, folder, provider):
    for name, code in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        lines = [line for line in code.splitlines() if "added in" not in line or line.endswith(release)]
        (folder / name).write_text("\n".join([f"# {name}", *lines]))
    variables = {"BREAKWATCH_RELEASE": release, "ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_API_KEY": "dummy"}
    command = [
        sys.executable,
        "-B",
        "-m",
        "uvicorn",
        "app.main:api",
        "--workers",
        "3",
        "--timeout-worker-healthcheck",  # on a busy machine, uvicorn kills a worker that is slow to start
        "300",
        "--port",
        str(port := free_port()),
    ]

    def post(number):
        url = f"http://127.0.0.1:{port}/tenant{number % 2}/tickets"
        httpx2.post(url, params={"ticket": prose((release, number), 40)}, timeout=300, verify=False).raise_for_status()

    with subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for_port(port)
            post(0)
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(post, range(1, REQUESTS)))
            wait_until_stored(release, server)
        finally:
            server.terminate()


def wait_until_stored(release, server):
    """A worker that is stopped gives up on its last turns at a deadline, which a busy machine can miss."""
    while len(run("turns", "--release", release, "--json", status=None).stdout.splitlines()) < REQUESTS:
        assert server.poll() is None
        time.sleep(0.2)


def shape(text):
    """Without the dates, figures and ids, which differ from run to run."""
    return re.sub(r"\b[A-Z][a-z]{2} \d+ [A-Z][a-z]{2}\b|\S*\d\S*", "", text).split()


def assert_the_page_shows(command, upstream=PROVIDER):
    shown = re.search(rf"\$ breakwatch {command}\n(.*?)```", PAGE, re.DOTALL)[1]
    print(output := run(*command.replace(PROVIDER, upstream).split()).stdout)
    printed = iter(shape(output))
    assert [word for word in shape(shown) if word != "..." and word not in printed] == []
    return output


def test_from_the_bill_to_the_verified_fix(provider, tmp_path, monkeypatch):
    (folder := tmp_path / "service").mkdir()
    (folder / "rules.md").write_text(prose("rules", 1500))
    monkeypatch.chdir(folder)
    deploy("1.9.0", folder, provider)
    deploy("1.10.0", folder, provider)
    text = assert_the_page_shows("compare 1.9.0 1.10.0")
    for place in ("Written at app/prompts.py:9", "Called from app/main.py:15 in classify"):
        assert place in text and place in PAGE
    [worse] = rows("compare", "1.9.0", "1.10.0")
    assert (worse["outcome"], worse["after"]["requests"], worse["after"]["read"]) == ("worse", REQUESTS, 0)

    assert "Written at app/prompts.py:9" in assert_the_page_shows("why --release 1.10.0")
    [planned] = rows("workloads", "--release", "1.10.0")
    assert_the_page_shows(f"verify --release 1.10.0 --upstream {PROVIDER} --max-usd 1", f"{provider.url} --yes")

    deploy("1.11.0", folder, provider)
    [mended] = rows("workloads", "--release", "1.11.0")
    promised, saved = (planned["input_usd"] - each for each in (planned["best_usd"], mended["input_usd"]))
    assert mended["plan"] == [] and saved == pytest.approx(promised, rel=0.1)
    text = assert_the_page_shows("why")
    assert text.startswith("A fix worked") and "Since release 1.11.0" in text
    assert "new in 1.10.0, gone since 1.11.0" in text
    assert rows("compare", "1.10.0", "1.11.0")[0]["outcome"] == "better"
    assert len(stored("--tag", "tenant=tenant1")) == 3 * REQUESTS / 2
