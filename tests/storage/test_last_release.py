"""A host on the last release, taken from git, shares a store with this one."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy as sa

from breakwatch.storage import Database
from breakwatch.storage.tables.totals import ALL as ROLLUPS
from tests.support.log import ROOT, clock_log, rows, run, statuses, stored

LAST_RELEASE = "5c4b41d"
HOST = """
import json, sys, httpx2, breakwatch
assert breakwatch.__file__.startswith(sys.argv[1])
client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply))))
for line in map(json.loads, sys.stdin):
    reply = line["response"]
    client.post("http://127.0.0.1:9/v1/messages", json=line["request"])
    print(breakwatch.flush(60), flush=True)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    archive = subprocess.run(["git", "archive", LAST_RELEASE, "breakwatch"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=(folder := tmp_path_factory.mktemp("release")), check=True)
    return folder


def host(folder):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", HOST, str(folder)], cwd=folder, text=True, **pipes)


def send(process, line):
    print(line, file=process.stdin, flush=True)
    assert process.stdout.readline() == "True\n"


@pytest.mark.parametrize("first", ["released", "current"])
def test_it_goes_on_recording_running_or_restarted(store, released, first):
    lines = clock_log(5).text().splitlines()
    with host(released) as running, host(ROOT) as current:
        send(running if first == "released" else current, lines[0])
        send(running, lines[1])
        run("why")
        send(current, lines[2])
        send(running, lines[3])
    with host(released) as restarted:
        send(restarted, lines[4])
    assert (statuses(stored()), rows("info")[0]["gaps"]) == (["cold", *["break"] * 4], [])
    assert rows("why")[0]["lost_tokens"] == sum(each["tokens"]["lost"] for each in stored())
    with closing(Database(store, create=False)) as database, database.transaction() as connection:
        for rollup in ROLLUPS:
            kept, counted = (sorted(connection.execute(each)) for each in (sa.select(rollup.table), rollup.query()))
            assert sum(map(tuple, kept), ()) == pytest.approx(sum(map(tuple, counted), ()))
    report = subprocess.run([sys.executable, "-m", "breakwatch", "why"], cwd=released, env=os.environ, stdout=-1)
    assert b"A timestamp in system > Environment" in report.stdout
