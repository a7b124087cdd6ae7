"""The built wheel, away from the checkout."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support.log import ROOT


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files_of(package):
    found = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(package) for path in found}


def test_it_holds_every_file_under_one_top_level_name(unpacked):
    assert files_of(unpacked / "breakwatch") == files_of(ROOT / "breakwatch")
    assert [path.name for path in unpacked.iterdir() if path.suffix != ".dist-info"] == ["breakwatch"]


def test_the_demo_runs_from_it(unpacked, tmp_path):
    code = "import breakwatch.cli.main as main; print(main.__file__); main.main()"
    environment = os.environ | {"PYTHONPATH": str(unpacked), "PYTHONDONTWRITEBYTECODE": "1"}
    shown = subprocess.check_output([sys.executable, "-c", code, "demo"], cwd=tmp_path, env=environment, text=True)
    assert shown.startswith(str(unpacked))
    assert re.search(r"^1\. A timestamp in system > Environment", shown, re.MULTILINE)
