"""Tells when two sources have recorded one call, and which of them saw more of it."""

from typing import NamedTuple

from breakwatch.core.exchange import WIRE
from breakwatch.detector.prompts.hashes import index_key
from breakwatch.detector.prompts.lineage.keys import MIN_RESPONSE_ID, response_key
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.providers import Usage

SAME_CALL_SECONDS = 20  # sources stamp a call as it is prepared, as it is sent, or when its reply begins
_SKIMMED_UNSEEN = 3  # of a request's four parts. A skimmed record shows more than usage alone, and less than any text


class CallKeys(NamedTuple):
    """Those under which the records of one call are filed."""

    figures: int  # some sources keep no id of the provider's
    figures_on_wire: int  # apart, since two records from the wire never merge
    response: int | None

    @classmethod
    def of(cls, usage: Usage, response_id: str | None) -> "CallKeys":
        response = response_key(response_id) if response_id else None
        return cls(figures_key(usage, is_wire=False), figures_key(usage, is_wire=True), response)


def figures_key(usage: Usage, *, is_wire: bool) -> int:
    return index_key("figures", is_wire, usage.input, usage.read or 0)


def same_call_keys(turn: Turn) -> list[int]:
    """Where another record of the call would be filed."""
    if not (usage := turn.usage).input or turn.time is None:
        return []
    if turn.view is None:
        return [figures_key(usage, is_wire=False)]
    return list(filter(None, CallKeys.of(usage, turn.reply.id if _has_id(turn) else None)))


def is_same_call(one: Turn, other: Turn) -> bool:
    are_both_live = all(turn.view is None or turn.view.source == WIRE for turn in (one, other))
    if are_both_live or one.usage.input != other.usage.input:
        return False
    if _has_id(one) and _has_id(other):
        return one.reply.id == other.reply.id
    if one.time is None or other.time is None or abs(one.time - other.time) > SAME_CALL_SECONDS:
        return False
    if one.view and other.view and (one.view.source, one.view.library) == (other.view.source, other.view.library):
        return one.view.call == other.view.call or _is_inside(one, other) or _is_inside(other, one)
    return bool(_models(one) & _models(other))


def shows_more(one: Turn, other: Turn) -> bool:
    def rank(turn: Turn) -> tuple[int, bool]:
        return -max(len(turn.unseen), _SKIMMED_UNSEEN if turn.is_skimmed else 0), turn.view is None

    return rank(one) > rank(other)


def _is_inside(inner: Turn, outer: Turn) -> bool:
    """A span with no response id is named by its trace and its own id, which its child has as `traceparent`."""
    return outer.view is not None and outer.view.call.split() == (inner.provenance.traceparent or "").split("-")[1:3]


def _has_id(turn: Turn) -> bool:
    return len(turn.reply.id or "") >= MIN_RESPONSE_ID


def _models(turn: Turn) -> set[str]:
    """Without the prefix that a gateway gives them."""
    return {model.rpartition("/")[2] for model in (turn.context.model, turn.reply.model) if model}
