"""The terminal, the written reports, the dashboard and `query` all give the same figures."""

import html
import json
import re

import pytest

from breakwatch import query
from tests.support.chat import prose
from tests.support.days import Days, date_of
from tests.support.log import rows, run
from tests.tui.driving import dashboard, in_loop

CONTRACTS = {"rubric": f"You review contracts.\n{prose('contracts', 1500)}"}
LETTERS = {"rubric": f"You translate letters.\n{prose('letters', 1500)}"}


def eventful_days():
    """One job is mended on the second day. On the fourth, a release breaks another, and a tenant floods a third."""
    days, busy = Days(), {"requests": 40, "answer": 400}
    for number, release in enumerate(["v1", "v2", "v2", "v3"]):
        days.day(is_broken=number == 3, release=release, **busy)
        days.grade(is_broken=number == 0, release=release, **CONTRACTS).grade(release=release, **LETTERS)
    return days.grade(2, copies=40, answer=400, tags={"tenant": "hooli"}, release="v3", **LETTERS)


def plain(text):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^<>]*>", " ", text, flags=re.DOTALL)).split())


def figure(text, pattern):
    """The number at `#`, as closely as it is printed."""
    found = re.search(pattern.replace("#", r"\$?([\d,]+\.?\d*)"), text)
    assert found, (pattern, text)
    digits = found[1].replace(",", "").rstrip(".")
    return pytest.approx(float(digits), abs=10 ** -len(digits.partition(".")[2]))


@in_loop
async def test_every_view_gives_the_same_figures(tmp_path):
    days = eventful_days().imported(tmp_path)
    report = query.report()
    rise, [delivery] = report["rise"], report["delivered"]
    parts = {part["part"]: part["usd"] for part in rise["parts"]}
    bill, saved = report["input_usd"] + report["output_usd"], report["input_usd"] - report["best_usd"]
    assert (bill, rise["after_usd"]) == pytest.approx((sum(days.spent), days.spent[3]), abs=1e-5)
    assert min(saved, report["lost_usd"], parts["duplicates"], parts["caching"], delivery["delivered_usd"]) > 0.05

    for name in ("r.html", "r.md", "r.json"):
        run("report", "--output", tmp_path / name)
    assert json.loads((tmp_path / "r.json").read_text()) == report
    for found in (rows("bill"), rows("bill", "--by", "day", "--by", "tag:tenant"), rows("workloads")):
        for name in ("requests", "input_usd", "output_usd", "lost_usd"):
            assert sum(row[name] for row in found) == pytest.approx(report[name], abs=1e-5)
    assert sum(row["lost_usd"] or 0 for row in rows("why")) == pytest.approx(report["lost_usd"], abs=1e-5)
    assert bill == figure(run("bill").stdout, r"total .* # +\S+\n")
    assert rise["after_usd"] == figure(run("compare", date_of(2), date_of(3)).stdout, r"Spend went from \S+ to #")

    async with dashboard((160, 45), tab="overview") as user:
        await user.sees("at best")
        screen = plain(user.screen)
    page, terminal = plain((tmp_path / "r.html").read_text()), plain(run("why").stdout)
    markdown = plain((tmp_path / "r.md").read_text())
    for text in (terminal, markdown, page, screen):
        assert rise["before_usd"] == figure(text, "Spend rose from #")
        assert rise["after_usd"] == figure(text, r"Spend rose from \S+ to #")
        assert parts["duplicates"] == figure(text, r"\+#:? [Dd]uplicates")
        assert parts["caching"] == figure(text, r"\+#:? [Ww]orse caching")
        assert bill == figure(text, "(?:The bill was|Spent|Bill) #")
        assert report["lost_usd"] == figure(text, r"(?:reusable tokens \(\d+%\), about|at best · lost) #")
    assert bill - saved == figure(screen, "→ # at best")
    for text in (terminal, markdown, page):
        assert report["output_usd"] == figure(text, r"# (?:\(\d+%\) for output|on answers)")
        assert bill - saved == figure(text, "it would have been #")
        assert delivery["promised_usd"] == figure(text, "# promised")
        assert delivery["delivered_usd"] == figure(text, "# delivered")
        savings = [problem["saved_usd"] for problem in report["problems"] if problem["saved_usd"]]
        assert savings == [figure(said, "#") for said in re.findall(r"That saves (?!about)(\S+)", text)]
