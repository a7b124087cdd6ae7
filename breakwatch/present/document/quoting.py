"""The one way by which other people's text enters a report file: cut short, made visible, or left out."""

import re
from collections.abc import Collection

from breakwatch.analysis.document import Document
from breakwatch.analysis.report import Cause
from breakwatch.core.advice import own_advice
from breakwatch.core.words import visible
from breakwatch.present.finding import change_of, code_span, ticks_for
from breakwatch.present.style import TERMINAL

_MAX_NAME = 200
_MAX_PROSE = 1500
_MAX_DIFF_LINES = 8
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#]")


class Quoting:
    def __init__(self, sections: Collection[str], *, with_text: bool) -> None:
        self.with_text = with_text
        # A title may give a section's last part alone, in brackets.
        names = {visible(name) for each in sections for name in (each, f"({each.rpartition(' > ')[2]})")}
        self._named = re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")

    def notice(self, document: Document) -> str:
        if not self.with_text:
            return "This report holds no prompt text, and no names taken from prompts."
        parts = (part for job in document.jobs if job.workload.template for part in job.workload.template.parts)
        is_quoted = any(part.text and part.place != "tools" for part in parts) or any(
            each.finding.pattern and (each.finding.before or each.finding.after) for each in document.report.causes
        )
        held = "holds prompt text" if is_quoted else "may hold names taken from prompts"
        return f"This report {held}. Take care with whom you share it, or make it again with --no-text."

    def shown(self, text: object, limit: int = _MAX_NAME) -> str:
        whole = visible(str(text)[: limit + 1])
        return whole if len(whole) <= limit else whole[:limit] + "…"

    def name(self, name: str, workload: str) -> str:
        return self.shown(name) if self.with_text else f"workload {workload}"

    def section(self, name: str) -> str:
        """Without text, only the part of the request that it lies in."""
        if self.with_text or not (" > " in name or name.startswith("(")):
            return self.shown(name)
        return "(name left out)" if name.startswith("(") else f"a part of {name.partition(' > ')[0]}"

    def _pieces(self, sentence: str) -> list[str]:
        """Our words and the names of sections, by turns."""
        whole = visible(sentence if self.with_text else own_advice(sentence))
        return [self.section(each) if at % 2 else each for at, each in enumerate(self._named.split(whole))]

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
        finding = cause.finding
        lines = change_of(finding, finding.before, finding.after, TERMINAL, 0) if self.with_text else []
        more = ["  …"] if len(lines) > _MAX_DIFF_LINES else []
        return [self.shown(line.plain, 300) for line in lines[:_MAX_DIFF_LINES]] + more
