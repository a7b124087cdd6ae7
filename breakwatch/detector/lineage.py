"""Finds the earlier request that a request continues, from content alone.

Every turn is filed under a few keys, and a later request derives the keys that its parent would have been filed
under. A key names only its newest turn, so a lookup costs the same however common an opening message is. Keys come
from messages, never from tools or system text alone, because those are what may have changed.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from breakwatch.detector.blocks import Block, Field, Kind, Part, Role, digest_of, key_of, make_item, utf8
from breakwatch.detector.compare import Change, setup_changes
from breakwatch.detector.rewrite import Rewrite
from breakwatch.detector.turn import History, Turn

_RUNS_PROBED = 4  # so that a parent is still found after a few unrecorded turns
_MIN_UNIQUE_ID = 12
_MIN_UNIQUE_TEXT = 80
_MIN_SIBLING_SHARE = 0.9
_MIN_WEAK_SHARE = 0.5
_DEFAULT_RECENT = 3600  # for caches that have no lifetime
_UNKNOWN_REPLY_TOKENS = 50

# "same" has the same tools, system text and messages, and "prefix" only the messages.
Proof = Literal["certain", "same", "prefix", "opening", "weak"]


@dataclass(slots=True)
class Parent:
    turn: Turn
    horizon: int  # the position in the child at which the parent's prompt ends
    repeats_opening: bool = False  # the same first request again: another conversation, on the same cache


class Sibling(NamedTuple):
    turn: Turn
    changes: list[Change]


class _Lead(NamedTuple):
    key: int
    horizon: int
    proof: Proof


def echo_of(part: Part) -> int:
    """A hash of what stays the same when a client replays this part of a reply. Odd if it is all but unique."""
    if part.role != Role.ASSISTANT:
        return 0
    if len(part.identity) >= _MIN_UNIQUE_ID:
        return key_of(utf8(part.identity)) | 1
    text = part.text.strip()
    if part.kind == Kind.CALL:
        try:
            text = json.dumps(json.loads(text), sort_keys=True)
        except (ValueError, RecursionError):
            text = text.replace(" ", "")
    return key_of(utf8(part.name + text)) & ~1 | (len(text) >= _MIN_UNIQUE_TEXT)


def echoes_of(reply: Sequence[tuple[str, int]]) -> tuple[int, ...]:
    """From (kind, echo) pairs: the last thing said, then the first unique one. Clients often drop thinking."""
    spoken = [echo for kind, echo in reply if kind != Kind.THINKING][-1:]
    unique = [echo for _, echo in reply if echo & 1][:1]
    return tuple(dict.fromkeys(spoken + unique))


def _key(*parts: object) -> int:
    return key_of(utf8(repr(parts)))


class Keys:
    """The keys of one turn."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._layout = turn, turn.layout
        layout, context = self._layout, turn.context
        self._place = context.host, turn.model
        self._setup = _key(key_of(layout.digests_of(0, layout.setup_end)), self._place)
        self._named = _key(turn.label, context.session, context.agent) if turn.label or context.session else None
        self.runs = layout.assistant_runs(_RUNS_PROBED)

    def _messages(self, end: int) -> int:
        return key_of(self._layout.digests_of(self._layout.setup_end, end))

    def _tail(self, end: int) -> int:
        return key_of(self._layout.digests_of(max(self._layout.setup_end, end - 2), end))

    def _echoes(self, start: int, end: int) -> tuple[int, ...]:
        blocks = [self._layout.slot(position).block for position in range(start, end)]
        return echoes_of([(block.kind, block.echo) for block in blocks])

    def filed(self) -> list[int]:
        """The keys under which later requests will look for this turn."""
        turn, layout = self._turn, self._layout
        messages, echoes = self._messages(layout.end), turn.reply.echoes
        keys = [_key("messages", messages), _key("same", messages, self._setup), *self.siblings()]
        keys += [_key("replied", echo) for echo in echoes]
        if echoes:
            keys.append(_key("answered", messages, echoes[0]))
            if not echoes[0] & 1:
                keys.append(_key("tail", self._tail(layout.end), echoes[0]))
        if self.runs:
            keys += [_key("carried", echo) for echo in self._echoes(*self.runs[0])[-1:]]
        if layout.setup_end < layout.reach < layout.end:
            keys.append(_key("same", self._messages(layout.reach), self._setup))
        if self._named:
            keys += [_key("named", self._named, messages), _key("named", self._named)]
        if turn.reply.id:
            keys.append(_key("response", turn.reply.id))
        if turn.context.conversation:
            keys.append(_key("conversation", turn.context.conversation))
        return keys

    def leads(self) -> Iterator[_Lead]:
        """Where a parent may be filed, the most telling place first."""
        layout = self._layout
        latest = self.runs[0][1] if self.runs else layout.setup_end
        # The same request again, or with blocks added to its last message.
        for end in range(layout.end, max(latest, layout.end - 4), -1):
            yield from self._prefix_leads(end, is_repeat=not self.runs)
        horizon = layout.end
        for index, (start, end) in enumerate(self.runs):
            echoes = self._echoes(start, end)
            carried = [_Lead(_key("carried", echo), horizon, "weak") for echo in echoes]
            yield from carried if index else ()
            if self._named:
                yield _Lead(_key("named", self._named, self._messages(start)), start, "opening")
            yield from (_Lead(_key("answered", self._messages(start), echo), start, "certain") for echo in echoes[:1])
            yield from (_Lead(_key("replied", echo), start, "certain") for echo in echoes if echo & 1)
            yield from self._prefix_leads(start, is_repeat=False)
            yield from (_Lead(_key("tail", self._tail(start), echo), start, "weak") for echo in echoes[:1])
            yield from (_Lead(_key("replied", echo), start, "weak") for echo in echoes if not echo & 1)
            yield from () if index else carried
            horizon = start
        if self._named and self.runs:
            yield _Lead(_key("named", self._named), self.runs[0][0], "weak")

    def awaited(self) -> list[int]:
        """The keys that the turn's own parent will be filed under, should it arrive late."""
        if self._turn.context.continues:
            return [_key("response", self._turn.context.continues)]
        return [
            key
            for start, end in self.runs[:1]
            for key in (
                _key("messages", self._messages(start)),
                *(_key("replied", echo) for echo in self._echoes(start, end) if echo & 1),
            )
        ]

    def _prefix_leads(self, end: int, *, is_repeat: bool) -> Iterator[_Lead]:
        if end > self._layout.setup_end:
            messages = self._messages(end)
            yield _Lead(_key("same", messages, self._setup), end, "same")
            if not is_repeat:
                is_opening = not self._layout.assistant_turns(0, end)
                yield _Lead(_key("messages", messages), end, "opening" if is_opening else "prefix")

    def siblings(self) -> list[int]:
        """Keys that a request with nearly the same tools and system text is likely to share."""
        layout = self._layout
        texts = [slot.block for slot in layout.setup[: layout.static_end] if slot.block.sketch]
        sketch = max(texts, key=lambda block: block.weight).sketch if texts else ()
        tools = [key_of(layout.digests_of(0, layout.tools_end))] if layout.tools_end else []
        return [self._setup, *(_key("like", self._place, trait) for trait in (*sketch, *tools, None))]


def held_parent(turn: Turn, history: History) -> Parent | None:
    """Follows a reference to history that the server holds, and completes the turn's prompt with it."""
    context = turn.context
    if not context.continues and not context.conversation:
        return None
    key = _key("response", context.continues) if context.continues else _key("conversation", context.conversation)
    found = history.anchors([key]).get(key)
    if found is None or (parent := history.turn(found)) is None:
        return None
    name = turn.fields[-1].name if turn.fields else ""
    setup = [field for field in parent.fields if field.name != name] if context.inherits_setup else []
    earlier = [item for field in parent.fields if field.name == name for item in field.items]
    # The reply's text is not kept, so one block stands for it.
    digest = digest_of(f"reply {parent.reply.id} {parent.reply.echoes}")
    reply = Block(digest, Role.ASSISTANT, Kind.OTHER, parent.reply.usage.output or _UNKNOWN_REPLY_TOKENS)
    turn.set_prompt(
        [
            *(Field(field.name, field.items, field.is_list, held=True) for field in setup),
            *turn.fields[:-1],
            Field(name, [*earlier, make_item(digest, (reply,))], held=True),
            *turn.fields[-1:],
        ]
    )
    return Parent(parent, turn.layout.setup_end + parent.layout.end - parent.layout.setup_end)


def find_parent(turn: Turn, keys: Keys, history: History) -> Parent | None:
    leads = list(keys.leads())
    filed = history.anchors([lead.key for lead in leads])

    def confirmed(among: Iterable[_Lead]) -> Iterator[Parent]:
        for lead in among:
            candidate = history.turn(filed[lead.key]) if lead.key in filed else None
            if candidate and _came_before(candidate, turn) and _confirm(turn, candidate, lead, history):
                yield Parent(candidate, lead.horizon, repeats_opening=not keys.runs and bool(candidate.reply.echoes))

    parent = next(confirmed(leads), None)
    if parent is None or _is_same_agent(parent.turn, turn):
        return parent
    # Agents that are sent the same messages, such as a guardrail and the agent it guards, each keep their own cache.
    own = next(confirmed(lead for lead in leads if lead.proof == "same"), None)
    return own if own and turn.layout.assistant_turns(own.horizon) <= 1 else parent


def _is_same_agent(other: Turn, turn: Turn) -> bool:
    old, new = other.layout, turn.layout
    return _is_same_place(other, turn) and old.digests_of(0, old.setup_end) == new.digests_of(0, new.setup_end)


def _is_same_place(other: Turn, turn: Turn) -> bool:
    return (other.context.host, other.model) == (turn.context.host, turn.model)


def _came_before(candidate: Turn, turn: Turn) -> bool:
    is_later = candidate.time is not None and turn.time is not None and candidate.time > turn.time
    return not is_later and candidate.id != turn.id


def _confirm(turn: Turn, candidate: Turn, lead: _Lead, history: History) -> bool:
    if lead.proof in ("certain", "same"):
        return True
    old, new = candidate.layout, turn.layout
    is_opening = new.assistant_turns() <= candidate.preset
    if lead.proof == "prefix" and not is_opening:
        return True
    if turn.label and candidate.label and turn.label != candidate.label:
        return False
    if lead.proof == "opening":
        # Different agents are asked the same question. A reply that was not seen cannot tell them apart.
        return not candidate.reply.echoes or _has_like_setup(candidate, turn, history)
    if lead.proof == "prefix":
        return _is_like_agent(candidate, turn, history)
    if is_opening and old.digests_of(old.end - 1, old.end) != new.digests_of(new.end - 1, new.end):
        return False  # the same examples or greeting before another question
    if is_opening and not _is_like_agent(candidate, turn, history):
        return False
    if any(old.slot(start).block.echo & 1 for start in _shared_replies(candidate, turn)):
        return True
    changes = Rewrite(old, new, old.end, lead.horizon, history.sections).changes()
    weight = old.totals[old.end] - old.totals[old.setup_end]
    return sum(change.weight for change in changes) <= weight * (1 - _MIN_WEAK_SHARE)


def _is_like_agent(other: Turn, turn: Turn, history: History) -> bool:
    """The same examples and question are also put to other agents and models."""
    return _is_same_place(other, turn) and _has_like_setup(other, turn, history)


def _has_like_setup(other: Turn, turn: Turn, history: History) -> bool:
    return _setup_share(other, turn, history)[0] >= _MIN_WEAK_SHARE


def _shared_replies(candidate: Turn, turn: Turn) -> Iterator[int]:
    """The positions in the candidate's latest assistant turn whose blocks the turn replays."""
    old, new = candidate.layout, turn.layout
    replayed = {new.slot(at).block.echo for run in new.assistant_runs(_RUNS_PROBED) for at in range(*run)}
    return (at for run in old.assistant_runs(1) for at in range(*run) if old.slot(at).block.echo in replayed)


def _setup_share(other: Turn, turn: Turn, history: History) -> tuple[float, list[Change]]:
    old, new = other.layout, turn.layout
    changes = setup_changes(old, new, history.sections)
    weight = max(old.totals[old.setup_end], new.totals[new.setup_end], 1)
    return 1 - sum(change.weight for change in changes) / weight, changes


def find_sibling(turn: Turn, keys: Keys, history: History) -> Sibling | None:
    """The recent request, to the same model and host, whose tools and system text are nearest to this one's."""
    wanted = keys.siblings()
    filed = history.anchors(wanted)
    best, best_share = None, _MIN_SIBLING_SHARE
    for turn_id in dict.fromkeys(filed[key] for key in wanted if key in filed):
        other = history.turn(turn_id)
        if other is None or not _came_before(other, turn) or not _is_recent(other, turn):
            continue
        sizes = [layout.totals[layout.setup_end] for layout in (other.layout, turn.layout)]
        if min(sizes) < max(sizes) * _MIN_SIBLING_SHARE:
            continue
        share, changes = _setup_share(other, turn, history)
        if not changes:
            return Sibling(other, [])
        if share >= best_share:
            best, best_share = Sibling(other, changes), share
    return best


def _is_recent(other: Turn, turn: Turn) -> bool:
    if other.time is None or turn.time is None:
        return True
    lifetime = max((mark.lifetime for mark in other.layout.breakpoints), default=other.rules.lifetime)
    return turn.time - other.time <= (lifetime if lifetime != float("inf") else _DEFAULT_RECENT)
