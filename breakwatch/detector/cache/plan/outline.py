"""One request before and after a step, in a few lines: each that moves or is added, and each marker."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import msgspec

from breakwatch.core.words import counted, lifetime_name, span
from breakwatch.detector.cache.edits.markers import takes_markers
from breakwatch.detector.prompts.diff.changes import hunks
from breakwatch.detector.prompts.prompt import Prompt, Segment, Tier
from breakwatch.providers import Role

TextOf = Callable[[Segment], str | None]

_MAX_LINES = 8  # of text that moves
_MAX_QUOTED_TOKENS = 160  # with more, each passage is shown by its first line
_MAX_ROWS = 6  # that move. With more, those in a row are counted
_MAX_TEXT = 100
_KINDS = {
    Tier.FIXED: "fixed text",
    Tier.TENANT: "the tenant's text",
    Tier.SHARED: "shared text",
    Tier.OWN: "text that varies",
    Tier.PASSING: "text that varies",
}


class OutlineRow(msgspec.Struct, frozen=True, kw_only=True):
    place: str  # a path, a range of them, or a setting's name
    about: str  # in our words
    text: str | None = None  # the prompt's, if it is kept
    tokens: int | None = None
    moves: bool = False  # or is added or changed
    marker: str | None = None  # the lifetime of the marker that ends it


class BeforeAndAfter(msgspec.Struct, frozen=True):
    turn: int
    before: list[OutlineRow]
    after: list[OutlineRow]


def before_and_after(before: Prompt, after: Prompt, text_of: TextOf, warm_up: Prompt | None = None) -> BeforeAndAfter:
    # Of two texts that swap, the one that is shared less is said to move.
    old, new = (
        [
            (at, (part.content, part.role, copy))
            for at, part in enumerate(prompt.body.segments)
            for copy in range(_weight(part))
        ]
        for prompt in (before, after)
    )
    apart = list(hunks([key for _, key in old], [key for _, key in new]))
    rows = [
        [*_rows(prompt, {keys[index][0] for hunk in apart for index in hunk[side]}, text_of), *_settings(prompt, other)]
        for side, (prompt, other, keys) in enumerate(((before, after, old), (after, before, new)))
    ]
    if warm_up:
        about = f"a request with this prefix, {span((after.time or 0) - (warm_up.time or 0))} earlier"
        rows[1].insert(0, OutlineRow(place="warm-up", about=about, tokens=warm_up.size, moves=True))
    if (delay := (after.time or 0) - (before.time or 0)) != 0:
        rows[1].append(
            OutlineRow(place="sent", about=f"{span(abs(delay))} {'later' if delay > 0 else 'sooner'}", moves=True)
        )
    return BeforeAndAfter(before.turn.id, *rows)


def _weight(segment: Segment) -> int:
    return 1 + 8 * max(0, Tier.OWN - segment.tier)


def _rows(prompt: Prompt, moved: set[int], text_of: TextOf) -> Iterator[OutlineRow]:
    body, paths = prompt.body, prompt.paths(prompt.body.end)
    markers = dict(prompt.breakpoints) if takes_markers(prompt) else {}
    is_brief = len(moved) > _MAX_ROWS

    def row_of(at: int) -> tuple[object, ...]:
        segment, passed = body.segments[at], sum(position <= at for position in markers)
        if segment.role == Role.TOOLS:
            return passed, Role.TOOLS, at in moved and not is_brief
        if at in moved and not (is_brief and at >= body.setup_end):
            return passed, paths[at], segment.tier, "moves"
        is_shown = at < body.setup_end or (prompt.parent is None and body.end - at <= _MAX_ROWS)
        return (passed, paths[at], segment.tier) if is_shown else (passed, at in moved)

    for segment in prompt.uncached:
        name, tokens = segment.origin.field if segment.origin else "", prompt.sizing.tokens(segment.estimate)
        yield OutlineRow(place=name, about="never cached", text=_start(text_of(segment), 1), tokens=tokens)
    for _, group in groupby(range(body.end), row_of):
        first, *_, last = [*(positions := list(group)), positions[-1]]
        segments, moves = body.segments[first : last + 1], not moved.isdisjoint(positions)
        tokens = prompt.tokens_at(last + 1) - prompt.tokens_at(first)
        place, about, text = paths[first], _KINDS[segments[0].tier], None
        if segments[0].role == Role.TOOLS:
            changed = [body.segments[at] for at in positions if at in moved]
            is_all = len(segments) == len(body.tools)
            place, about = "tools" if is_all else _range_of(paths[first], paths[last]), counted(len(segments), "tool")
            if 0 < len(changed) <= len(segments) / 2:
                about, segments = f"{about}, of which these change", tuple(changed)
            text = ", ".join(tool.name.removeprefix("tools > ") for tool in segments) if moves else None
        elif paths[first] != paths[last]:
            place, about = _range_of(paths[first], paths[last]), counted(len(set(paths[first : last + 1])), "block")
        elif moves or segments[0].tier < Tier.OWN or first < body.setup_end:
            is_quoted = moves and tokens <= _MAX_QUOTED_TOKENS
            texts = [text_of(segment) or "" for segment in segments[: _MAX_LINES + 1 if moves else 1]]
            text = _start("\n".join(texts if is_quoted else [_start(part, 1) or "" for part in texts]), _MAX_LINES)
        else:
            about = "an answer" if segments[0].role == Role.ASSISTANT else "input"
        marker = lifetime_name(markers[last + 1]) if last + 1 in markers else None
        yield OutlineRow(place=place, about=about, text=text, tokens=tokens, moves=moves, marker=marker)


def _range_of(first: str, last: str) -> str:
    items = dict.fromkeys(path.partition(".")[0] for path in (first, last))
    return " to ".join(items)


def _start(text: str | None, count: int) -> str | None:
    lines: Sequence[str] = [line[:_MAX_TEXT] for line in (text or "").splitlines() if line.strip()]
    return "\n".join([*lines[:count], *["…"] * (1 < count < len(lines))]) or None


def _settings(prompt: Prompt, other: Prompt) -> Iterator[OutlineRow]:
    for name in sorted({*prompt.settings, *other.settings, *prompt.members, *other.members}):
        if (prompt.settings.get(name), prompt.members.get(name)) != (other.settings.get(name), other.members.get(name)):
            value = prompt.members.get(name) or prompt.borrowed.get(name, prompt.turn).context.shown.get(name)
            about = "as it is sent today" if name not in (*prompt.members, *prompt.borrowed) else "its new value"
            yield OutlineRow(place=name, about=about, text=_start(value, 1), moves=True)
