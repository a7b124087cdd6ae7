"""No thread of ours imports anything, so the host never finds a module half made, and a forked job loads nothing."""

import gzip
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.log import COMMAND, ROOT, python, stored

SPY = """
import _thread, os, sys
hosts_threads, late = {_thread.get_ident()}, []
def note(event, args):
    if event == "import" and _thread.get_ident() not in hosts_threads:
        late.append(args[0])
sys.addaudithook(note)

def new_modules():
    return sorted(set(late) & set(sys.modules))
"""
# Each dialect, whole and streamed, with text and faults that take the rarer paths.
TRAFFIC = """
import gzip, json, httpx2, breakwatch
from tests.support.chat import DIALECTS, Chat
from tests.support.log import Log, tick

def answer(request):
    body = reply if isinstance(reply, str) else json.dumps(reply)
    return httpx2.Response(200, headers={"content-encoding": "gzip"}, content=iter([gzip.compress(body.encode())]))

client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(answer)))
for dialect in DIALECTS:
    log = Log(dialect, streamed=dialect in ("anthropic", "chat"))
    log.talk(3, Chat(messages=["Größe: " + "表" * 500, "Ja."]), tick)
    for line in log.lines:
        reply = line["response"]
        client.post(line["url"], json=line["request"])
client.post(line["url"], content=b"{")
assert breakwatch.flush(60)
breakwatch.runtime.intake.intake.stop()
assert new_modules() == [], new_modules()
"""
THREADED_CALLS = """
import openai, breakwatch
from concurrent.futures import ThreadPoolExecutor
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="dummy", max_retries=0)
if sys.argv[2] == "wrap":
    breakwatch.wrap(client)

def ask(number):
    hosts_threads.add(_thread.get_ident())
    client.chat.completions.create(model="gpt-4.1", messages=[{"role": "user", "content": f"Question {number}"}])

with ThreadPoolExecutor(8) as pool:
    list(pool.map(ask, range(80)))
assert breakwatch.flush(60) and new_modules() == [], new_modules()
"""


@pytest.mark.parametrize("content", ["text", "hashes"])
def test_whatever_is_recorded(store, content):
    python(SPY + TRAFFIC, env={"BREAKWATCH_CONTENT": content})
    assert len(stored()) == 25


def test_with_a_store_that_must_be_migrated(db):
    db.write_bytes(gzip.decompress((Path(__file__).parents[1] / "storage/released/0001-text.db.gz").read_bytes()))
    python(SPY + TRAFFIC)
    assert len(stored()) > 25


def test_with_exporters_of_our_own(collector):
    python(SPY + TRAFFIC, env={**collector.environment, "BREAKWATCH_RUN_ID": "1"})
    assert len(collector.spans()) == 25


@pytest.mark.parametrize("way", ["wrap", "run"])
def test_beside_an_sdk_that_is_called_from_many_threads(provider, way):
    program = [sys.executable, "-c", SPY + THREADED_CALLS, provider.url, way]
    done = subprocess.run([*COMMAND, "run", "--", *program] if way == "run" else program, capture_output=True, cwd=ROOT)
    assert (done.returncode, len(stored())) == (0, 80), done.stderr


def test_a_library_of_ours_that_the_host_imports_first_under_install(provider):
    code = """
import breakwatch
breakwatch.install()
import genai_prices  # it imports httpx2, which is hooked
import httpx2
from tests.support.chat import Chat
httpx2.post(sys.argv[1] + "/v1/messages", json=Chat().ask().body())
assert breakwatch.flush(60) and new_modules() == [], new_modules()
"""
    assert (python(SPY + code, provider.url).stderr, len(stored())) == ("", 1)


def test_a_forked_job_loads_nothing(store):
    code = """
import os, sys, httpx2, breakwatch
from tests.support.chat import Chat
reply = {"type": "message", "content": [], "usage": {"input_tokens": 3, "cache_creation_input_tokens": 2000}}
client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply))))
body = Chat().ask().body()  # making it may import
before = set(sys.modules)
if not (pid := os.fork()):
    client.post("http://127.0.0.1:9/v1/messages", json=body)
    print(breakwatch.flush(60), *set(sys.modules) - before, flush=True)
    os._exit(0)
os.waitpid(pid, 0)
"""
    assert (python(code).stdout, len(stored())) == ("True\n", 1)
