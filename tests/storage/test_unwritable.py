"""A store that cannot be written is still read, and a write to it names the cause."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from tests.runtime.processes import ON_A_THREAD, host
from tests.storage.test_formats import RELEASED
from tests.support.log import COMMAND, clock_log, run, stored

# Root ignores a file's mode unless it gives that right up.
OBEYING_MODES = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []

# The kernel refuses every write to a file, as on a full disk. Only the figure for free space is made up.
ON_A_FULL_DISK = """
import resource, runpy, shutil
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
usage = shutil.disk_usage
shutil.disk_usage = lambda path: usage(path)._replace(free=0)
runpy.run_module("breakwatch", run_name="__main__")
"""


def output_of(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def read_only(folder, *arguments):
    modes = {path: path.stat().st_mode for path in (folder, *folder.iterdir())}
    try:
        for path, mode in modes.items():
            path.chmod(mode & ~0o222)
        return output_of(*OBEYING_MODES, *COMMAND, *arguments)
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.mark.parametrize("state", ["closed", "killed", "killed, and copied without its index", "older format"])
def test_a_store_in_a_read_only_folder_is_read(state, provider, db):
    if state == "closed":
        run("import", "-", stdin=clock_log().text())
    elif state == "older format":
        db.write_bytes(gzip.decompress((RELEASED / "0001-text.db.gz").read_bytes()))
    else:
        host(provider, ON_A_THREAD + "talk('a', 3); breakwatch.flush(60); os.kill(os.getpid(), 9)", check=False)
    if "index" in state:
        db.with_name("store.db-shm").unlink()
    turns, why = read_only(db.parent, "turns", "--json"), read_only(db.parent, "why")
    pruned = read_only(db.parent, "prune", "--max-mb", 0)
    assert (turns.returncode, why.returncode) == (0, 0), turns.stderr + why.stderr
    assert (pruned.returncode, "is read-only" in pruned.stderr) == (2, True)
    assert [json.loads(line) for line in turns.stdout.splitlines()] == stored() != []


def test_a_full_disk_is_named_and_its_store_is_still_read(tmp_path):
    run("import", "-", stdin=clock_log().text())
    longer = clock_log(6).save(tmp_path / "longer.jsonl")
    imported, why = (output_of(sys.executable, "-c", ON_A_FULL_DISK, *each) for each in (["import", longer], ["why"]))
    assert "store.db: the disk is full" in " ".join(imported.stderr.split())
    assert "A timestamp in system > Environment" in why.stdout
