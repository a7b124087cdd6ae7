"""One exchange as the detector knows it, and what it needs to be told about earlier ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec

from breakwatch.detector.blocks import Field, Item, key_of, utf8
from breakwatch.detector.cache import Entry
from breakwatch.detector.context import Context
from breakwatch.detector.layout import Layout
from breakwatch.detector.reply import Reply, Usage
from breakwatch.detector.rules import Rules
from breakwatch.detector.sections import Section


@dataclass(slots=True, kw_only=True, eq=False)
class Turn:
    context: Context
    fields: list[Field]
    reply: Reply
    rules: Rules
    time: float | None = None
    first_byte: float | None = None
    label: str | None = None  # the conversation's name, if the user gave one
    id: int = 0
    thread: int = 0  # the id of the turn that opened this line of requests
    preset: int = 0  # assistant turns that the opening request already held, such as examples
    scale: float = 1  # corrects the estimate of a request that has not been sent. It is not stored
    _layout: Layout | None = None

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = Layout(self.fields, self.context, self.reply, self.rules)
        return self._layout

    def set_prompt(self, fields: list[Field]) -> None:
        self.fields, self._layout = fields, None

    def forget_usage(self) -> None:
        self.reply, self._layout = msgspec.structs.replace(self.reply, usage=Usage()), None

    def as_sent(self, turn_id: int) -> "Turn":
        """A copy to judge, without the history that an earlier judgement added."""
        sent = [field for field in self.fields if not field.held]
        return replace(self, id=turn_id, fields=sent, _layout=self._layout if len(sent) == len(self.fields) else None)

    @property
    def family(self) -> int:
        """Shared by a conversation, its sub-agents and its side requests. 0 if nothing on the wire ties them."""
        return key_of(utf8(self.label)) if self.label else self.context.session

    @property
    def model(self) -> str | None:
        return self.context.model or self.reply.model

    @property
    def usage(self) -> Usage:
        usage = self.reply.usage
        if usage.read is None and usage.input is not None and (self.rules.absent_is_zero or usage.write is not None):
            return msgspec.structs.replace(usage, read=0)
        return usage

    @property
    def measured_read(self) -> int | None:
        """The provider's figure, if it is about this prompt and not a sum over the server's passes."""
        return None if self.reply.usage.summed else self.usage.read

    @property
    def size(self) -> int:
        usage = self.reply.usage
        return usage.input if usage.input and not usage.summed else round(self.layout.weight * self.scale)

    def tokens(self, weight: int) -> int:
        """An estimated weight as its share of the prompt's real size."""
        return round(weight * self.size / (self.layout.weight or 1))

    def tokens_at(self, position: int) -> int:
        return self.tokens(self.layout.totals[position])

    @property
    def cached_is_measured(self) -> bool:
        usage = self.reply.usage
        if usage.summed or not usage.input:
            return False
        return self.rules.caching == "prefix" or usage.write is not None

    @property
    def cached(self) -> int:
        """The tokens that this request left in the cache."""
        if self.cached_is_measured and self.rules.caching != "prefix":
            return min(self.size, (self.usage.read or 0) + (self.usage.write or 0))
        tokens = self.tokens_at(self.layout.reach)
        return tokens if tokens >= self.rules.minimum or self.measured_read else 0


class History(Protocol):
    """Earlier turns. Keys are opaque; each maps to what was last written under it."""

    def anchors(self, keys: Sequence[int]) -> Mapping[int, int]:
        """The id of the newest turn filed under each key."""

    def turn(self, turn_id: int) -> Turn | None: ...

    def entries(self, keys: Sequence[int]) -> Mapping[int, Entry]: ...

    def sections(self, item: Item) -> Sequence[Sequence[Section]]:
        """The sections of each of the item's blocks; without text if the text was not kept."""

    def dropped_between(self, start: float, end: float) -> bool:
        """Whether any request went unrecorded in that time."""
