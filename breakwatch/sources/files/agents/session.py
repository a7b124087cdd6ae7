"""What the readers of transcripts share: a session's name, and the report of usage that cannot be read."""

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

from breakwatch.core.agents import AGENTS
from breakwatch.core.exchange import Provenance
from breakwatch.core.leads import Lead
from breakwatch.core.projects import root_of
from breakwatch.core.words import counted, safe_name
from breakwatch.providers import Json, Usage, obj, string
from breakwatch.sources.files.entry import Logged, ReadProblem
from breakwatch.sources.files.reading import RowReader

_MAX_TITLE = 48
_ID_CHARACTERS = 6
_USAGE_DEPTH = 4
_CALLS_BEFORE_NAMING = 3  # an agent writes a session's title at about the time of its first reply
_REPLIES_WITHOUT_USAGE = 3  # an interrupted reply has none either


def project_of(folder: Any) -> str:
    return PureWindowsPath(string(folder)).name  # which takes either kind of slash


def names_of(project: str, title: str, session: str | None) -> tuple[str, str | None]:
    """For where no text is kept, and with the project and title. The id's end tells apart those that began alike."""
    mark, title = f"[{(session or '')[-_ID_CHARACTERS:]}]", " ".join((safe_name(title, _MAX_TITLE * 4) or "").split())
    if len(title) > _MAX_TITLE:
        title = title[:_MAX_TITLE].rstrip() + "…"
    with_text = f"{project or 'session'}: {title} {mark}" if title else project and f"{project} {mark}"
    return f"session {mark}", with_text or None


def stored(events: Collection[Lead]) -> tuple[str, ...]:
    return tuple(sorted([event.value for event in events])) if events else ()


def left_out(lines: Collection[int]) -> Iterator[ReadProblem]:
    """One problem for all the replies at these lines."""
    if lines:
        yield ReadProblem(
            min(lines), f"left out {counted(len(lines), 'call')} whose count of input tokens is not a number"
        )


def _holds_usage(value: Json, depth: int = _USAGE_DEPTH) -> bool:
    if "input_tokens" in obj(value.get("usage")):
        return True
    return depth > 0 and any(_holds_usage(each, depth - 1) for each in value.values() if isinstance(each, dict))


@lru_cache(maxsize=64)  # nearly every call of a session has the same
def _provenance(source: str, version: str | None, name: str | None = None, folder: str = "") -> Provenance:
    return Provenance(name, source, safe_name(version), folder=root_of(folder))


class Transcript(RowReader):
    is_transcript = True
    source = ""

    def __init__(self) -> None:
        self.session: str | None = None
        self.agent: str | None = None
        self.version: str | None = None
        self.folder = self.given_title = self.first_prompt = ""
        self.replies = self.calls = 0
        self._names: tuple[str, str | None] | None = None
        self._unnamed: list[Logged] = []
        self._uncounted: dict[object, int] = {}  # the line of each call that has no count and is yet to be reported
        self._unknown: list[int] = []  # the lines of rows that hold usage in an unknown shape

    @property
    def provenance(self) -> Provenance:
        return _provenance(self.source, self.version)

    def note_prompt(self, text: str) -> None:
        """Agents put their own notes in the user's role too, inside tags."""
        if not self.first_prompt and not text.lstrip().startswith(("<", "# AGENTS.md", "Caveat:")):
            self.first_prompt = safe_name(text, _MAX_TITLE * 4) or ""

    def has_input(self, figures: Usage, line: int, call: str | None = None) -> bool:
        """Zero is what an interrupted call has. No number at all is reported, unless a later row of `call` has one."""
        if figures.input is None:
            self._uncounted.setdefault(call or line, line)
        else:
            self._uncounted.pop(call, None)
        return bool(figures.input)

    def note_unknown(self, row: Json, line: int) -> None:
        """For a row of a type that is not read."""
        if _holds_usage(row):
            self._unknown.append(line)

    def named(self, calls: Iterable[Logged], *, at_once: bool = False) -> Iterable[Logged]:
        """Holds the first few back, so that a session keeps one name."""
        for call in calls:
            self.calls += 1
            self._unnamed.append(call)
        if not self._unnamed:
            return ()
        if self._names is None:
            if not (at_once or self.given_title or len(self._unnamed) >= _CALLS_BEFORE_NAMING):
                return ()
            title = self.given_title or self.first_prompt
            self._names = names_of(project_of(self.folder), title, self.agent or self.session)
        named, self._unnamed = self._unnamed, []
        for call in named:
            exchange = call.exchange
            exchange.provenance = _provenance(self.source, exchange.provenance.release, self._names[0], self.folder)
            exchange.titled = self._names[1]
        return named

    def problems(self) -> Iterator[ReadProblem]:
        uncounted, self._uncounted = self._uncounted, {}
        yield from left_out(uncounted.values())
        unknown, self._unknown = self._unknown, []
        if unknown:
            yield ReadProblem(unknown[0], f"left out {counted(len(unknown), 'row')} with usage in an unknown shape")
        if not self.calls and self.replies >= _REPLIES_WITHOUT_USAGE:
            writer = " ".join(filter(None, [AGENTS[self.source].title, safe_name(self.version, 40)]))
            cause = f"{writer} wrote this in a form whose usage breakwatch cannot read. Try a newer breakwatch"
            yield ReadProblem(None, cause)
