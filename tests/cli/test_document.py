"""`report`."""

import html
import os
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from breakwatch.cli import common
from tests.support.chat import Chat, prose
from tests.support.days import Days
from tests.support.log import COMMAND, Log, python, run

MARKUP = "<img src=x>Zebra```[a](b)"
LONG = "Zebra" * 600


def store_of(folder, *options, model=None, turns=6):
    def change(chat, turn):
        chat.sections[MARKUP] = f"Time: 2026-11-03 09:00:{turn:02} {MARKUP} {LONG}"

    log = Log()
    for number in range(3):
        sections = {"Zebra role": f"You are {MARKUP} {LONG}.\n{prose('role', 1500)}"}
        chat = Chat(sections=sections, tools={"Zebra_tool": prose("tool")}, model=model)
        log.talk(turns, chat, change, tags={"team": MARKUP}, conversation=f"{MARKUP}{number}{LONG[:150]}")
    log.talk(turns, chat, lambda chat, turn: chat.tools.update({f"Zebra_{turn % 2}_{turn // 3}": prose("more")}))
    run("import", log.save(folder / "log.jsonl"), "--db", folder / "s.db", "--release", "<img>" + "r" * 150, *options)
    return folder / "s.db"


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("store"))


def written(db, path, *options):
    run("report", "--db", db, "--output", path, *options)
    return path.read_text()


@pytest.mark.parametrize("name", ["r.html", "r.md"])
def test_no_text_leaves_out_names_too(db, tmp_path, name):
    assert "may quote any prompt text" in (text := written(db, tmp_path / name, "--text"))
    assert "Zebra" in text
    assert "Zebra" not in written(db, tmp_path / name, "--no-text", "--force")


@pytest.mark.parametrize(("pause", "bar", "tick"), [(1, "one second", "09:00:05"), (3000, "15 minutes", "10:00")])
def test_the_chart_counts_every_request_on_a_real_time_axis(tmp_path, pause, bar, tick):
    log = Log()
    log.talk(9, after=pause)
    run("import", log.save(tmp_path / "log.jsonl"))
    subprocess.run([*COMMAND, "report", "--output", tmp_path / "r.html"], env=os.environ | {"TZ": "UTC"}, check=True)
    page = (tmp_path / "r.html").read_text()
    bars = re.findall(r'class="solid"[^>]*><title>[^$]*\$([\d.]+)', page)
    assert len(bars) == 9
    assert sum(map(float, bars)) == pytest.approx(float(re.search(r"Spent<b>\$([\d.]+)", page)[1]), rel=0.04)
    assert f"Each bar is the spend of {bar}, by the clock of UTC." in page
    assert tick in re.findall(r'class="tick"[^>]*>([^<]*)', page)


def test_close_releases_share_a_flag_and_each_has_its_date(tmp_path):
    days = Days().day(3).grade(2, release="v2").grade(2, release="v3")
    days.imported(tmp_path)
    page = written(tmp_path / "store.db", tmp_path / "r.html")
    assert re.findall(r'class="flag"[^>]*>([^<]*)', page) == ["A", "B–C"]
    assert re.search(r"<b>C</b> v3, \w+ \d+ Nov at \d\d:\d\d", page)


def test_each_change_is_said_in_plain_words_and_links_to_its_evidence(tmp_path):
    Days().day(is_broken=True).imported(tmp_path)
    page = written(tmp_path / "store.db", tmp_path / "r.html")
    [(anchor, change)] = re.findall(r'<li><a href="#([^"]+)"><b>([^<]*)', page)
    assert change.startswith("Put the instructions of the job “Grade the essay")
    assert f'id="{anchor}"' in page


def test_with_no_text_the_jobs_and_the_rows_of_the_timeline_can_be_told_apart(db, tmp_path):
    page = written(db, tmp_path / "r.html", "--no-text")
    labels = re.findall(r"<tr><th>([^<]*)", page.partition('class="timeline"')[2].partition("</table>")[0])
    assert len(labels) == len(set(labels)) > 4


def test_a_tags_value_is_named_unless_it_is_an_address_or_no_text_is_wanted(tmp_path):
    for tenant, options, is_named in (("hooli", [], True), ("hooli", ["--no-text"], False), ("a@b.test", [], False)):
        db = tmp_path / f"{tenant}{len(options)}.db"
        Days().day(4).grade(2, copies=30, tags={"tenant": tenant}).imported(tmp_path, "--db", db)
        for name in ("r.html", "r.md", "r.json"):
            assert (tenant in written(db, tmp_path / name, "--force", *options)) == is_named


def test_markup_stays_text(db, tmp_path):
    options = "--tag", f"team={MARKUP}"
    for page in (
        written(db, tmp_path / "r.html", *options),
        MarkdownIt().render(written(db, tmp_path / "r.md", *options)),
    ):
        assert "&lt;img src=x&gt;Zebra" in page
        assert not re.search(r'<img|<script|href="[^#]', page)


def test_the_check_of_a_step_runs_once_there_is_new_traffic(tmp_path):
    db = store_of(tmp_path, turns=6)
    command = re.search(r"breakwatch (compare .*)", written(db, tmp_path / "r.md"))[1]
    log = Log()
    log.now = 5000
    log.lines = [{}] * 100  # so that its responses get new ids
    first = Chat(sections={"Zebra role": f"You are {MARKUP} {LONG}.\n{prose('role', 1500)}"})
    first.tools = {"Zebra_tool": prose("tool")}
    log.talk(6, first)
    del log.lines[:100]
    run("import", log.save(tmp_path / "later.jsonl"), "--db", db)
    assert "Zebra" in run(*command.split(), "--db", db).stdout


@pytest.mark.parametrize("name", ["r.html", "r.md"])
def test_stores_with_no_match_no_price_or_no_text(tmp_path, name):
    db = store_of(tmp_path, "--content", "hashes", model="claude-unheard-of", turns=5)
    text = written(db, tmp_path / name)
    assert "No price is known" in text
    assert "quotes only the program" in text
    assert "$0.00" not in text
    assert "no requests to report on" in written(db, tmp_path / name, "--force", "--service", "none")


def test_an_empty_store_gets_a_report_that_says_so(tmp_path):
    common.ensure_store(common.settings_with(db=str(tmp_path / "s.db")))
    assert "no requests to report on" in written(tmp_path / "s.db", tmp_path / "r.html")


def test_bad_outputs_are_refused(db, tmp_path):
    (tmp_path / "old.md").write_text("mine")
    for name, said in {"r.pdf": ".html, .md or .json", "no/r.md": "cannot be written", "old.md": "--force"}.items():
        assert said in run("report", "--db", db, "--output", tmp_path / name, status=2).stderr
    assert (tmp_path / "old.md").read_text() == "mine"


def test_the_host_does_not_load_the_template_engine():
    python("import sys, breakwatch.runtime.api, breakwatch.runtime.pipeline; assert 'jinja2' not in sys.modules")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_long_text_does_not_widen_a_phones_page(db, tmp_path):
    # A frame, because the browser's own window cannot be as narrow as a phone.
    measure = "document.title = this.contentDocument.documentElement.scrollWidth"
    page = html.escape(written(db, tmp_path / "r.html"))
    (tmp_path / "phone.html").write_text(f'<iframe width="360" onload="{measure}" srcdoc="{page}"></iframe>')
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    shown = subprocess.run([*browser, (tmp_path / "phone.html").as_uri()], capture_output=True, text=True, check=True)
    assert 300 < int(re.search(r"<title>(\d+)</title>", shown.stdout)[1]) <= 360
