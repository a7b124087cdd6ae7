"""One request and its reply, as the detector knows them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from breakwatch.core.exchange import Provenance, SourceView
from breakwatch.detector.memos import lazy
from breakwatch.detector.prompts.blocks import Field
from breakwatch.detector.prompts.hashes import index_key, key_of_text
from breakwatch.detector.prompts.parse.context import Context
from breakwatch.detector.prompts.parse.layout import Layout
from breakwatch.detector.prompts.parse.setups import setup_of
from breakwatch.providers import REASONING_CONTEXT, Reply, Usage
from breakwatch.providers.rules import Destination, Traits

_NEARLY = 0.9
# Only hashes of such fields are kept, so each common spelling is listed.
_KEEP_REASONING = [
    {**keep, **other}
    for keep in ({"preserve_thinking": True}, {"clear_thinking": False})
    for other in ({}, {"enable_thinking": True})
]


@dataclass(frozen=True, kw_only=True, eq=False)
class Turn:
    context: Context
    fields: list[Field]
    reply: Reply
    traits: Traits
    time: float | None = None
    first_byte: float | None = None  # seconds until the response began
    provenance: Provenance = field(default_factory=Provenance)
    view: SourceView | None = None
    parent_history: Field | None = None  # for a folded request: its parent's messages, folded alike
    id: int = 0
    thread: int = 0  # the id of the turn that opened this line of requests
    workload: str | None = None
    parent: int | None = None
    sibling: int | None = None  # for an opening, the earlier one that it was compared with
    filed_at: float = 0  # its place in the order of turns: its time, or if it has none the latest time before it
    opening_replies: int = 0  # replies that the opening request already held, such as examples
    stored_token_hours: float = 0  # of the cache that it names, since the last use. Set only while it is judged
    scale: float = 1  # tokens for each estimated token, for a request with no usage. Only a preview sets it

    @lazy
    def layout(self) -> Layout:
        scale = self.view.scale if self.view and self.is_skimmed else None
        return Layout(self.fields, self.context, self.reply, self.traits, scale)

    def but(self, **changes: Any) -> "Turn":
        """A changed copy. It shares the layout unless something that the layout is made from has changed."""
        copy = object.__new__(Turn)  # `dataclasses.replace` takes ten times as long, and each turn is copied often
        vars(copy).update(vars(self), **changes)
        if changes.keys().isdisjoint(("fields", "context", "reply", "traits", "view")):
            vars(copy)["layout"] = self.layout
        else:
            vars(copy).pop("layout", None)
        return copy

    @property
    def unseen(self) -> tuple[str, ...]:
        return self.view.unseen if self.view else ()

    @property
    def lacks_messages(self) -> bool:
        return "messages" in self.unseen

    @property
    def is_skimmed(self) -> bool:
        return self.view is not None and self.view.is_skimmed

    def without_messages(self) -> "Turn":
        """For a turn that has a view."""
        assert self.view
        taken = setup_of(self.fields, self.traits)[1]
        fields = [replace(field, items=field.items[:count]) for field, count in zip(self.fields, taken, strict=True)]
        return self.but(fields=fields, view=self.view.without_messages(), parent_history=None)

    def as_parent_of(self, child: "Turn") -> "Turn":
        """Gives it with the messages that a folded child has brought along, since its own are gone or cut otherwise."""
        history, view = child.parent_history, self.view
        if not (history and view and child.view) or self.context.dialect != child.context.dialect:
            return self
        if view.source != child.view.source:
            return self
        unseen = tuple(part for part in view.unseen if part != "messages")
        return self.but(
            fields=[history if field.name == history.name else field for field in self.fields],
            view=replace(view, unseen=unseen, is_skimmed=True, scale=child.view.scale),
        )

    @property
    def given_name(self) -> str | None:
        """The user's name for the conversation. A session from a transcript has a title, which may change."""
        return None if self.view and self.context.client else self.provenance.conversation

    @property
    def family(self) -> int:
        """Shared by a conversation, its sub-agents and its side requests. 0 if nothing ties them together."""
        name = self.given_name
        return key_of_text(name) if name else self.context.session

    @property
    def model(self) -> str | None:
        return self.context.model or self.reply.model

    @property
    def strips_thinking(self) -> bool:
        """Whether the server drops earlier thinking when the user speaks again."""
        if self.context.keeps_thinking or self.context.has(REASONING_CONTEXT, "all_turns"):
            return False
        return self.traits.strips_thinking or self.context.has(REASONING_CONTEXT, "current_turn")

    @property
    def preserves_thinking(self) -> bool:
        """Whether it asks a local server's chat template to keep earlier reasoning."""
        return any(self.context.has("chat_template_kwargs", each) for each in _KEEP_REASONING)

    @property
    def marker_name(self) -> str | None:
        """None for a provider that takes no markers."""
        return None if self.traits.caching == "prefix" else self.traits.marker_name(self.context.dialect)

    @property
    def max_lifetime(self) -> float:
        """How long an entry may survive. Where that is the server's own setting, a request can overrule it."""
        return 0 if self.context.lifetime and self.traits.max_lifetime == math.inf else self.traits.max_lifetime

    @property
    def static_hash(self) -> str | None:
        return None if "system" in self.unseen else self.layout.static_hash

    @property
    def destination(self) -> Destination:
        return Destination(self.context.host, self.reply.route.get("upstream"), self.model)

    @property
    def destination_key(self) -> int:
        """Turns that show a cache are filed under it."""
        context = self.context
        return index_key("caches", context.host, context.dialect, self.reply.route.get("upstream"), self.model)

    @property
    def likely_read_to(self) -> int:
        """The position at which its parent's prompt would end, if its usage shows a read of about that far. Or 0."""
        start = next((start for start, _ in self.layout.run.latest_replies(1)), 0)
        return start if (self.measured_read or 0) >= self.tokens_at(start) * _NEARLY else 0

    def since(self, earlier: "Turn") -> float:
        """In seconds. 0 if either has no time."""
        return 0 if self.time is None or earlier.time is None else self.time - earlier.time

    @property
    def shows_cache(self) -> bool:
        """Whether its usage reports a read or a write."""
        return bool(self.reply.usage.read or self.reply.usage.write)

    @property
    def used_cache(self) -> bool:
        """A cache that matches any prefix reports no writes, so there only a read counts."""
        return bool(self.measured_read if self.traits.caching == "prefix" else self.cached)

    @property
    def usage(self) -> Usage:
        usage = self.reply.usage
        if self.traits.hides_reads and not usage.read:
            return replace(usage, read=None)
        if usage.read is None and usage.input is not None and (self.traits.absent_is_zero or usage.write is not None):
            return replace(usage, read=0)
        return usage

    @property
    def measured_read(self) -> int | None:
        """The provider's figure, if it is about this prompt and not a sum over the server's passes."""
        return None if self.reply.usage.summed else self.usage.read

    @property
    def size(self) -> int:
        """The prompt's tokens: the provider's count if there is one."""
        usage = self.reply.usage
        return usage.input if usage.input and not usage.summed else round(self.layout.estimate * self.scale)

    def tokens(self, estimate: int) -> int:
        """An estimate for a part of the prompt, as that part's share of the prompt's real size."""
        return round(estimate * self.size / (self.layout.estimate or 1))

    def tokens_at(self, position: int) -> int:
        return self.tokens(self.layout.estimates[position])

    @property
    def cached_is_measured(self) -> bool:
        usage = self.reply.usage
        if usage.summed or not usage.input:
            return False
        return self.traits.caching == "prefix" or usage.write is not None

    @property
    def cached(self) -> int:
        """The tokens that this request left in the cache."""
        if self.cached_is_measured and self.traits.caching != "prefix":
            return min(self.size, (self.usage.read or 0) + (self.usage.write or 0))
        if self.lacks_messages and self.traits.caching == "markers":
            return self.measured_read or 0
        tokens = self.size if self.lacks_messages else self.tokens_at(self.layout.cached_end)
        return tokens if tokens >= self.traits.minimum or self.measured_read else 0
