"""The one way by which other people's text enters a report file: cut short, made visible, or left out."""

import re
from collections.abc import Iterator
from typing import Literal

from breakwatch.analysis.document import Document
from breakwatch.analysis.report import Cause
from breakwatch.analysis.workloads import Part
from breakwatch.core.words import visible
from breakwatch.detector import OutlineRow, PlanStep
from breakwatch.present.finding import change_of, code_span, ticks_for
from breakwatch.present.plan import outline_lines
from breakwatch.present.style import TERMINAL
from breakwatch.present.workloads import excerpt_of

Quotes = Literal["all", "own", "none"]  # of the prompts' text. "own" is the program's fixed text, with clocks and ids

NOTICES: dict[Quotes, str] = {
    "all": "This report may quote any prompt text, including your users'. Take care with whom you share it.",
    "own": (
        "This report quotes only the program's own fixed text, and clocks and ids. "
        "Other text is described in square brackets, and --text quotes it."
    ),
    "none": "This report holds no prompt text, and no names taken from prompts.",
}
_MAX_NAME = 200
_MAX_PROSE = 1500
_MAX_DIFF_LINES = 8
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#]")


class Quoting:
    def __init__(self, document: Document, quotes: Quotes) -> None:
        self.quotes, self.with_text, self._own_text = quotes, quotes != "none", document.own_text
        self._public: dict[str, str] = {}  # each section's name as it stands in a sentence, and what replaces it
        # If a name is private in any workload, that replacement comes last and wins.
        for workload, name in sorted(document.sections, key=lambda named: self.section(named[1], named[0]) != named[1]):
            public = self.section(name, workload)
            last = public.rpartition(" > ")[2] if self.with_text else "name left out"
            # A title may give a section's last part alone, in brackets.
            self._public |= {visible(name): public, visible(f"({name.rpartition(' > ')[2]})"): f"({last})"}
        self._named = re.compile(f"({'|'.join(map(re.escape, sorted(self._public, key=len, reverse=True))) or '(?!)'})")

    def shown(self, text: object, limit: int = _MAX_NAME) -> str:
        whole = visible(str(text)[: limit + 1])
        return whole if len(whole) <= limit else whole[:limit] + "…"

    def name(self, name: str, workload: str) -> str:
        return self.shown(name) if self.with_text else f"workload {workload}"

    def section(self, name: str, workload: str) -> str:
        if self.quotes == "none" and " > " in name:
            return f"a part of {name.partition(' > ')[0]}"
        return self.shown(self._own_text(workload).section(name) if self.quotes == "own" else name)

    def excerpt(self, part: Part, workload: str) -> str:
        if self.quotes != "own":
            return excerpt_of(part.text or "") if self.with_text else ""
        return excerpt_of(self._own_text(workload).passage(part.text or "", part.place))

    def outline(self, step: PlanStep, workload: str) -> list[str]:
        def quote(row: OutlineRow) -> str | None:
            if self.quotes != "own":
                return row.text if self.with_text else None
            return row.text and self._own_text(workload).passage(row.text, row.place)

        return [self.shown(line) for line in outline_lines(step.outline, quote)] if step.outline else []

    def _pieces(self, sentence: str) -> list[str]:
        """Our words and the names of sections, by turns."""
        whole = visible(sentence)
        return [self._public[piece] if at % 2 else piece for at, piece in enumerate(self._named.split(whole))]

    def prose(self, sentence: str) -> str:
        """A sentence of ours that may name sections."""
        return self.shown("".join(self._pieces(sentence)), _MAX_PROSE)

    def markdown(self, sentence: str) -> str:
        return "".join(
            code_span(each) if at % 2 and self.with_text else _MARKUP.sub(r"\\\g<0>", self.shown(each, _MAX_PROSE))
            for at, each in enumerate(self._pieces(sentence))
        )

    def code(self, text: object) -> str:
        return code_span(self.shown(text))

    def fenced(self, text: str, language: str = "text") -> str:
        fence = ticks_for(text, 3)
        return f"{fence}{language}\n{text}\n{fence}"

    def diff(self, cause: Cause) -> list[str]:
        lines = list(self._diff_lines(cause)) if self.with_text else []
        more = ["  …"] if len(lines) > _MAX_DIFF_LINES else []
        return [self.shown(line, 300) for line in lines[:_MAX_DIFF_LINES]] + more

    def _diff_lines(self, cause: Cause) -> Iterator[str]:
        finding = cause.finding
        shown = finding
        if self.quotes == "own":
            shown = self._own_text(cause.row.key.workload).finding(finding, cause.example.verdict.time)
        old, new = shown.before, shown.after
        if old == new and finding.before != finding.after:  # two values of one kind and size
            yield from (f"{sign} {line}" for sign in "-+" for line in (old or "").splitlines() if line)
        else:
            yield from (line.plain for line in change_of(finding, old, new, TERMINAL, 0))
