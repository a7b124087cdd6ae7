"""`run` names the clients whose calls it missed, and `--proxy` then records them."""

import sys

import pytest

from tests.cli.test_run import under_run
from tests.support.log import stored

PROGRAM = """
import json, os, sys, urllib.request, requests
from tests.support.chat import Chat
url, body = os.environ[sys.argv[1]], json.dumps(Chat().ask().body("chat")).encode()
requests.post(url + "/chat/completions", data=body)
urllib.request.urlopen(url + "/models").read()
if "urllib" in sys.argv:
    urllib.request.urlopen(url + "/chat/completions", body).read()
print("OPENAI_BASE_URL" in os.environ)
"""


@pytest.mark.parametrize("client", ["urllib", "none"])
def test_a_missed_call_is_named_beside_those_that_were_seen(provider, monkeypatch, client):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    said = under_run(sys.executable, "-c", PROGRAM, "OPENAI_BASE_URL", client).stderr
    assert len(stored()) == 1
    for caveat in ("on the recorded calls only", "urllib or http.client", "breakwatch run --proxy -- COMMAND"):
        assert (caveat in said) == (client == "urllib")


def test_the_proxy_redirects_an_alias_and_keeps_its_gateway(provider, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_BASE", f"{provider.url}/v1")
    done = under_run(sys.executable, "-c", PROGRAM, "OPENAI_API_BASE", "urllib", options=["--proxy"])
    assert (done.stdout, len(stored())) == ("False\n", 2)
    assert "not recorded" not in done.stderr


def test_a_call_that_goes_round_the_proxy_is_named(provider, monkeypatch):
    monkeypatch.setenv("ITS_OWN_URL", f"{provider.url}/v1")
    done = under_run(sys.executable, "-c", PROGRAM, "ITS_OWN_URL", "urllib", options=["--proxy"])
    assert "They went round the proxy" in done.stderr
