"""Where a marker could go: each end of a part that requests share, and the last block."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from statistics import median
from typing import NamedTuple

from breakwatch.analysis.plans import Marker
from breakwatch.analysis.replay.simulation import Prompt
from breakwatch.analysis.replay.traffic import Job, Mark, Step
from breakwatch.core.words import lifetime_name

LAST = "last"
_MAX_PLACES = 3  # beside the last block, since a request may have four markers
_MIN_VOTES = 0.1  # of the requests


class Place(NamedTuple):
    path: str
    tokens: int  # up to it, in a typical request


def shared_places(prompts: Sequence[Prompt]) -> list[Place]:
    """In the order of the prompt. A part ends where fewer requests share the next block."""
    heads = [[(path, position, prompt.key(position)) for path, position in _head_of(prompt)] for prompt in prompts]
    sharing = Counter(key for head in heads for _, _, key in head)
    votes, sizes = Counter[str](), dict[str, list[int]]()
    for prompt, head in zip(prompts, heads, strict=True):
        for (path, position, key), (*_, next_key) in pairwise([*head, ("", 0, 0)]):
            is_end = sharing[key] > max(1, sharing[next_key])
            if is_end and prompt.step.job.can_mark(path):
                votes[path] += 1
                sizes.setdefault(path, []).append(prompt.tokens_at(position))
    found = [
        Place(path, round(median(sizes[path])))
        for path, count in votes.most_common()
        if count >= len(heads) * _MIN_VOTES
    ]
    return sorted(found, key=lambda place: place.tokens)


def _head_of(prompt: Prompt) -> Iterator[tuple[str, int]]:
    """The end of each block of the setup and of the conversation's opening messages."""
    yield from prompt.request.setup.block_ends.items()
    paths = prompt.step.first_paths[: min(prompt.step.opening_blocks, prompt.end - prompt.start)]
    yield from ((path, prompt.start + index) for index, path in enumerate(paths, 1) if path)


def marker_sets(job: Job, places: Sequence[Place]) -> Iterator[tuple[Mark, ...]]:
    """Every choice of places that reach the minimum, fewest first, with the long lifetimes before the short."""
    paths = [place.path for place in places if place.tokens >= job.rules.minimum]
    paths = [*paths[: _MAX_PLACES - 1], *paths[_MAX_PLACES - 1 :][-1:], LAST]
    short, long = job.rules.lifetime, job.long_lifetime
    for count in range(len(paths) + 1):
        for chosen in combinations(paths, count):
            for longs in range(count + 1 if long > short else 1):
                lifetimes = [long] * longs + [short] * (count - longs)
                yield tuple(Mark(None if at == LAST else at, 0, ttl) for at, ttl in zip(chosen, lifetimes, strict=True))


def as_markers(marks: Sequence[Mark]) -> list[Marker]:
    return [Marker(mark.after or LAST, lifetime_name(mark.lifetime)) for mark in marks]


def markers_of(step: Step) -> list[Marker]:
    """Those that the request was sent with."""
    return [Marker(path, lifetime_name(lifetime)) for path, lifetime in step.markers]
