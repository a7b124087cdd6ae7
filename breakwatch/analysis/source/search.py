"""Looks for the fixed text on each side of a change. A wrong line is worse than none, so a tie gives none.

Words are matched whatever lies between them, because source wraps, quotes and escapes its text.
"""

import os
import re
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from breakwatch.analysis.source import files
from breakwatch.core.projects import is_project

_WORD = re.compile(r"[^\W\d_]+(?:_[^\W\d_]+)*")
_VALUE = re.compile(r"\S*\d\S*")  # a number may have been filled in, even if it has not changed yet
_BETWEEN_WORDS = r"""(?:\\[nrt]|\\u[0-9a-f]{4}|\b[fr](?=["'])|\W){1,60}+"""
_CONTEXT = 300  # characters on each side
_PHRASE_WORDS = 6
_PHRASES = 4  # on each side
_MIN_PHRASE = 4  # letters
_MAX_DISTANCE = 2  # lines between the change and the text whose place is given
_NEAR = 1500  # characters of source within which phrases support each other
_CONVINCING = 24  # letters in all
_CONVINCING_ON_THE_LINE = 10  # if they lead up to the change, and the source fills in a value right after them
_CONVINCING_IN_A_PACKAGE = 40
_CONVINCING_IN_THE_CALLER = 20  # the package's file that made the call
_SENTENCE_WORDS = 4
_SENTENCES = 12  # on each side
_FILLED_IN = re.compile(r"""\W{0,8}?(?:\{|%[s(]|\$|["'`]\s*\+)""")
_MAX_MATCHES = 20  # of one phrase in one file
_TEST = re.compile(r"(^|[/_.])(tests?|spec|fixtures|docs?|README|CHANGELOG)([/_.]|$)")


class Surroundings(NamedTuple):
    """The text that stays the same, up to a change and from its end."""

    before: str
    after: str


class Line(NamedTuple):
    path: str
    number: int
    package: str | None = None  # the installed distribution that it is in. The path then starts at the package

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"


class _Phrase(NamedTuple):
    distance: int  # in lines, from the change
    is_after: bool
    words: tuple[str, ...]

    def matches_in(self, text: str) -> list[re.Match[str]]:
        if not all(word in text for word in self.words):
            return []
        pattern = r"(?:\b|(?<=\\[nt]))" + _BETWEEN_WORDS.join(self.words) + r"\b"
        return list(islice(re.finditer(pattern, text), _MAX_MATCHES))


class _Candidate(NamedTuple):
    merit: tuple[bool, int, int]  # a value is filled in there; the letters matched; how near the calling file it is
    line: Line


class Project:
    """Its files are read when first needed."""

    def __init__(self, folder: Path | None = None) -> None:
        """With no folder, the working one is searched if it is a project's."""
        self._root, self._is_given = folder or Path(), folder is not None
        self._package = cache(lambda name: files.installed(name, self._root))

    @cached_property
    def _texts(self) -> tuple[dict[Path, str], bool]:
        return files.read_all(self._root)

    def line_that_wrote(
        self, around: Surroundings, origin: str | None, library_frame: str | None = None
    ) -> Line | None:
        """In the project, or if the text is not there, in the package that made the call."""
        phrases = [*_phrases(around.before, is_after=False), *_phrases(around.after, is_after=True)]
        if not phrases:
            return None
        phrases.sort(key=lambda phrase: phrase[:2])
        found = self._in_project(phrases, origin)
        ranked = sorted(found or (self._in_package(around, library_frame) if library_frame else ()), reverse=True)
        return ranked[0].line if ranked and (len(ranked) == 1 or ranked[0].merit > ranked[1].merit) else None

    def _in_package(self, around: Surroundings, frame: str) -> Iterator[_Candidate]:
        """A package repeats its short labels in code that sends nothing, so only sentences count here."""
        if (package := self._package(frame.partition("/")[0])) is None:
            return
        phrases, caller = _sentences(around), package.site / _file_of(frame)
        for path, text in package.texts.items():
            matched = [(phrase, matches) for phrase in phrases if (matches := phrase.matches_in(text))]
            is_caller, nearness = path == caller, len({path, *path.parents} & {caller, *caller.parents})
            for place in matched[0][1] if matched else ():
                near = {
                    each.words
                    for each, matches in matched
                    if any(abs(m.start() - place.start()) <= _NEAR for m in matches)
                }
                letters = sum(len(word) for words in near for word in words)
                if letters >= (_CONVINCING_IN_THE_CALLER if is_caller else _CONVINCING_IN_A_PACKAGE):
                    number = text.count("\n", 0, place.start()) + 1
                    line = Line(path.relative_to(package.site).as_posix(), number, package.distribution_of(path))
                    yield _Candidate((False, letters, nearness), line)

    def _in_project(self, phrases: list[_Phrase], origin: str | None) -> set[_Candidate]:
        caller = self._root / _file_of(origin) if origin else None
        if not (self._is_given or self._looks_like_a_project(caller)):
            return set()
        texts, is_whole = self._texts
        # Tests and docs quote prompts. And a file that was not read may match better than any but the caller.
        others = [path for path in texts if is_whole and not _TEST.search(path.relative_to(self._root).as_posix())]
        paths = {*others, *([caller] if caller in texts else [])}
        return {each for path in paths if path for each in _candidates(path, texts[path], phrases, path == caller)}

    def _looks_like_a_project(self, caller: Path | None) -> bool:
        try:
            has_caller = caller is not None and ".." not in caller.parts and caller.is_file()
            return self._root.resolve() != Path.home().resolve() and (has_caller or is_project(self._root))
        except (OSError, RuntimeError):  # the folder is gone, or the user has no home
            return False


def _file_of(frame: str) -> str:
    return frame.rpartition(" in ")[0].rpartition(":")[0]


def _phrases(text: str, *, is_after: bool) -> list[_Phrase]:
    """The nearest to the change first."""
    text, outwards = (text[:_CONTEXT], 1) if is_after else (text[-_CONTEXT:], -1)
    found = []
    for distance, line in enumerate(text.split("\n")[::outwards]):
        for run in _VALUE.split(line)[::outwards]:
            words = _WORD.findall(run)[::outwards][:_PHRASE_WORDS][::outwards]
            if sum(map(len, words)) >= _MIN_PHRASE:
                found.append(_Phrase(distance, is_after, tuple(words)))
    return found[:_PHRASES]


def _sentences(around: Surroundings) -> list[_Phrase]:
    """How the longer lines on each side start, the nearest to the change first."""
    found: list[_Phrase] = []
    for is_after, lines in ((False, around.before.split("\n")[::-1]), (True, around.after.split("\n"))):
        starts = (tuple(_WORD.findall(line[:_CONTEXT])[:_PHRASE_WORDS]) for line in lines)
        long = (_Phrase(at, is_after, words) for at, words in enumerate(starts) if len(words) >= _SENTENCE_WORDS)
        found += islice(long, _SENTENCES)
    return sorted(found)


def _candidates(path: Path, text: str, phrases: list[_Phrase], is_caller: bool) -> Iterator[_Candidate]:
    """Each place of the nearest phrase that the file has."""
    matched = [(phrase, matches) for phrase in phrases if (matches := phrase.matches_in(text))]
    if not matched or matched[0][0].distance > phrases[0].distance + _MAX_DISTANCE:
        return
    nearest, places = matched[0]
    for place in places:
        near = {
            each.words for each, matches in matched if any(abs(m.start() - place.start()) <= _NEAR for m in matches)
        }
        letters = sum(len(word) for words in near for word in words)
        is_filled_in = nearest is phrases[0] and not nearest.is_after and bool(_FILLED_IN.match(text, place.end()))
        if letters >= (_CONVINCING_ON_THE_LINE if is_filled_in else _CONVINCING):
            number = text.count("\n", 0, place.start() if nearest.is_after else place.end()) + 1
            line = Line(os.path.relpath(path).replace(os.sep, "/"), number)
            yield _Candidate((is_filled_in, letters, is_caller), line)
