"""The top of the screen: the report's headline, what is behind it, and the bill."""

from dataclasses import dataclass

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalGroup
from textual.message import Message
from textual.widgets import Static

from breakwatch.analysis.causes import Loss
from breakwatch.analysis.report import Health, Report
from breakwatch.analysis.rise import Rise
from breakwatch.analysis.store import gap_words
from breakwatch.core import words
from breakwatch.present.finding import short_loss_of
from breakwatch.present.plan import job_words
from breakwatch.present.report import ChangeLine, change_lines, headline_of, period_of
from breakwatch.present.style import Palette
from breakwatch.tui.feed import TABS, Scene, Tab
from breakwatch.tui.lines import mark_of
from breakwatch.tui.panes import palette_of
from breakwatch.tui.reporter import Reporter

_MAX_GROWTH = 0.05  # of the requests, before the report on the screen is said to be behind
_WIDE = 120


class TabTitle(Static):
    @dataclass
    class Chosen(Message):
        tab: Tab

    def __init__(self, tab: Tab) -> None:
        super().__init__(f" {TABS.index(tab) + 1} {tab.capitalize()} ", id=f"title-{tab}")
        self.tab = tab

    def on_click(self, event: events.Click) -> None:
        self.post_message(self.Chosen(self.tab))


class Header(VerticalGroup):
    def __init__(self, bad_lines: int) -> None:
        super().__init__()
        self._bad_lines = bad_lines

    def compose(self) -> ComposeResult:
        yield from (Static(id="headline"), Static(id="behind"))
        with HorizontalGroup():
            yield from (Static(id="bill"), Static(id="period"))
        with HorizontalGroup(id="tabs"):
            yield from (*map(TabTitle, TABS), Static(id="mode"))
        yield Static(id="trouble")

    def show(self, scene: Scene, reporter: Reporter) -> None:
        palette, report = palette_of(self.app), scene.report
        texts = dict.fromkeys(("headline", "behind", "bill", "period"), Text()) | {"mode": _mode(scene, palette)}
        if report and report.totals.turns:
            texts |= {
                "headline": _headline(report, palette),
                "behind": _behind(report, palette),
                "bill": _bill(report, palette),
            }
            period = f"{words.counted(scene.requests, 'request')}, {period_of(report.totals)}"
            texts["period"] = Text(period * (self.app.size.width >= _WIDE), palette.muted)
        elif scene.requests:
            texts["headline"] = Text(f"Reading {words.counted(scene.requests, 'request')}…", palette.muted)
        is_current = (
            report and report.has_plans and abs(scene.requests - report.totals.turns) <= scene.requests * _MAX_GROWTH
        )
        if scene.requests and not (is_current or reporter.trouble):
            texts["period"] = Text(f"planning… {reporter.share_done:.0%}", palette.accent)
        for title in self.query(TabTitle):
            title.set_class(title.tab == scene.place.tab, "current")
        for name, text in texts.items():
            if (label := self.query_one(f"#{name}", Static)).content != text:
                label.update(text)
        notes = [scene.projects, *map(gap_words, report.gaps if report else ())]
        notes.append(reporter.trouble and f"no report could be made, still trying: {words.visible(reporter.trouble)}")
        notes.append(f"{words.counted(self._bad_lines, 'bad line')} skipped" * bool(self._bad_lines))
        self.warn("; ".join(filter(None, notes)))

    def warn(self, message: str) -> None:
        trouble = self.query_one("#trouble", Static)
        trouble.display = bool(message)
        if message:
            trouble.update(Text(f"! {message}", palette_of(self.app).warn))


def _headline(report: Report, palette: Palette) -> Text:
    mark = mark_of(report.state, palette)
    for news in report.news[:1]:
        if isinstance(news, Rise):
            mark = Text("↑ ", palette.bad)
        else:
            mark = mark_of(Health.MENDED if news.is_kept else Health.TOO_DEAR, palette)
    return Text.assemble(mark, (headline_of(report), "bold"))


def _behind(report: Report, palette: Palette) -> Text:
    """What accounts for the headline."""
    for news in report.news[:1]:
        if not isinstance(news, Rise):
            if report.state in (Health.BROKEN, Health.TOO_DEAR):
                break  # good news must not hide what is still wrong
            promised, delivered = (words.dollars(news.usd(share)) for share in (news.promised, news.delivered))
            return Text(f"{promised} promised, {delivered} delivered, in {job_words(news.name, news.workloads)}")
        lines = [line for line in change_lines(news.change) if line.who and line.driver.usd > 0]
        return Text(" · ").join(
            Text.assemble((line.amount, palette.bad), f" {line.label} {_who(line)}") for line in lines
        )
    for problem in [problem for problem in report.problems if problem.is_live][:1]:
        saved, lost = problem.saved_usd, short_loss_of(problem.loss)
        cost = f" · the fix saves {words.dollars(saved)}" if saved else lost and f" · lost {lost}"
        return Text.assemble(("Costliest: ", palette.muted), (problem.title, "bold"), cost)
    return Text(report.caveat or "", palette.warn)


def _who(line: ChangeLine) -> str:
    tag, release, name = line.driver.tag, line.driver.release, line.driver.name
    return words.visible(f"({'='.join(tag) if tag else f'release {release}' if release else name})")


def _bill(report: Report, palette: Palette) -> Text:
    totals = report.totals
    parts = [Text.assemble("Bill ", (words.dollars(totals.usd), "bold"))] if totals.usd else []
    if report.saved_usd:
        parts[0] += Text.assemble(" → ", (words.dollars(report.cheapest_usd), f"bold {palette.good}"), " at best")
    parts += [Text.assemble("lost ", (short_loss_of(Loss.in_row(totals)), "bold"))] if totals.lost else []
    if report.flooded_usd:
        parts.append(Text.assemble("duplicates ", (words.dollars(report.flooded_usd), "bold")))
    elif totals.read_share is not None:
        parts.append(Text(f"{words.percent(totals.read_share)} of reusable tokens read"))
    return Text(" · ").join(parts)


def _mode(scene: Scene, palette: Palette) -> Text:
    line = Text.assemble(((f"/{words.visible(scene.place.filter)}  " if scene.place.filter else ""), palette.accent))
    if scene.place.following:
        return line.append("● following", palette.good)
    line.append("paused", palette.muted)
    return line.append((f", {scene.new_requests:,} new" if scene.new_requests > 0 else ""), f"bold {palette.warn}")
