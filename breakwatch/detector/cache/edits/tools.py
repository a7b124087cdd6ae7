"""Edits to the list of tools."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from breakwatch.core.exchange import TENANT
from breakwatch.core.verdict import Terms
from breakwatch.detector.cache.edits.edit import Edit, Stage, audiences
from breakwatch.detector.prompts.diff.changes import merge_orders
from breakwatch.detector.prompts.prompt import Prompt, Segment, Start, Traffic


def _names(prompt: Prompt) -> tuple[str, ...]:
    return tuple(tool.name for tool in prompt.body.tools)


def _with_tools(prompt: Prompt, tools: list[Segment]) -> Prompt:
    return prompt if tools == prompt.body.tools else prompt.with_tools(tool.placed(Start.ITEM) for tool in tools)


class SortTools(Edit):
    name, stage, changes = "sort_tools", Stage.SPELLING, "order"
    purpose = "Keep [tools] in one order"
    undoes = ("tools_changed: sections",)

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        orders = set(map(_names, traffic.values()))
        return [cls()] if len(orders) > len(set(map(frozenset, orders))) else []

    def apply(self, traffic: Traffic) -> None:
        for number, prompt in traffic.items():
            traffic[number] = _with_tools(prompt, sorted(prompt.body.tools, key=lambda tool: tool.name))

    @property
    def title(self) -> str:
        return "Fix the tool order"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return "Sort the tools by name. A set, or servers that connect in any order, shuffles them."


class KeepTools(Edit):
    name, stage, changes = "keep_tools", Stage.SETUP, "content"
    purpose = "Offer all of [tools] in every request"
    undoes = "tools_changed: added", "tools_changed: removed", "tools_changed: swapped"
    may_cross_tags = True

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        return [cls()] if len({frozenset(names) for names in map(_names, traffic.values()) if names}) > 1 else []

    def apply(self, traffic: Traffic) -> None:
        """A request that has no tools is left alone, unless it has dropped those of its parent."""
        audience = audiences(traffic, _names)
        orders: dict[Hashable, list[str]] = defaultdict(list)
        known: dict[Hashable, dict[str, Segment]] = defaultdict(dict)
        for number, prompt in traffic.items():
            if not known[audience[number]].keys() >= set(names := _names(prompt)):
                orders[audience[number]] = merge_orders(orders[audience[number]], list(names))
                known[audience[number]] |= dict(zip(names, prompt.body.tools, strict=True))
        for number, prompt in traffic.items():
            own = dict(zip(_names(prompt), prompt.body.tools, strict=True))
            if len(own) == len(prompt.body.tools) and (own or self.is_asked_by(prompt)):
                tools = known[audience[number]] | own
                traffic[number] = _with_tools(prompt, [tools[name] for name in orders[audience[number]]])

    @property
    def title(self) -> str:
        return "Keep the tool list whole"

    def terms(self, prompt: Prompt) -> Terms:
        return {"has_tenants": TENANT in prompt.tags}

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        whose = " that its tenant has" if terms.get("has_tenants") else ""
        return f"Send each request every tool{whose}, in one order. In your code, refuse a call that is not allowed."


class SharedToolsFirst(Edit):
    """Tenants whose tools differ can share the common ones, and none gets another's."""

    name, stage, changes = "shared_tools_first", Stage.ORDER, "order"
    purpose = "Put [most common tools] first"

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        if len({frozenset(tool.content for tool in p.body.tools) for p in traffic.values()} - {frozenset()}) < 2:
            return []
        cls().apply(edited := dict(traffic))
        return [cls()] if edited != traffic else []

    def apply(self, traffic: Traffic) -> None:
        counts = Counter(tool.content for prompt in traffic.values() for tool in prompt.body.tools)
        ranks = {content: rank for rank, (content, _) in enumerate(counts.most_common())}
        for number, prompt in traffic.items():
            traffic[number] = _with_tools(prompt, sorted(prompt.body.tools, key=lambda tool: ranks[tool.content]))

    @property
    def title(self) -> str:
        return "Send the tools that most requests have first"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return "Keep the tools in one order: first those that the most requests have, and then the rarer ones."
