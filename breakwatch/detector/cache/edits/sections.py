"""Edits to one section of the setup, or to the setup as a whole, that a conversation changes as it goes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby, pairwise
from typing import ClassVar

from msgspec.structs import replace

from breakwatch.core.causes import PATTERNS
from breakwatch.core.exchange import TENANT
from breakwatch.core.verdict import Terms
from breakwatch.detector.cache.edits.edit import Changes, Edit, Stage, audiences, with_parents
from breakwatch.detector.cache.edits.notes import leave_notes, with_notes, without
from breakwatch.detector.prompts.diff.changes import merge_orders
from breakwatch.detector.prompts.prompt import Prompt, Segment, Segments, Start, Tier, Traffic
from breakwatch.providers import Role

_SLIPS = {
    "reordered": "Sort these items before joining them. A set, or a directory listing, has no fixed order.",
    "key_order": "Build this JSON once and reuse it, or serialise it with sorted keys.",
    "whitespace": "Build this text once and reuse it. Normalise line ends when you load it from a file.",
    "encoding": "Build this text once and reuse it. Use one Unicode form and one JSON encoder.",
}


def what_varies(pattern: str | None) -> str:
    return (pattern and PATTERNS[pattern].varying) or "what varies"


def _in_section(traffic: Traffic, section: str | None) -> Callable[[Segment], bool]:
    """ "system" is the text that has no heading or, if all of it has one, the whole."""
    setups = {id(prompt.body.setup): prompt.body.setup for prompt in traffic.values()}.values()
    if section == "system" and not any(segment.name == section for setup in setups for segment in setup):
        return lambda segment: segment.role != Role.TOOLS
    return lambda segment: segment.name == section


def _by_section(setup: Segments) -> dict[str, Segments]:
    """A name that repeats gets a number."""
    seen, sections = Counter[str](), {}
    for name, segments in groupby(setup, lambda segment: segment.name):
        seen[name] += 1
        sections[f"{name} {seen[name]}"] = tuple(segments)
    return sections


def _joined(sections: Iterable[Segments]) -> Segments:
    segments = [segment for section in sections for segment in section]
    roles = [None, *(segment.role for segment in segments)]
    return tuple(
        segment if segment.role == before or segment.starts == Start.ITEM else segment.placed(Start.ITEM)
        for before, segment in zip(roles, segments, strict=False)
    )


def _held(setup: Segments, first: Segments, is_held: Callable[[Segment], bool]) -> Segments:
    """`setup` with the held sections of `first`. A neighbour's trailing blanks shift when one comes or goes."""
    own, theirs = _by_section(setup), _by_section(first)
    held = {name: section for name, section in theirs.items() if is_held(section[0])}
    kept = {name: section for name, section in own.items() if not is_held(section[0])}
    kept |= {name: theirs[name] for name in kept.keys() & theirs.keys() if kept[name][0].gist == theirs[name][0].gist}
    sections = kept | held
    order = merge_orders([name for name in own if name in sections], [name for name in theirs if name in sections])
    return _joined(map(sections.__getitem__, order))


class Hold(Edit):
    name, stage, changes, takes = "hold", Stage.SETUP, "content", "SECTION"
    purpose = "Keep [instructions and tools] unchanged during a conversation"
    undoes: ClassVar[tuple[str, ...]] = "system_changed", "tools_changed"

    def rivals(self, traffic: Traffic) -> Iterable[Edit]:
        is_system = (self.argument or "").startswith("system")
        return (MoveToTail(self.argument), SendLast(self.argument)) if is_system else ()

    def apply(self, traffic: Traffic) -> None:
        is_held, setups, notes = _in_section(traffic, self.argument), dict[int, Segments](), dict[int, Segments]()
        steady: dict[int, set[bytes]] = {}  # the held text that every version so far has had
        firsts: dict[Hashable, int] = {}
        for number, prompt in traffic.items():
            own = [segment for segment in prompt.body.setup if is_held(segment)]
            setups[number], steady[number] = prompt.body.setup, {segment.content for segment in own}
            first = prompt.parent if prompt.parent in traffic else None
            if first is None and (likeness := self._likeness(own)):
                first = firsts.setdefault((prompt.tags.get(TENANT), likeness), number)
            if first is not None and first != number:
                setups[number] = _held(prompt.body.setup, setups[first], is_held)
                steady[number] &= steady[first]
                notes[number] = tuple(segment for segment in own if segment.content not in steady[number])
        leave_notes(traffic, setups, notes)

    def _likeness(self, held: Sequence[Segment]) -> Hashable:
        """Conversations for which this is the same, and not None, all keep the first one's version."""
        return None

    @property
    def title(self) -> str:
        return f"Hold {self.argument} still"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        what = "the tool's definition" if (self.argument or "").startswith("tools") else "this section"
        return (
            f"Keep {what} as the conversation first sent it. Add what changes to the newest user message, "
            "and leave it there on later turns."
        )


class StopClock(Hold):
    """Conversations share a tool's definition only if nothing but its clock differs."""

    name = "stop_clock"
    purpose = "Take the clock out of [tools]"
    undoes = ("tools_changed: timestamp",)

    def _likeness(self, held: Sequence[Segment]) -> Hashable:
        return tuple(segment.timeless or segment.content for segment in held)

    @property
    def title(self) -> str:
        return f"Take the clock out of {self.argument}"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return (
            "Send the same definition of this tool in every request. Give the time in the newest user message, "
            "and leave it there on later turns."
        )


class MoveToTail(Edit):
    name, stage, changes, takes = "move_to_tail", Stage.SETUP, "content", "SECTION"
    purpose = "Move what keeps changing out of [instructions]"
    undoes = ("system_changed: varying",)

    def rivals(self, traffic: Traffic) -> Iterable[Edit]:
        return [SendLast(self.argument)]

    def _taken_out(self, traffic: Traffic) -> tuple[dict[int, Segments], dict[int, Sequence[Segment]]]:
        is_in_section = _in_section(traffic, self.argument)

        def varies(segment: Segment) -> bool:
            return segment.tier == Tier.OWN and segment.role == Role.SYSTEM and is_in_section(segment)

        setups = {number: without(prompt.body.setup, varies) for number, prompt in traffic.items()}
        return setups, {number: list(filter(varies, prompt.body.setup)) for number, prompt in traffic.items()}

    def apply(self, traffic: Traffic) -> None:
        leave_notes(traffic, *self._taken_out(traffic))

    def changes_in(self, traffic: Traffic) -> Changes:
        """In a conversation, the model also sees the earlier values."""
        return "content" if any(with_parents(traffic)) else "order"

    @property
    def title(self) -> str:
        return f"Move what varies in {self.argument} to the newest message"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return self._words(what_varies(pattern))

    def step_words(self, before: Prompt, after: Prompt, pattern: str | None) -> str:
        """A finding names one value, but the step moves all that the workload's requests do not share."""
        kept = {part.content for part in after.body.system}
        tokens = before.sizing.tokens(sum(part.estimate for part in before.body.system if part.content not in kept))
        named = f", {what_varies(pattern)} included" if pattern and PATTERNS[pattern].varying else ""
        return self._words(f"all that varies between requests (about {tokens:,} tokens{named})")

    def _words(self, what: str) -> str:
        return (
            f"Move {what} into the newest user message, and leave it there on later turns. "
            "The end of the system prompt is not enough: the history after it would still be lost."
        )


class SendLast(MoveToTail):
    name = "send_last"

    def rivals(self, traffic: Traffic) -> Iterable[Edit]:
        return ()

    def apply(self, traffic: Traffic) -> None:
        setups, notes = self._taken_out(traffic)
        for number, prompt in traffic.items():
            if passing := [replace(note, tier=Tier.PASSING) for note in notes[number]]:
                traffic[number] = prompt.with_segments(
                    setups[number], with_notes(prompt, prompt.body.messages, passing)
                )

    def changes_in(self, traffic: Traffic) -> Changes:
        return "order"

    @property
    def title(self) -> str:
        return f"Send what varies in {self.argument} last, after all that is cached"

    def _words(self, what: str) -> str:
        return (
            f"Take {what} out of the system text. Send it at the end of the newest user message, "
            "after all that is cached, and leave it out of the history on later turns."
        )


class SameBytes(Edit):
    name, stage, changes, takes = "same_bytes", Stage.SPELLING, "order", "SECTION"
    purpose = "Send [instructions and tools] in exactly the same form each time"
    undoes = "system_changed: slip", "tools_changed: slip", "tools_changed: reordered"

    def apply(self, traffic: Traffic) -> None:
        firsts, name = dict[Hashable, Segments](), self.argument
        audience = audiences(traffic, lambda p: [part.content for part in p.body.setup if part.name == name], ())
        for number, prompt in traffic.items():
            sections = (tuple(run) for _, run in groupby(prompt.body.setup, lambda part: (part.name, part.gist)))
            setup = _joined(
                firsts.setdefault((audience[number], section[0].gist), section) if section[0].name == name else section
                for section in sections
            )
            traffic[number] = prompt if setup == prompt.body.setup else prompt.with_segments(setup)

    @property
    def title(self) -> str:
        return f"Send {self.argument} as the same bytes each time"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return _SLIPS.get(pattern or "", "It says the same each time, in other bytes. Build it once and reuse it.")


class SortSections(Edit):
    name, stage, changes = "sort_sections", Stage.SPELLING, "order"
    purpose = "Keep [instructions] in one order"
    undoes = "system_changed: sections", "system_changed: moved"

    def apply(self, traffic: Traffic) -> None:
        firsts: dict[Hashable, list[Segment]] = {}
        audience = audiences(traffic, lambda prompt: pairwise(part.gist for part in prompt.body.system), ())
        for number, prompt in traffic.items():
            system = prompt.body.system
            first = firsts.setdefault((audience[number], *sorted(part.gist for part in system)), system)
            if first != system:
                traffic[number] = prompt.with_segments(prompt.in_cache_order(prompt.body.tools, first))

    @property
    def title(self) -> str:
        return "Keep the system text in one order"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return "Send the system text's sections in one order, and as the same blocks, on every request."


class ReusePrefix(Edit):
    name, stage, changes = "reuse_prefix", Stage.SETUP, "content"
    purpose = "Let [side requests] reuse what is already cached"
    undoes = tuple(
        f"{cause}: {case}"
        for cause in ("tools_changed", "system_changed")
        for case in ("side request", "another agent")
    )

    def apply(self, traffic: Traffic) -> None:
        setups, notes = {number: prompt.body.setup for number, prompt in traffic.items()}, dict[int, Segments]()
        for number, prompt, parent in with_parents(traffic):
            if self.is_asked_by(prompt) or (parent in notes and prompt.body.setup == traffic[parent].body.setup):
                theirs = setups[parent]
                tools = [segment for segment in theirs if segment.role == Role.TOOLS]
                tools += [tool for tool in prompt.body.tools if all(tool.name != other.name for other in tools)]
                setups[number] = prompt.in_cache_order(tools, [part for part in theirs if part.role != Role.TOOLS])
                known = {segment.content for segment in theirs}
                notes[number] = tuple(segment for segment in prompt.body.system if segment.content not in known)
        leave_notes(traffic, setups, notes)

    @property
    def title(self) -> str:
        return "Send side requests on their parent's prefix"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return (
            "Send a side request, such as a summary or a handoff, with its parent's tools and system text, "
            "and add its own instructions as a message."
        )


class PinRelease(Edit):
    name, stage, changes = "pin_release", Stage.SETUP, "content"
    purpose = "Keep each of [conversations] on one release"
    undoes = "tools_changed: release", "system_changed: release"
    can_be_a_step = False  # the conversation does not get the new release's text

    def apply(self, traffic: Traffic) -> None:
        began_on = {number: prompt.turn.provenance.release for number, prompt in traffic.items()}
        for number, prompt, parent in with_parents(traffic):
            if began_on[number] != began_on[parent]:
                began_on[number] = began_on[parent]
                traffic[number] = prompt.with_segments(traffic[parent].body.setup)

    @property
    def title(self) -> str:
        return "Keep each conversation on one release"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return (
            "The conversation went to a release whose prompt differs. Route a conversation to the release that it "
            "began on, or store its tools and system text with it."
        )
