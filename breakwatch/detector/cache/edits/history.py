"""Edits to the messages that a conversation has already sent."""

from collections.abc import Iterable

from breakwatch.core.causes import PATTERNS
from breakwatch.core.verdict import Terms
from breakwatch.detector.cache.edits.edit import Edit, Stage, with_parents
from breakwatch.detector.cache.edits.notes import with_notes
from breakwatch.detector.prompts.prompt import Prompt, Segment, Start, Traffic
from breakwatch.providers import Kind, Role

_CONTEXT_TOKENS = 180_000  # most models take this much, with room for an answer
_SHORTENING = "cleared", "truncated"


def _can_be_a_note(segment: Segment) -> bool:
    return segment.role != Role.ASSISTANT and segment.kind in (Kind.TEXT, Kind.IMAGE, Kind.FILE)


class KeepHistory(Edit):
    name, stage, changes, takes = "keep_history", Stage.HISTORY, "content", "[TOKENS]"
    undoes = ("history_changed",)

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


class HandOff(Edit):
    name, stage, changes = "hand_off", Stage.HISTORY, "content"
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
