"""One verdict in words: its figures, and each finding with its evidence, its diff and its fix."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, takewhile

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from breakwatch.analysis.causes import Evidence, Loss
from breakwatch.analysis.source.search import Line
from breakwatch.core import words
from breakwatch.core.agents import AGENTS
from breakwatch.core.causes import UNEXPLAINED, blame_of
from breakwatch.core.exchange import Provenance
from breakwatch.core.verdict import Finding, Verdict, alarms, charged, share_of
from breakwatch.core.words import visible
from breakwatch.present.diff import diff_lines
from breakwatch.present.style import STATUS_GLYPHS, TERMINAL, Palette

Explained = Sequence[Evidence]

_MAX_SIDE_EFFECTS = 3
_MAX_LINES_ALONE = 3
_QUIET = {
    "hit": "It read what there was to read.",
    "hit?": "It could have read its prefix. No cache figures came back to show whether it did.",
    "cold": "There was nothing to reuse yet.",
    "failed": "The request failed, so it says nothing about the cache.",
}


def headline(finding: Finding) -> str:
    return words.headline(finding.cause, finding.pattern, finding.section)


def shown_status(verdict: Verdict) -> str:
    """A hit that is only predicted is not shown as one."""
    return "hit?" if verdict.status == "hit" and verdict.evidence == "predicted" else verdict.status


def status_of(verdict: Verdict, palette: Palette) -> Text:
    style = palette.of_status(status := shown_status(verdict), is_alarm=bool(alarms(verdict)))
    return Text(f"{STATUS_GLYPHS.get(status, ' ')} {status}", style)


def cost_of(lost: int, usd: float | None, *, is_partial: bool = False) -> str:
    tokens = words.counted(lost, "token")
    return (
        f"{tokens}, price unknown"
        if usd is None
        else f"{tokens}, {'at least ' if is_partial else ''}{words.dollars(usd)}"
    )


def loss_of(loss: Loss) -> str:
    """Its cost is in seconds where it has no price and the server's rate is known."""
    if loss.seconds and not loss.lost_usd:
        return f"{words.counted(loss.lost, 'token')}, about {words.wait(loss.seconds)} of waiting"
    return cost_of(loss.lost, loss.usd, is_partial=loss.unpriced > 0)


def short_loss_of(loss: Loss) -> str:
    """For a column, which has no room to say "at least"."""
    if not loss.unpriced:
        return words.dollars(loss.lost_usd) if loss.lost else ""
    return words.wait(loss.seconds) if loss.seconds else f"{words.compact(loss.lost)} tokens"


def charges_of(verdict: Verdict, findings: Sequence[Finding]) -> str:
    """The headlines on one line, each with its own share of the loss if it has one."""
    parts = []
    for finding in findings:
        share = share_of(verdict, [finding])
        parts.append(f"{headline(finding)} ({cost_of(*share)})" if share.tokens else headline(finding))
    return "; ".join(parts)


def evidence_of(is_reported: bool, verdict: Verdict) -> str:
    """Usage gives what was read. What a first turn could have read is our own estimate."""
    if not is_reported:
        return "predicted: no cache figures came back"
    is_estimate = verdict.parent is None or verdict.status == "uncached"
    return "the miss is reported, and its size estimated" if is_estimate else "confirmed by usage"


def label_of(finding: Finding) -> str:
    """For its advice. A loss that is not explained has no fix yet."""
    return "Next:" if finding.cause in UNEXPLAINED and "trait" not in finding.terms else "Fix:"


def indented(*parts: RenderableType, by: int = 3) -> Padding:
    return Padding(Group(*parts), (0, 0, 0, by), expand=False)


def labelled(label: str, text: str, style: str) -> Table:
    """Wraps under its own start, not under the label."""
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row(Text(label, style), Text(text))
    return table


def change_of(finding: Finding, old: str | None, new: str | None, palette: Palette, context: int = 1) -> list[Text]:
    section = finding.section or ""
    # A summary is all new, reasoning is often sealed, and a reply's text is never kept.
    if finding.pattern == "compacted" or section.startswith("the previous") or section == "messages > thinking":
        return []
    if finding.pattern and finding.path is None and finding.section == "messages" and old is None:
        return []  # its source says no more than that it happened
    if finding.pattern and old is None and new is not None:
        added = [Text(f"+ {visible(line)}", palette.good) for line in new.splitlines()[:_MAX_LINES_ALONE]]
        return [*added, Text("The request that it differs from is outside this report.", palette.muted)]
    if finding.pattern and (old is None or new is None):
        return [Text("The text was not kept, so there is no diff.", palette.muted)]
    if finding.pattern or (finding.cause.endswith(("_changed", "_misplaced")) and old and new):
        return diff_lines(old or "", new or "", palette, context=context)
    return [Text(visible(", ".join(filter(None, [old, new]))), palette.muted)] if old or new else []


def side_effects_of(finding: Finding, verdict: Verdict, palette: Palette) -> list[Text]:
    later = verdict.findings[verdict.findings.index(finding) + 1 :] if finding in verdict.findings else ()
    titles = list(dict.fromkeys(headline(each) for each in takewhile(lambda each: each.side_effect, later)))
    more = f"; and {len(titles) - _MAX_SIDE_EFFECTS} more" if len(titles) > _MAX_SIDE_EFFECTS else ""
    return [Text(f"With it: {'; '.join(titles[:_MAX_SIDE_EFFECTS])}{more}", palette.muted)] if titles else []


def brief_change_of(finding: Finding, palette: Palette, width: int | None = None) -> list[Text]:
    """From its own excerpts, with no unchanged line. With a `width`, each side gets one line of it."""
    if finding.before is None and finding.after is None:
        return []
    sides = groupby(change_of(finding, finding.before, finding.after, palette, 0), key=lambda line: line.plain[:1])
    if width:
        return [_around_change(next(side), width) for _, side in islice(sides, 2)]
    return [line for _, side in islice(sides, 4) for line in islice(side, _MAX_LINES_ALONE)]


def _around_change(line: Text, width: int) -> Text:
    start = next((span.start for span in line.spans if "reverse" in str(span.style)), 0)
    line = line[:2] + Text("…") + line[start - width // 3 :] if len(line) > width and start > width // 2 else line
    line.truncate(width, overflow="ellipsis")
    return line


def places_of(written_at: Line | None, caller: Provenance) -> dict[str, str]:
    """The places in the code, as far as they are known, by what each is."""
    places = {_written(written_at): written_at, "Called from": caller.origin}
    places |= {"Through": caller.library_frame, "In the span": caller.span}
    return {label: visible(str(place)) for label, place in places.items() if place}


def code_of(written_at: Line | None, caller: Provenance, palette: Palette) -> list[Text]:
    known = [Text.assemble(f"{label} ", (at, palette.accent)) for label, at in places_of(written_at, caller).items()]
    if caller.library_frame:  # its paths are too long to share a line
        return known
    return [Text(" · ").join(known)] if known else []


def _written(line: Line | None) -> str:
    return f"Written in the package {visible(line.package)}, at" if line and line.package else "Written at"


def place_of(finding: Finding, *, has_plan: bool = False) -> str:
    where = finding.path and finding.path + ("" if finding.offset is None else f", character {finding.offset:,}")
    zone = (
        finding.zone
        and {"static": "static prefix", "dynamic": "after the boundary", "history": "history"}[finding.zone]
    )
    blame = blame_of(finding.cause, is_avoidable=finding.avoidable)
    is_told = blame != "avoidable" and "trait" not in finding.terms and not (has_plan and blame == "not avoidable")
    return visible(" · ".join(filter(None, [finding.cause, where, zone, blame if is_told else None])))


def summary_of(verdict: Verdict) -> str:
    tokens = verdict.tokens
    if tokens.lost is None and verdict.status != "failed":
        return "It continues history that was not recorded, so what it lost is not known."
    if not tokens.lost:
        return _QUIET.get(shown_status(verdict), "Nothing was lost.")
    price = "price unknown" if verdict.lost_usd is None else words.dollars(verdict.lost_usd)
    lost = f"Lost {tokens.lost:,} of {words.counted(tokens.reusable or 0, 'reusable token')}, {price}"
    return f"{lost} ({evidence_of(verdict.evidence == 'reported', verdict)})."


def provider_says(verdict: Verdict) -> str | None:
    if verdict.provider_reason is None:
        return None
    relation = {True: ", which agrees", False: ", which DISAGREES with this verdict", None: ""}[verdict.provider_agrees]
    return f"The provider's own diagnosis is {visible(verdict.provider_reason)}{relation}."


def explanation(
    verdict: Verdict,
    found: Explained,
    palette: Palette = TERMINAL,
    *,
    context: int = 1,
    nested: bool = False,
    has_plan: bool = False,
) -> Group:
    """If `nested`, it follows a line that has given the cost and the first headline."""
    parts: list[RenderableType] = [] if nested else [Text(summary_of(verdict))]
    if said := provider_says(verdict):
        parts.append(Text(said, palette.warn if verdict.provider_agrees is False else palette.muted))
    if verdict.unseen == ("messages",) and verdict.service in AGENTS:
        parts += [] if nested else [Text(f"`scan` did not keep its messages. {words.HOW_TO_KEEP_TEXT}.", palette.muted)]
    elif verdict.unseen and not nested and not any(each.cause == "unexplained" for each in verdict.findings):
        parts.append(Text(f"Its source does not show the request's {words.listed(verdict.unseen)}.", palette.muted))
    found = [each for each in found if not each.finding.side_effect]
    sharing = charged(verdict)
    for number, (finding, old, new, written_at) in enumerate(found, 1):
        title = Text(
            (f"{number}. " if len(found) > 1 else "") + headline(finding),
            f"bold {palette.bad if finding.avoidable else palette.warn}",
        )
        body: list[RenderableType] = [Text(place_of(finding, has_plan=has_plan), palette.muted)]
        if len(sharing) > 1 and finding in sharing:
            body.append(Text(f"Its share: {cost_of(*share_of(verdict, [finding]))}"))
        body += change_of(finding, old, new, palette, context)
        body += side_effects_of(finding, verdict, palette)
        if finding.lead:
            body.append(labelled("Lead:", f"It came just after {visible(finding.lead)}.", "bold"))
        body.append(labelled(label_of(finding), visible(finding.fix), f"bold {palette.accent}"))
        body += code_of(written_at, Provenance(origin=verdict.origin if number == len(found) else None), palette)
        parts += [*([title] if number > 1 or not nested else []), indented(*body, by=2)]
    return Group(*parts)


def markdown_of(verdict: Verdict, found: Explained, *, has_plan: bool = False) -> str:
    """For a bug report. Other people's text stays inside code spans and fences."""
    facts = (
        f"Turn {verdict.turn} of {code_span(verdict.conversation or '')}, {code_span(verdict.model or 'unknown model')}"
    )
    lines = [f"### Prompt cache: {shown_status(verdict)}", "", f"{facts}. {summary_of(verdict)}"]
    for finding, old, new, written_at in (each for each in found if not each.finding.side_effect):
        lines += ["", *_markdown_finding(finding, old, new, has_plan)]
        lines += ["", f"{_written(written_at)} {code_span(str(written_at))}"] if written_at else []
    lines += ["", f"Called from {code_span(verdict.origin)}"] if verdict.origin else []
    return "\n".join(lines) + "\n"


def _markdown_finding(finding: Finding, old: str | None, new: str | None, has_plan: bool) -> Iterator[str]:
    title = words.headline(finding.cause, finding.pattern, finding.section and code_span(finding.section))
    yield f"**{title}** ({code_span(place_of(finding, has_plan=has_plan))})"
    if diff := "\n".join(line.plain for line in change_of(finding, old, new, TERMINAL)):
        fence = ticks_for(diff, 3)
        yield from ("", f"{fence}diff", diff, fence)
    yield from ("", f"{label_of(finding)} {visible(finding.fix)}")


def ticks_for(text: str, least: int) -> str:
    return "`" * max(least, max(map(len, re.findall("`+", text)), default=0) + 1)


def code_span(text: str) -> str:
    ticks, pad = ticks_for(text, 1), (" " if "`" in text else "")
    return f"{ticks}{pad}{visible(text)}{pad}{ticks}"
