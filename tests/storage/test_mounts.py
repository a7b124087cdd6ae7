"""Real read-only and full file systems, mounted where only the test's own command sees them."""

import gzip
import json
import shlex
import subprocess

import pytest

from tests.runtime.processes import host
from tests.storage.test_formats import RELEASED
from tests.support.log import COMMAND, clock_log, run, stored

BREAKWATCH = shlex.join(COMMAND)
READ_ONLY = "mount --bind . . && mount -o remount,bind,ro $PWD && cd $PWD"


def mounted(script, folder):
    return subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=folder, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def may_mount(tmp_path):
    if mounted("mount -t tmpfs none .", tmp_path).returncode:
        pytest.skip("needs a mount namespace")


@pytest.mark.parametrize("state", ["closed", "killed", "killed, and copied without its index", "older format"])
def test_a_store_on_a_read_only_mount_is_read(state, provider, db):
    if state == "closed":
        run("import", "-", stdin=clock_log().text())
    elif state == "older format":
        db.write_bytes(gzip.decompress((RELEASED / "0001-text.db.gz").read_bytes()))
    else:
        host(provider, "talk('a', 3); breakwatch.flush(60); os.kill(os.getpid(), 9)", check=False)
    if "index" in state:
        db.with_name("store.db-shm").unlink()
    done = mounted(f"{READ_ONLY} && {BREAKWATCH} turns --json && {BREAKWATCH} why >&2", db.parent)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == stored() != []
    pruned = mounted(f"{READ_ONLY} && {BREAKWATCH} prune --max-mb 0", db.parent)
    assert (pruned.returncode, "is read-only" in pruned.stderr) == (2, True)


def test_a_full_disk_is_named_and_its_store_is_still_read(tmp_path):
    log = clock_log().save(tmp_path / "log.jsonl")
    longer = clock_log(6).save(tmp_path / "longer.jsonl")
    (disk := tmp_path / "disk").mkdir()
    script = f"""mount -t tmpfs -o size=2m none . && cd $PWD && export BREAKWATCH_DB=store.db
        {BREAKWATCH} import {log}; head -c 3M /dev/zero > filler
        {BREAKWATCH} import {longer}; {BREAKWATCH} why"""
    done = mounted(script, disk)
    assert "store.db: the disk is full" in done.stderr
    assert "A timestamp in system > Environment" in done.stdout
