"""Edits to the messages that a conversation has already sent."""

from collections.abc import Iterable, Iterator
from itertools import count

from breakwatch.core.causes import PATTERNS
from breakwatch.core.verdict import Finding, Terms
from breakwatch.detector.cache.edits.edit import Edit, Stage, with_parents
from breakwatch.detector.cache.edits.markers import can_mark
from breakwatch.detector.cache.edits.notes import with_notes, without
from breakwatch.detector.prompts.diff.changes import FILLER
from breakwatch.detector.prompts.diff.messages import MAX_FILLER_TOKENS
from breakwatch.detector.prompts.prompt import Prompt, Segment, Start, Traffic
from breakwatch.providers import Kind, Role

_CONTEXT_TOKENS = 180_000  # most models take this much, with room for an answer
_SHORTENING = "cleared", "truncated"


def _can_be_a_note(segment: Segment) -> bool:
    return segment.role != Role.ASSISTANT and segment.kind in (Kind.TEXT, Kind.IMAGE, Kind.FILE)


class KeepHistory(Edit):
    name, stage, changes, takes = "keep_history", Stage.HISTORY, "content", "[TOKENS]"
    purpose = "Stop rewriting [conversation history]"
    undoes = ("history_changed",)

    @classmethod
    def for_finding(cls, finding: Finding) -> Edit:
        return DropFiller() if finding.section == FILLER else cls()

    def rivals(self, traffic: Traffic) -> Iterable[Edit]:
        """A history that never stops growing may cost more to read than a short one costs to write."""
        shortened = [p.size for p in traffic.values() if any(found.pattern in _SHORTENING for found in p.findings)]
        limits = {round(max(shortened) * factor, -2) for factor in (2, 4)} if shortened else ()
        return [KeepHistory(str(limit)) for limit in sorted(limits) if limit < _CONTEXT_TOKENS]

    def apply(self, traffic: Traffic) -> None:
        sent = dict(traffic)
        limit = int(self.argument or max([_CONTEXT_TOKENS, *(prompt.size for prompt in sent.values())]))
        for number, prompt, parent in with_parents(traffic):
            rewrites = [finding for finding in prompt.findings if finding.cause == "history_changed"]
            if not (self.is_asked_by(prompt) or (traffic[parent] is not sent[parent] and not rewrites)):
                continue
            own, kept = prompt.body.messages, traffic[parent].body.messages
            known = {segment.content for segment in (*kept, *sent[parent].body.messages)}
            start = len(own) - prompt.fresh
            while start and own[start - 1].content not in known and not _can_be_a_note(own[start - 1]):
                start -= 1  # a reply that the recording did not show
            is_same_text = all(PATTERNS[finding.pattern or "edited"].is_slip for finding in rewrites)
            fresh = own[start:]
            news = [] if is_same_text else [p for p in own[:start] if p.content not in known and _can_be_a_note(p)]
            whole = prompt.with_segments(messages=with_notes(prompt, kept + fresh, news))
            if whole.tokens_at(whole.body.end - len(fresh) - len(news)) <= limit:
                traffic[number] = whole

    @property
    def title(self) -> str:
        return "Shorten the history seldom, in large batches" if self.argument else "Replay past messages as first sent"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        when = f"until the prompt reaches {int(self.argument):,} tokens" if self.argument else "for as long as they fit"
        batches = f" Keep them {when}, and only then clear or drop a large batch at once."
        return "Replay past messages as the bytes first sent, and add what is new to the newest message." + (
            batches if self.argument or pattern in (None, *_SHORTENING) else ""
        )


class DropFiller(Edit):
    """Keeping every filler would mend the fault too, but would litter the history with them."""

    name, stage, changes = "drop_filler", Stage.HISTORY, "order"
    purpose = "Stop adding filler to [conversation history]"

    def apply(self, traffic: Traffic) -> None:
        pairs = ((traffic[parent], prompt) for _, prompt, parent in with_parents(traffic) if self.is_asked_by(prompt))
        fillers = {content for pair in pairs for content in _filler_between(*pair)}
        for number, prompt in traffic.items() if fillers else ():
            body = prompt.body
            if gone := {at for at in _small_texts(prompt) if body.segments[at].content in fillers}:
                traffic[number] = _without_blocks(prompt, gone)

    @property
    def title(self) -> str:
        return "Put the marker on a real block"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return (
            "A blank or filler block carries a marker, and changes the history when the marker moves. "
            "Leave it out, and put the marker on the real block before it. A tool result can take one."
        )


def _small_texts(prompt: Prompt) -> Iterator[int]:
    """The positions of the whole blocks that could be fillers."""
    body = prompt.body
    for at, segment in enumerate(body.messages, body.setup_end):
        is_small = segment.kind == Kind.TEXT and segment.estimate <= MAX_FILLER_TOKENS
        is_whole = is_small and body.inside_blocks.isdisjoint((at, at + 1))
        if is_whole and body.run.roles.count(segment.role, max(0, at - 1), at + 2) > 1:
            yield at


def _filler_between(old: Prompt, new: Prompt) -> list[bytes]:
    """The content of the smallest marked text that the history has in one of the two prompts and not in the other."""

    def places(prompt: Prompt, end: int) -> set[tuple[int, bytes]]:
        body = prompt.body
        return {(at - body.setup_end, body.segments[at].content) for at in _small_texts(prompt) if at < end}

    moved = {content for _, content in places(old, old.body.end) ^ places(new, new.body.end - new.fresh)}
    marked = (
        prompt.body.segments[at] for prompt in (old, new) for at in _small_texts(prompt) if at + 1 in prompt.markers
    )
    return [segment.content for segment in sorted(marked, key=lambda s: s.estimate) if segment.content in moved][:1]


def _without_blocks(prompt: Prompt, gone: set[int]) -> Prompt:
    """The marker of a block that is taken out goes to the nearest block before it that can have one."""
    body, positions = prompt.body, count(prompt.body.setup_end)
    edited = prompt.with_segments(messages=without(body.messages, lambda _: next(positions) in gone))
    markers: dict[int, float] = {}
    for position, lifetime in sorted(prompt.markers.items()):
        kept = position - sum(at < position for at in gone)
        if position - 1 in gone:
            kept = next((at for at in range(kept, 0, -1) if can_mark(edited, at)), 0)
        if kept:
            markers.setdefault(kept, lifetime)
    return edited.but(markers=markers, fresh=prompt.fresh - sum(at >= body.end - prompt.fresh for at in gone))


class HandOff(Edit):
    name, stage, changes = "hand_off", Stage.HISTORY, "content"
    purpose = "Give the other model a brief in place of [conversation history]"
    can_be_a_step = False  # the other model loses the history

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        return [cls()] if any(_switches(prompt) for _, prompt, _ in with_parents(traffic)) else []

    def apply(self, traffic: Traffic) -> None:
        starts: dict[int, int] = {}
        for number, prompt, parent in with_parents(traffic):
            body = prompt.body
            if _switches(prompt) and parent not in starts:
                shapes = ((segment.role, segment.starts, segment.kind) for segment in body.messages)
                asks = [at for at, shape in enumerate(shapes) if shape == (Role.USER, Start.ITEM, Kind.TEXT)]
                starts[number] = max(asks, default=0)
            elif parent in starts and not _switches(prompt):
                starts[number] = starts[parent]
            if number in starts:
                traffic[number] = prompt.with_segments(messages=body.messages[starts[number] :])

    @property
    def title(self) -> str:
        return "Hand the other model a brief, not the history"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return "Send the other model only the user's latest request, as to a sub-agent."


def _switches(prompt: Prompt) -> bool:
    return any(finding.cause == "model_changed" for finding in prompt.findings)
