"""One line for each thing in a list, fitted to the width that there is."""

from rich.cells import cell_len
from rich.text import Text

from breakwatch.analysis.causes import Loss
from breakwatch.analysis.conversations import Conversation
from breakwatch.analysis.prefixes import PrefixGroup
from breakwatch.analysis.problems import Problem
from breakwatch.analysis.report import Health, Job
from breakwatch.core import words
from breakwatch.core.words import visible
from breakwatch.present import turn, workloads
from breakwatch.present.bill import bill_of
from breakwatch.present.finding import short_loss_of, status_of
from breakwatch.present.plan import job_words
from breakwatch.present.style import STATUS_GLYPHS, Palette
from breakwatch.present.workloads import read_share_of
from breakwatch.storage import StoredTurn, Totals
from breakwatch.tui.panes import fitted

_ROOMY_CONVERSATION = 44
_ROOMY_TURN = 90
_ROOMY_BILL = 50
_MARKS = {
    Health.BROKEN: ("✗", "bad"),
    Health.TOO_DEAR: ("↓", "warn"),
    Health.UNEXPLAINED: ("~", "warn"),  # a tick would say that nothing is being lost
    Health.UNAVOIDABLE: ("~", "warn"),
    Health.HEALTHY: ("✓", "good"),
    Health.MENDED: ("✓", "good"),
    Health.PENDING: ("…", "muted"),
}


def mark_of(state: Health, palette: Palette) -> Text:
    glyph, colour = _MARKS.get(state, (STATUS_GLYPHS["cold"], "muted"))
    return Text(f"{glyph} ", getattr(palette, colour))


def job_line(job: Job, width: int, palette: Palette) -> Text:
    lost = short_loss_of(job.loss), palette.bad if job.state is Health.BROKEN else palette.muted
    line = _bill_line(job.workload.name, job.workload.totals, lost, width - 2, palette)
    return Text.assemble(mark_of(job.state, palette), line)


def tag_line(row: tuple[tuple[str, str], Totals], width: int, palette: Palette) -> Text:
    tag, totals = row
    return _bill_line(
        "=".join(tag), totals, (words.dollars(totals.lost_usd) * bool(totals.lost_usd), palette.muted), width, palette
    )


def _bill_line(name: str, totals: Totals, lost: tuple[str, str], width: int, palette: Palette) -> Text:
    figures = Text(f" {bill_of(totals):>6}")
    if width >= _ROOMY_BILL:
        read = f" {read_share_of(totals):>4} read", palette.muted
        figures = Text.assemble(read, f" {bill_of(totals):>8}", (f" {lost[0] and lost[0] + ' lost':>12}", lost[1]))
    return _fitted_name(visible(name), width - figures.cell_len) + figures


def problem_line(problem: Problem, width: int, palette: Palette) -> Text:
    """With no `width`, it leaves out the workload."""
    colour = palette.muted if not problem.is_live else palette.bad if problem.blame == "avoidable" else palette.warn
    amount = words.dollars(problem.usd) if problem.usd else short_loss_of(problem.loss) or "no loss"
    cost, title = (f"{amount:>8}  ", f"bold {colour}"), problem.title
    if not problem.is_live:
        release = next((cause.gone_since for cause in problem.causes), None)
        title += f" (gone since {visible(release)})" if release else " (gone)"
    job = f" {job_words(problem.workload.name, problem.workloads)}", palette.muted
    return Text.assemble(cost, *((_fitted_name(title, max(width * 3 // 5 - 10, 20)), job) if width else [title]))


def _fitted_name(name: str, width: int) -> Text:
    """Words in brackets at the end tell namesakes apart, or that a problem is gone, so the cut is made before them."""
    start, bracket, qualifier = name.rpartition(" (")
    room = width - cell_len(bracket + qualifier)
    if start and name.endswith(")") and 0 < room < cell_len(start):
        return fitted(start, room).append(bracket + qualifier)
    return fitted(name, width)


def conversation_line(conversation: Conversation, width: int, palette: Palette) -> Text:
    row, kind = conversation.row, conversation.kind
    status = "break" if row.alarms else "hit" if row.read else "hit?" if row.reusable else "cold"
    own_name = (None if conversation.has_owner else row.label) or conversation.title or f"c{row.thread}"
    role = ("└ " if conversation.has_owner else "") + (f"{kind} " if kind != "main" else "")
    name = Text.assemble((role, palette.muted), visible(own_name))
    lost = short_loss_of(Loss.in_row(row)).removesuffix(" tokens")
    figures = Text(f" {lost:>7}", palette.of_status("break", is_alarm=bool(row.alarms)))
    if width >= _ROOMY_CONVERSATION:
        name = fitted(name, max((width - 20) // 2, width - 24 - cell_len(row.model)))
        name.append(f" {visible(row.model)}", palette.muted)
        figures = Text.assemble((f" {words.counted(row.turns, 'turn'):>9}", palette.muted), figures)
    glyph = Text(f"{STATUS_GLYPHS[status]} ", palette.of_status(status))
    return Text.assemble(glyph, fitted(name, width - figures.cell_len - 3), figures)


def turn_line(stored: StoredTurn, width: int, palette: Palette) -> Text:
    verdict, is_roomy = stored.verdict, width >= _ROOMY_TURN
    status = status_of(verdict, palette)
    parts = [
        Text(f"{stored.id:>{7 if is_roomy else 3}}", palette.muted),
        Text(turn.clock_of(verdict).ljust(8), palette.muted) if is_roomy else None,
        fitted(status, 10 if is_roomy or verdict.status == "uncached" else 8),
        turn.bar_of(verdict, 20 if is_roomy else 8, palette),
        Text(f"{words.compact(verdict.tokens.input):>6}") if is_roomy else None,
        Text(f"{turn.lost_of(verdict):>6}", status.style),
        Text(f"{words.dollars(verdict.lost_usd) if verdict.lost_usd else '':>8} ", status.style) if is_roomy else None,
        Text(turn.reason_of(verdict)),
    ]
    return Text(" ").join(part for part in parts if part is not None)


def agent_line(agent: PrefixGroup, width: int, palette: Palette) -> Text:
    return Text.assemble(
        (f"{agent.variants[0].row.static_hash[:8]}  ", palette.accent), workloads.title_of(agent, palette)
    )
