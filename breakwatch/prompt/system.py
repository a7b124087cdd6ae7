"""One conversation's system text: which prompt wins, and which values are held."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from breakwatch.prompt.resolving import Steps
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

    @property
    def betas(self) -> list[str]:
        return self._settled.betas if self._settled else []

    @property
    def latest(self) -> list[Built] | None:
        """As last built. A section that gave nothing is left out."""
        if self._settled is None:
            return None
        texts = self._settled.texts
        return [Built(section, text) for section in self._settled.sections if (text := texts[section])]

    def build(self) -> Steps[None]:
        if (settled := self._settled) is None:
            source, sections = yield from self._choose()
            settled, stale = _Settled(source, sections, {}, []), sections
        else:
            stale = [section for section in settled.sections if section.zone in ("shared", "uncached")]
        betas, *values = yield [settled.betas if settled.texts else self._betas, *(each.content for each in stale)]
        texts = {section: _text(section.name, value) for section, value in zip(stale, values, strict=True)}
        for section in [section for section in stale if section.zone == "shared"]:
            settled.source._check_static(section.name, texts[section])
        if self._settled in (None, settled):  # of two first builds that overlap, the first to end stands
            settled.texts.update(texts)
            settled.betas, self._settled = _names(betas), settled

    def _choose(self) -> Steps[tuple[Prompt, list[Section]]]:
        source, sections = self._default, self._default._sections
        for name, candidate in self._candidates.items():
            if isinstance(candidate, Prompt):
                source, sections = candidate, candidate._sections
                break
            if text := _text(name, (yield [candidate])[0]):
                sections = [Section(name, text, "project")]
                break
        # Project context is about the work, not the agent, so it stays whichever prompt wins.
        kept = [each for each in self._default._sections if each.zone == "context" and each not in sections]
        sections = [*sections, Section("append", self._append, "conversation"), *kept]
        return source, sorted(sections, key=lambda section: ZONES.index(section.zone))


def _text(name: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"the section {name!r} gave {type(value).__name__}, not text or None")
    return value if value and not value.isspace() else None  # providers refuse a blank block


def _names(betas: Iterable[str]) -> list[str]:
    return sorted({betas} if isinstance(betas, str) else set(betas))
