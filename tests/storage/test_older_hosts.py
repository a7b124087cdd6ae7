"""Each release, taken from git, records into a store that this one then reads and upgrades."""

import json
import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy as sa

from breakwatch.storage import REVISION, Database
from breakwatch.storage.tables.totals import ALL as ROLLUPS
from tests.storage.test_formats import narrowed
from tests.support.log import ROOT, clock_log, rows, run, statuses, stored

RELEASES = {"eded889": "0001", "5c4b41d": "0002", "83ed0cb": "0002"}
KEY = "sk-" + "ant-" + "Vw3nQ8" * 6
HOST = """
import json, sys, httpx2, breakwatch
assert breakwatch.__file__.startswith(sys.argv[1])
client = breakwatch.wrap(httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply))))
for line in map(json.loads, sys.stdin):
    reply = line["response"]
    client.post("http://127.0.0.1:9/v1/messages", json=line["request"])
    print(breakwatch.flush(30), flush=True)
"""


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    archive = subprocess.run(["git", "archive", request.param, "breakwatch"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    folder = tmp_path_factory.mktemp(request.param, numbered=False)
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def host(folder):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", HOST, str(folder)], cwd=folder, text=True, **pipes)


def is_stored_by(process, line):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline() == "True\n"


def released_command(folder, *arguments, stdin=None):
    command = [sys.executable, "-m", "breakwatch", *arguments]
    return subprocess.run(command, cwd=folder, input=stdin, capture_output=True, text=True, check=True).stdout


def test_a_report_leaves_its_hosts_recording_and_an_upgrade_keeps_every_turn(store, released):
    lines = clock_log(5).text().splitlines()
    with host(released) as running:
        assert is_stored_by(running, lines[0])
        assert is_stored_by(running, lines[1])
        why = run("why", status=2 if "://" in store else 0)
        assert "`breakwatch upgrade`" in why.stderr
        assert ("A timestamp in system > Environment" in why.stdout) == ("://" not in store)
        assert "`breakwatch upgrade`" in run("prune", "--max-mb", 0, status=2).stderr
        assert is_stored_by(running, lines[2])
        before = list(map(json.loads, released_command(released, "turns", "--json").splitlines()))

        assert f"upgraded from format {RELEASES[released.name]} to format {REVISION}" in run("upgrade").stdout
        assert (narrowed(stored(), before), len(before)) == (before, 3)
        running.stdin.write(lines[3] + "\n")  # it must not write a row that lacks this format's figures
    with host(ROOT) as current:
        assert is_stored_by(current, lines[3])
        assert is_stored_by(current, lines[4])
    assert statuses(stored()) == ["cold", *["break"] * 4]
    assert rows("why")[0]["lost_tokens"] == sum(verdict["tokens"]["lost"] for verdict in stored())
    with closing(Database(store, create=False)) as database, database.transaction() as connection:
        for rollup in ROLLUPS:
            kept, counted = (sorted(connection.execute(query)) for query in (sa.select(rollup.table), rollup.query()))
            assert sum(map(tuple, kept), ()) == pytest.approx(sum(map(tuple, counted), ()))


def test_a_credential_that_it_stored_is_never_shown(released, tmp_path):
    log = clock_log(3)
    for line in log.lines:
        system = line["request"]["system"][0]
        system["text"] = system["text"].replace("## Environment\nTime:", f"## Key {KEY}\n{KEY}")
        line["tags"] = {"key": KEY}
        line["request"]["tools"][0]["name"] = line["response"]["model"] = KEY
    released_command(released, "import", "-", stdin=log.text())
    assert KEY in released_command(released, "export")
    run("report", "--text", "--output", report := tmp_path / "report.html")
    commands = "why", "why --json", "turns --json", "show 2", "export", "prefixes", "workloads", "whatif"
    shown = report.read_text() + "".join(run(*command.split()).stdout for command in commands)
    assert ("sk-***" in shown, KEY[7:19] in shown) == (True, False)
