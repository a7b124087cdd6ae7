"""Plays the demo and saves a picture of the dashboard, or with --report docs/report.png one of the report."""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import breakwatch
from breakwatch.analysis.source.search import Project
from breakwatch.analysis.store import Store
from breakwatch.providers import tables
from breakwatch.storage.engines.database import Database
from breakwatch.tui.app import Dashboard


async def picture_of(db: str, size: tuple[int, int], keys: list[str]) -> str:
    source = Project(Path(breakwatch.__file__).parent / "demo")
    dashboard = Dashboard(Store(Database(db, create=False), tables.load(None)), "demo", project=source)
    async with dashboard.run_test(size=size) as pilot:
        while not (dashboard.scene and dashboard.scene.report and dashboard.scene.report.has_plans):
            await pilot.pause(0.1)
        for key in keys:
            await pilot.press(key)
            await pilot.pause(0.3)
        await pilot.pause(0.5)
        return dashboard.export_screenshot(title="breakwatch tui")


def save_report_picture(db: str, out: Path) -> None:
    page = Path(db).with_name("report.html")
    subprocess.run([sys.executable, "-m", "breakwatch", "report", "--db", db, "--output", page], check=True)
    browser = ["chromium", "--headless", "--no-sandbox", "--hide-scrollbars", f"--user-data-dir={page.parent}/profile"]
    shot = ["--window-size=1040,1040", f"--screenshot={out}", page.as_uri()]
    subprocess.run([*browser, *shot], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(132, 38), metavar=("COLUMNS", "LINES"))
    parser.add_argument("--keys", nargs="*", default=[], help="to press first")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "docs" / "dashboard.svg")
    parser.add_argument("--report", type=Path, metavar="PNG", help="save the report there, and not the dashboard")
    arguments = parser.parse_args()
    os.environ.pop("NO_COLOR", None)
    with tempfile.TemporaryDirectory() as folder:
        db = str(Path(folder, "demo.db"))
        subprocess.run([sys.executable, "-m", "breakwatch", "demo", "--db", db], check=True, capture_output=True)
        if arguments.report:
            save_report_picture(db, arguments.report.resolve())
            return
        picture = asyncio.run(picture_of(db, tuple(arguments.size), arguments.keys))
    # Without its web fonts, so that viewing the picture fetches nothing.
    picture = re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)  # some viewers drop leading blanks
    arguments.out.write_text(picture.replace("Fira Code,", "Menlo, Consolas, DejaVu Sans Mono,"), encoding="utf-8")


if __name__ == "__main__":
    main()
