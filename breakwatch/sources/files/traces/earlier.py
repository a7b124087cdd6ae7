"""Tells when a span is just inside or around the span of a call in an earlier batch, and so is the same call."""

from collections import OrderedDict
from typing import NamedTuple

from breakwatch.sources.files.traces.spans import Span

_MAX_KEPT = 20_000


class Named(NamedTuple):
    response_id: str | None
    call: str
    unseen: int  # how many parts of the request it did not show


class EarlierCalls:
    def __init__(self) -> None:
        # By trace, outer span and size of the input. With the inner span, once that has come.
        self._calls: OrderedDict[tuple[str, str, int], tuple[Named, str | None]] = OrderedDict()

    def name(self, own: Named, outermost: Span, span_ids: list[str], size: int | None) -> Named:
        """The earlier call's name if there is one. Under it, the store keeps only the fuller record."""
        if not size:
            return own
        inners: dict[str, str | None] = {outermost.parent: outermost.id} if outermost.parent else {}
        inners |= dict.fromkeys(each for each in span_ids if each and each != outermost.parent)
        for outer, inner in inners.items():
            named, known = self._calls.setdefault(key := (outermost.trace, outer, size), (own, inner))
            if inner is None or known in (None, inner):  # a sibling with the same figures is another call
                own, self._calls[key] = named, (named, inner or known)
        while len(self._calls) > _MAX_KEPT:
            self._calls.popitem(last=False)
        return own
