"""Tells when two sources have recorded one call, and which of them saw more of it."""

from breakwatch.core.exchange import WIRE
from breakwatch.detector.prompts.hashes import index_key
from breakwatch.detector.prompts.lineage.keys import MIN_RESPONSE_ID, response_key
from breakwatch.detector.prompts.parse.turn import Turn

SAME_CALL_SECONDS = 20  # sources stamp a call as it is prepared, as it is sent, or when its reply begins


def figures_key(turn: Turn, *, is_wire: bool) -> int:
    """Some sources keep no id of the provider's. The wire's key is apart, since its records never merge."""
    return index_key("figures", is_wire, turn.usage.input, turn.usage.read or 0)


def same_call_keys(turn: Turn) -> list[int]:
    """Where another record of the call would be filed."""
    if not turn.usage.input or turn.time is None:
        return []
    keys = [figures_key(turn, is_wire=False)]
    if turn.view is not None:
        keys.append(figures_key(turn, is_wire=True))
        keys += [response_key(turn.reply.id or "")] if _has_id(turn) else []
    return keys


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
        return -len(turn.unseen), turn.view is None

    return rank(one) > rank(other)


def _is_inside(inner: Turn, outer: Turn) -> bool:
    """A span with no response id is named by its trace and its own id, which its child has as `traceparent`."""
    return outer.view is not None and outer.view.call.split() == (inner.provenance.traceparent or "").split("-")[1:3]


def _has_id(turn: Turn) -> bool:
    return len(turn.reply.id or "") >= MIN_RESPONSE_ID


def _models(turn: Turn) -> set[str]:
    """Without the prefix that a gateway gives them."""
    return {model.rpartition("/")[2] for model in (turn.context.model, turn.reply.model) if model}
