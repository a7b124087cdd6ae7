"""Turns an edited prompt back into a request, so that what is written out is just what was simulated."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from breakwatch.core.words import lifetime_name
from breakwatch.detector.prompts.blocks import Item
from breakwatch.detector.prompts.parse.sections import Source
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.detector.prompts.prompt import Origin, Prompt, Segment, Start
from breakwatch.providers import DIALECTS, Json, Kind, Role, writing
from breakwatch.providers.rules import RETENTION
from breakwatch.providers.writing import DraftBlock, DraftItem

SourceOf = Callable[[Item], Source]


def request_of(prompt: Prompt, source_of: SourceOf, envelope_of: Callable[[Turn], Json]) -> bytes:
    envelope = envelope_of(prompt.turn)
    for name, donor in prompt.borrowed.items():
        envelope = writing.with_setting(envelope, name, envelope_of(donor))
    for path, value in (_option_members(prompt) | dict(prompt.members)).items():
        envelope = writing.with_member(envelope, path, value)
    if prompt.is_added:
        envelope, _ = writing.with_least_output(envelope, prompt.dialect, prompt.traits.provider, is_warm_up=True)
    markers = _spelled_markers(prompt)
    if prompt.turn.context.automatic_marker is not None:  # it stays at the top level while it marks the last block
        envelope = writing.with_member(envelope, "cache_control", markers.pop(prompt.body.end, {}).get("cache_control"))
    ahead, behind = _outside_the_prompt(prompt.turn, source_of)
    items = [*ahead, *_items(prompt, markers, source_of), *behind]
    strings = {field.name: not field.is_list for field in prompt.turn.fields}
    return writing.request_of(prompt.dialect, envelope, items, strings)


def _spelled_markers(prompt: Prompt) -> dict[int, Json]:
    """By position. There are none if a gateway adds them."""
    default = prompt.lifetime or prompt.traits.lifetime
    ttls = {at: lifetime_name(ttl) if ttl not in (0, default) else None for at, ttl in sorted(prompt.markers.items())}
    spelled = {at: writing.marker_for(prompt.traits, prompt.dialect, ttl) for at, ttl in ttls.items()}
    return {} if prompt.is_inferred else spelled


def _option_members(prompt: Prompt) -> dict[str, Any]:
    """The changes to the request's top level that its markers and its lifetime need."""
    sent, members = prompt.turn.context, dict[str, Any]()
    if prompt.explicit_only != sent.explicit_only:
        members["prompt_cache_options.mode"] = "explicit" if prompt.explicit_only else "implicit"
    traits, lifetime = prompt.traits, prompt.lifetime or prompt.traits.lifetime
    if traits.caching == "markers" or lifetime == (prompt.turn.layout.lifetime or traits.lifetime):
        return members
    if traits.has_retention:
        return members | {RETENTION: "24h" if lifetime >= traits.longest_lifetime(prompt.dialect) else "in_memory"}
    return members | {"prompt_cache_options.ttl": lifetime_name(lifetime)}


def marker_words(before: Prompt, after: Prompt) -> str:
    """What differs between their markers, as the provider's request spells it."""
    body, paths, name = after.body, after.paths(after.body.end), after.traits.marker_name(after.dialect)
    has_top_level, options, places = before.turn.context.automatic_marker is not None, _option_members(after), []
    for position, marker in _spelled_markers(after).items():
        where, text = paths[position - 1], json.dumps(marker)
        if position == body.end:
            where = "the request's top level" if has_top_level else "the last block"
        elif position == body.last:
            where = "the block before the one that is sent last"
        elif position == body.last - after.fresh and body.last < body.end and after.parent is not None:
            where = "the block that the previous request marked last"
        elif where == "instructions":
            where = "a leading developer message that holds the text of `instructions`, which takes none"
        places.append(f"{text} after {where}" if "cachePoint" in marker else f"{text[1:-1]} on {where}")
    sentences = [f"Put {', and '.join(places)}."] if places else []
    if before.markers:
        top_level = ", the one at the request's top level included" * (has_top_level and body.end not in after.markers)
        sentences.append(f"{'Send no other' if places else 'Remove every'} {name}{top_level}.")
    if options:
        members = {path.partition(".")[2]: value for path, value in options.items()}
        why = ", or the whole prompt is written at a premium" * (members.get("mode") == "explicit")
        sentences.append(f'Send "prompt_cache_options": {json.dumps(members)}{why}.')
    return " ".join(sentences)


def _outside_the_prompt(turn: Turn, source_of: SourceOf) -> tuple[list[DraftItem], list[DraftItem]]:
    """Claude Code's billing line, which must come first, and the tools that are deferred."""
    ahead, behind = list[DraftItem](), list[DraftItem]()
    for field in turn.fields:
        for element, item in enumerate(field.items if field.name != DIALECTS[turn.context.dialect].history else ()):
            if item.blocks and turn.traits.is_outside_prompt(item.blocks[0].kind, f"{field.name}[{element}]"):
                block, value = item.blocks[0], source_of(item).value
                draft = DraftItem(field.name, block.role, [DraftBlock(item=value)], value, True)
                (ahead if block.kind == Kind.BILLING else behind).append(draft)
    return ahead, behind


def _items(prompt: Prompt, markers: dict[int, Json], source_of: SourceOf) -> Iterator[DraftItem]:
    body, turn, history = prompt.body, prompt.turn, DIALECTS[prompt.dialect].history
    positions = [*range(body.end)]
    if any(field.held for field in turn.fields):  # the server holds all up to its latest reply
        setup = [] if turn.context.inherits_setup else positions[: body.setup_end]
        positions = setup + positions[body.run.roles.rfind(Role.ASSISTANT) + 1 :]
    items: list[list[tuple[list[Segment], Json | None]]] = []
    for segment, marker in (
        *((segment, None) for segment in prompt.uncached),
        *((body.segments[at], markers.get(at + 1)) for at in positions),
    ):
        if segment.starts == Start.ITEM or not items:
            items.append([])
        joined = items[-1].pop()[0] if items[-1] and not segment.starts else []
        items[-1].append(([*joined, segment], marker))
    for blocks in items:
        segments = [segment for block, _ in blocks for segment in block]
        home = next(filter(None, map(Segment.home, segments)), None)
        drafts = [_block(block, marker, source_of) for block, marker in blocks]
        recorded_blocks = [home._replace(rank=rank) for rank in range(len(home.item.blocks))] if home else []
        is_intact = recorded_blocks == [block[0].origin for block, _ in blocks] and not any(new.text for new in drafts)
        recorded = home and source_of(home.item).value
        yield DraftItem(home.field if home else history, segments[0].role, drafts, recorded, is_intact)


def _block(segments: Sequence[Segment], marker: Json | None, source_of: SourceOf) -> DraftBlock:
    """Text that did not follow on in the recorded request starts on a new line."""
    text, follows = "", None
    for segment in segments:
        chars = segment.chars or (0, None)
        is_apart = text and follows != (segment.origin, chars[0]) and not text.endswith("\n")
        text, follows = text + "\n" * bool(is_apart) + text_of(segment, source_of), (segment.origin, chars[1])
    first = segments[0]
    if (home := first.home()) and first.text is None and text == _whole_text(home, source_of):
        return DraftBlock(None, source_of(home.item).value, home.item.blocks[home.rank].path, marker)
    return DraftBlock(text, marker=marker)


def text_of(segment: Segment, source_of: SourceOf) -> str:
    if segment.text is not None or segment.origin is None:
        return segment.text or ""
    return _whole_text(segment.origin, source_of)[slice(*segment.chars or (None,))]


def _whole_text(origin: Origin, source_of: SourceOf) -> str:
    return [part for part in source_of(origin.item).parts() if part.is_block][origin.rank].text
