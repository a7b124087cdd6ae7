"""One conversation's system text: which prompt wins, and which values are held."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from breakwatch.prompt import resolving
from breakwatch.prompt.resolving import Steps
from breakwatch.prompt.saving import SavedSystem
from breakwatch.prompt.sections import ZONES, Content, Prompt, Section

Betas = Iterable[str] | Callable[..., Iterable[str]]


class Built(NamedTuple):
    section: Section
    text: str


@dataclass(slots=True, eq=False)
class _Settled:
    source: Prompt  # whose static sections these are
    sections: list[Section]
    texts: dict[Section, str | None]
    betas: list[str]
    winner: str | None = None  # the candidate that replaced the default


class System:
    """`candidates` are the prompts that may replace the default, the strongest first."""

    def __init__(
        self, default: Prompt, candidates: Mapping[str, Prompt | Content], append: Content, betas: Betas
    ) -> None:
        self._default, self._candidates, self._append = default, candidates, append
        self._betas = betas if callable(betas) else _names(betas)
        self._settled: _Settled | None = None

    def afresh(self) -> "System":
        return System(self._default, self._candidates, self._append, self._betas)

    def saved(self) -> SavedSystem | None:
        if (settled := self._settled) is None:
            return None
        texts = {_key(section): text for section, text in settled.texts.items()}
        is_prompt = isinstance(self._candidates.get(settled.winner or ""), Prompt)
        return SavedSystem(settled.winner, is_prompt, texts, settled.betas)

    def restore(self, saved: SavedSystem) -> None:
        """A section that the prompt has gained since is computed at the next build."""
        winner, source, sections = saved.winner, self._default, self._default._sections
        if winner and saved.is_prompt:
            if not isinstance(candidate := self._candidates[winner], Prompt):
                raise ValueError(f"this conversation was made with a Prompt as `{winner}`: give it to restore() again")
            source, sections = candidate, candidate._sections
        elif winner:
            sections = [Section(winner, saved.texts[f"project {winner}"], "project")]
        sections = self._completed(sections)
        texts = {section: saved.texts[_key(section)] for section in sections if _key(section) in saved.texts}
        self._settled = _Settled(source, sections, texts, saved.betas, winner)

    @property
    def betas(self) -> list[str]:
        return self._settled.betas if self._settled else []

    @property
    def latest(self) -> list[Built] | None:
        """As last built. A section that gave nothing is left out."""
        if self._settled is None:
            return None
        texts = self._settled.texts
        return [Built(section, text) for section in self._settled.sections if (text := texts.get(section))]

    def build(self) -> Steps[None]:
        if (settled := self._settled) is None:
            settled = yield from self._choose()
        stale = [each for each in settled.sections if each.zone in ("shared", "uncached") or each not in settled.texts]
        betas, *values = yield [settled.betas if settled.texts else self._betas, *(each.content for each in stale)]
        texts = {section: _text(section.name, value) for section, value in zip(stale, values, strict=True)}
        for section in [section for section in stale if section.zone == "shared"]:
            settled.source._check_static(section.name, texts[section])
        if self._settled in (None, settled):  # of two first builds that overlap, the first to end stands
            settled.texts.update(texts)
            settled.betas, self._settled = _names(betas), settled

    def _choose(self) -> Steps[_Settled]:
        for name, candidate in self._candidates.items():
            if isinstance(candidate, Prompt):
                return _Settled(candidate, self._completed(candidate._sections), {}, [], name)
            if text := _text(name, (yield [candidate])[0]):
                return _Settled(self._default, self._completed([Section(name, text, "project")]), {}, [], name)
        return _Settled(self._default, self._completed(self._default._sections), {}, [])

    def _completed(self, sections: list[Section]) -> list[Section]:
        # Project context is about the work, not the agent, so it stays whichever prompt wins.
        kept = [each for each in self._default._sections if each.zone == "context" and each not in sections]
        sections = [*sections, Section("append", self._append, "conversation"), *kept]
        return sorted(sections, key=lambda section: ZONES.index(section.zone))


def _key(section: Section) -> str:
    return f"{section.zone} {section.name}"


def _text(name: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"the section {name!r} gave {type(value).__name__}, not text or None")
    return value if value and not value.isspace() else None  # providers refuse a blank block


def _names(betas: Iterable[str]) -> list[str]:
    return sorted({betas} if isinstance(betas, str) else set(betas))


def splitting_sections(build: Callable[..., Prompt], /, **flags: Iterable[Any]) -> dict[str, list[str]]:
    """Calls `build` with every combination of the flags' values, which are also the `state` of its sections.

    Gives each static section or listed tool that differs, with the flags that make it so. Empty means one prefix.
    """
    choices = [list(values) for values in flags.values()]
    if not choices or not all(choices):
        raise ValueError("give at least one flag, and at least one value for each")
    built = {}
    for picks in itertools.product(*(range(len(values)) for values in choices)):
        chosen = {flag: values[pick] for flag, values, pick in zip(flags, choices, picks, strict=True)}
        built[picks] = resolving.run(_static_prefix(build(**chosen)), chosen)
    splits: dict[str, set[str]] = {}
    for picks, prefix in built.items():
        for at, flag in enumerate(flags):
            other = built[(*picks[:at], 0, *picks[at + 1 :])]
            differing = [name for name in {**prefix, **other} if prefix.get(name) != other.get(name)]
            orders = [name for name in prefix if name in other], [name for name in other if name in prefix]
            for name in differing + [name for name, was in zip(*orders, strict=True) if name != was]:
                splits.setdefault(name, set()).add(flag)
    return {name: [flag for flag in flags if flag in causes] for name, causes in sorted(splits.items())}


def _static_prefix(prompt: Prompt) -> resolving.Steps[dict[str, str]]:
    sections = [section for section in prompt._sections if section.zone == "shared"]
    texts = yield [section.content for section in sections]
    return {
        **{f"tools > {name}": repr(tool._definition()) for name, tool in prompt._tools._listed.items()},
        **{f"system > {section.name}": text for section, text in zip(sections, texts, strict=True) if text},
    }
