"""Edits to the settings and the route, which choose the cache that a request goes to."""

from collections.abc import Hashable, Iterable

from breakwatch.core.exchange import TENANT
from breakwatch.core.verdict import Terms
from breakwatch.detector.cache.edits.edit import Changes, Edit, Stage, audiences
from breakwatch.detector.prompts.diff.scope import gist_of_setting
from breakwatch.detector.prompts.hashes import digest_of, setting_hash
from breakwatch.detector.prompts.prompt import Prompt, Traffic

_KEY, _FORMAT = "prompt_cache_key", "output format"
# Any other setting does a job, as a forced tool does, or is not the request's to choose.
_MAY_BE_STEPS = _KEY, "effort", "thinking", "verbosity", "parallel_tool_calls", "num_ctx"
_PIN = "Pin each conversation to one {}: caches are not shared between them."
_IN_A_CONVERSATION = {
    "model": "Keep one model for the conversation. Give the other its task as a sub-agent, with a brief.",
    "workspace": _PIN.format("workspace"),
    "host": _PIN.format("host or region"),
    "upstream": "Pin the gateway to one upstream provider: caches are not shared between them.",
    "tool_choice": "Keep tool_choice the same for the whole conversation. Ask for the tool in a message instead.",
    "effort": "Choose the effort once per conversation, or change it with a message where the model allows that.",
    "thinking": (
        "Choose the thinking mode and budget once per conversation. "
        "A request that thinks needs an output limit above its budget, and takes no temperature."
    ),
    _FORMAT: "Keep one output format, or ask for structure through a tool that is always there.",
    "anthropic-beta": "Send the same beta headers on every turn, even once the feature is no longer in use.",
}


def _borrowing(prompt: Prompt, name: str, donor: Prompt) -> Prompt:
    # A request that forces a tool may not think.
    may_be_forced = name == "thinking" and prompt.settings.get("tool_choice") != donor.settings.get("tool_choice")
    if may_be_forced or prompt.settings.get(name) == donor.settings.get(name):
        return prompt
    settings = {key: value for key, value in prompt.settings.items() if key != name}
    settings |= {name: donor.settings[name]} if name in donor.settings else {}
    borrowed = {**prompt.borrowed, name: donor.borrowed.get(name, donor.turn)}
    traits = donor.traits if name == "upstream" else prompt.traits
    price = donor.price if name == "model" else prompt.price
    return prompt.but(settings=settings, borrowed=borrowed, price=price, traits=traits)


class KeepSetting(Edit):
    name, stage, changes, takes = "keep_setting", Stage.SETUP, "content", "[SETTING]"
    purpose = "Stop changing [settings] between requests"
    undoes = "model_changed", "route_changed", "setting_changed"
    may_cross_tags = True

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        return [cls(_KEY)] if len({prompt.settings.get(_KEY) for prompt in traffic.values()}) > 1 else []

    def apply(self, traffic: Traffic) -> None:
        asked = {finding.section for prompt in traffic.values() for finding in prompt.findings if self.mends(finding)}
        for name in sorted(filter(None, [self.argument] if self.argument else asked)):
            self._keep(traffic, name)

    def _keep(self, traffic: Traffic, name: str) -> None:
        audience, firsts = audiences(traffic, lambda prompt: [prompt.settings.get(name)]), dict[Hashable, int]()
        openings = (prompt for prompt in traffic.values() if prompt.parent is None)
        is_shared = any(map(KeepSetting(name).is_asked_by, openings))
        for number, prompt in traffic.items():
            if name == _KEY:
                key = f"{prompt.turn.workload or 'shared'}-{digest_of(repr(audience[number])).hex()}"
                settings = {**prompt.settings, name: setting_hash(name, key)}
                traffic[number] = prompt.but(settings=settings, members={**prompt.members, name: key})
            elif prompt.parent is not None and audience.get(prompt.parent) == audience[number]:
                traffic[number] = _borrowing(prompt, name, traffic[prompt.parent])
            elif is_shared:
                traffic[number] = _borrowing(prompt, name, traffic[firsts.setdefault(audience[number], number)])

    @property
    def can_be_a_step(self) -> bool:
        return self.argument in _MAY_BE_STEPS

    def changes_in(self, traffic: Traffic) -> Changes:
        return "billing" if self.argument == _KEY else self.changes

    @property
    def title(self) -> str:
        return f"Keep {self.argument or 'the settings'} the same"

    def terms(self, prompt: Prompt) -> Terms:
        return {"has_tenants": TENANT in prompt.tags, "opening": prompt.parent is None}

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        whose = "each tenant's requests" if terms.get("has_tenants") else "this workload's requests"
        if self.argument == _KEY:
            return f"Give {whose} one {_KEY}, in forks too. Divide it only above about 15 requests a minute."
        if terms.get("opening"):
            return f"Give {whose} the same {self.argument or 'settings'}: each has its own cache."
        return _IN_A_CONVERSATION.get(self.argument or "", f"{self.title} for the whole conversation.")


class SameSchema(Edit):
    name, stage, changes = "same_schema", Stage.SPELLING, "order"
    purpose = "Describe [answer format] the same way each time"
    undoes = ("setting_changed: reordered",)

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        schemas = {prompt.settings.get(_FORMAT): prompt.turn for prompt in traffic.values()}
        gists = list(filter(None, (gist_of_setting(_FORMAT, turn) for turn in schemas.values())))
        return [cls()] if len(set(gists)) < len(gists) else []

    def apply(self, traffic: Traffic) -> None:
        audience, firsts = audiences(traffic, lambda p: [p.settings.get(_FORMAT)], ()), dict[Hashable, Prompt]()
        for number, prompt in traffic.items():
            if gist := gist_of_setting(_FORMAT, prompt.turn):
                traffic[number] = _borrowing(prompt, _FORMAT, firsts.setdefault((audience[number], gist), prompt))

    @property
    def title(self) -> str:
        return "Send the output schema in one order"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return "It is one schema in changing order. Build it once and reuse it, or sort its keys and its lists."
