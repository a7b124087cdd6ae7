"""Makes up the traffic that a turn's faults are tried on: earlier prompts that differ from it by just those faults."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace as replace_field
from itertools import islice, takewhile
from struct import unpack

from msgspec.structs import replace

from breakwatch.core.causes import PATTERNS
from breakwatch.core.verdict import without_numbers
from breakwatch.detector.cache.judge.facts import Facts
from breakwatch.detector.cache.judge.faults import Fault
from breakwatch.detector.cache.simulate import probes
from breakwatch.detector.prompts.diff.changes import Change, sections_at, tool_name
from breakwatch.detector.prompts.hashes import DIGEST_BYTES, digest_of
from breakwatch.detector.prompts.history import Entry
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.prompt import Body, Prompt, Segment, Start, Tier, Traffic, made_up_prompt
from breakwatch.providers import Role

_OLDER_REQUESTS = 4  # where a value takes turns, such as the order of the tools, one of these may have sent the same


def entry_of(facts: Facts, earlier: Turn, end: int, readable_after: float = 0) -> Entry:
    """The entry that ends at `end`. If the store lacks it, the one that the request must have written."""
    prompt = Prompt.of(earlier)
    keys = {at: prompt.key(at) for at in (end, *dict(prompt.breakpoints)) if at}  # the others spare a later query
    entry = facts.history.entries(list(keys.values())).get(keys[end]) if end else None
    if entry is not None and entry.exists(facts.turn.time):
        return entry
    lifetimes = [earlier.context.lifetime or earlier.rules.lifetime, *(ttl for _, ttl in earlier.layout.breakpoints)]
    return Entry(0, earlier.time, earlier.time and earlier.time + readable_after, earlier.time, lifetimes[-1])


def by_figures(facts: Facts, reusable: int, entry: Entry, faults: list[Fault]) -> Traffic:
    """Where the place of a fault is not known, a prompt is two blocks: what was read, and the rest."""
    is_changed = any(not fault.scope and fault.finding.cause != "expired" for fault in faults)
    earlier, turn = (
        made_up_prompt(facts.turn, [("read", facts.read), (rest, reusable - facts.read)], entry.lifetime)
        for rest in ("earlier" if is_changed else "rest", "rest")
    )
    scopes = [fault._replace(scope=fault.scope and fault.scope._replace(level="messages")) for fault in faults]
    return _staged([earlier], turn, {1: entry.lifetime}, entry, scopes)


def by_content(facts: Facts, earlier: Turn, entry: Entry, line: Iterable[Turn], faults: list[Fault]) -> Traffic:
    """The prompts are the real ones. The earlier has a marker wherever the cache holds an entry along it."""
    turn, changes = facts.turn, [fault.change for fault in faults if fault.change]
    older = islice((other for other in line if other.id != earlier.id), _OLDER_REQUESTS) if faults[1:] else ()
    *olders, old, new = (
        Prompt.of(other, _body(facts, other, earlier, changes)) for other in (*reversed([*older]), earlier, turn)
    )
    is_setup_alone = all(fault.change and fault.change.zone != "history" for fault in faults)
    stored = _entries_along(facts, earlier, is_setup_alone=is_setup_alone) if turn.rules.caching != "prefix" else {}
    last_alive = min(turn.time or 0, (entry.used or 0) + entry.lifetime)
    ends = [at for at in range(old.body.end + 1) if at not in old.body.inside_blocks]

    def alive_at(now: float) -> dict[int, float]:
        return {ends[at]: found.lifetime for at, found in stored.items() if found.idle(now) <= found.lifetime}

    sizing = old.sizing.through({earlier.layout.estimates[at]: found.tokens for at, found in stored.items()})
    old = old.but(markers={**old.markers, **alive_at(last_alive)}, sizing=sizing)
    return _staged(
        [*olders, old], new.but(fresh=turn.layout.blocks_since_reply), alive_at(turn.time or 0), entry, faults
    )


def _entries_along(facts: Facts, earlier: Turn, *, is_setup_alone: bool) -> dict[int, Entry]:
    """By position, those that the turn's markers would find if nothing differed.

    If only the setup differs, the turn reads all of the messages or none, so no older entry among them matters.
    """
    old, new, prompt = earlier.layout, facts.turn.layout, Prompt.of(earlier)
    probed = () if is_setup_alone else probes(Prompt.of(facts.turn))
    positions = {at - new.setup_end + old.setup_end for at, _ in probed if at > new.setup_end}
    positions.update(at for at, _ in old.breakpoints if at <= old.setup_end or is_setup_alone)
    keys = {at: prompt.key(at) for at in sorted(positions) if at <= old.end}
    entries = facts.history.entries(list(keys.values()))
    return {at: entries[key] for at, key in keys.items() if key in entries}


def _staged(earlier: list[Prompt], turn: Prompt, alive: dict[int, float], entry: Entry, faults: list[Fault]) -> Traffic:
    """Each fault is taken to be real: the cache is exact, heeds each setting, and offers a longer lifetime."""
    *older, old = earlier
    scopes, causes = [fault.scope for fault in faults if fault.scope], {fault.finding.cause for fault in faults}
    names = dict.fromkeys((scope.name for scope in scopes), "earlier")
    breaks = {**turn.rules.breaks, **{scope.name: scope.level for scope in scopes}}
    rules = replace(turn.rules, exact=True, long_lifetime=math.inf, long_lifetime_in=[], breaks=breaks)
    old = old.but(settings={**turn.settings, **names}, time=turn.time, first_byte=float("race" in causes))
    prompts = [*older, old]
    if "expired" in causes:  # other conversations may have kept some of its entries alive
        lifetimes = {at: min(lifetime or entry.lifetime, entry.lifetime) for at, lifetime in old.markers.items()}
        kept = [old.but(markers=alive, explicit_only=True)] if alive else []
        prompts[-1:] = [old.but(time=entry.used, markers=lifetimes, lifetime=entry.lifetime), *kept]
    asked = [replace_field(fault.finding, edit=fault.undo.name) for fault in faults if fault.undo]
    return {
        number: prompt.but(rules=rules, tags=turn.tags, parent=number - 1 if number else None)
        for number, prompt in enumerate([*prompts, turn.but(findings=asked)])
    }


def _body(facts: Facts, turn: Turn, earlier: Turn, changes: Sequence[Change]) -> Body:
    """A block that differs is cut into sections, and a section into its change and the text on each side."""
    layout, setup = turn.layout, list[Segment]()
    old, new = (other.layout.digests_of(0, other.layout.setup_end) for other in (earlier, facts.turn))
    for position, placed in enumerate(layout.setup):
        if placed.block.digest in old and placed.block.digest in new:
            name = f"tools > {tool_name(layout, position)}" if placed.block.role == Role.TOOLS else "unchanged"
            setup.append(Segment.of(placed, layout.run.estimates[position], without_numbers(name), Tier.FIXED))
        else:
            setup += _sections(facts, turn, earlier, position, changes)
    run = layout.run.between(layout.setup_end)
    digests, starts = unpack(f"{DIGEST_BYTES}s" * len(run), run.digests), [Start.BLOCK] * (layout.end + 1)
    for start in layout.starts:
        starts[start] = Start.ITEM
    messages = list(map(Segment, digests, digests, run.roles, run.kinds, run.estimates, starts[layout.setup_end :]))
    for change in [change for change in changes if change.zone == "history" and turn in (earlier, facts.turn)][:1]:
        at, start = change.position - earlier.layout.setup_end, earlier.layout.estimates[change.position]
        if change.cause == "out_of_order":  # only the edit for that asks which messages are fixed
            messages[:at] = [replace(segment, tier=Tier.FIXED) for segment in messages[:at]]
        if 0 <= at < len(messages) and (change.cause == "out_of_order" or change.estimate_before > start):
            messages[at : at + 1] = _around(change, messages[at], start)
    return Body(setup, messages)


def _sections(facts: Facts, turn: Turn, earlier: Turn, position: int, changes: Sequence[Change]) -> Iterator[Segment]:
    layout = turn.layout
    whole = Segment.of(layout.placed(position), layout.run.estimates[position])
    found = sections_at(layout, position, facts.texts.sections)
    ends = [*(later.estimate_before for later in found[1:]), layout.estimates[position + 1]]
    for number, (here, end) in enumerate(zip(found, ends, strict=True)):
        is_changed = (
            change
            for change in changes
            if (here.place in change.old_places and turn is earlier)
            or (without_numbers(change.section) == without_numbers(here.name) and change.zone != "history")
        )
        change = next(is_changed, None)
        segment = whole.part(
            here.section.exact.to_bytes(DIGEST_BYTES),
            max(0, end - here.estimate_before),
            is_first=not number,
            name=without_numbers(change.section if change and here.role != Role.TOOLS else here.name),
            tier=Tier.OWN if change else Tier.FIXED,
            gist=here.section.trimmed,
        )
        start = _section_start(facts, earlier, change) if change else None
        if change and start is not None and here.role != Role.TOOLS:
            yield from _around(change, replace(segment, gist=1) if PATTERNS[change.pattern].is_slip else segment, start)
        else:
            yield (
                replace(segment, gist=1)
                if change and change.old_places and PATTERNS[change.pattern].is_slip
                else segment
            )


def _section_start(facts: Facts, earlier: Turn, change: Change) -> int | None:
    """The estimate before the section that a change lies in. None if the change is to whole sections."""
    if bool(change.old_places) != bool(change.new_places) or change.position >= earlier.layout.end:
        return None
    starts = (found.estimate_before for found in sections_at(earlier.layout, change.position, facts.texts.sections))
    return max(takewhile(change.estimate_before.__ge__, starts), default=change.estimate_before)


def _around(change: Change, segment: Segment, start: int) -> list[Segment]:
    head = min(max(0, change.estimate_before - start), segment.estimate)
    middle = min(max(1, change.estimate), segment.estimate - head)
    parts = (
        (digest_of(f"before {change.section}"), head, Tier.FIXED),
        (segment.content, middle, Tier.OWN),
        (digest_of(f"after {change.section}"), segment.estimate - head - middle, Tier.FIXED),
    )
    return [segment.part(content, size, is_first=not at, tier=tier) for at, (content, size, tier) in enumerate(parts)]
