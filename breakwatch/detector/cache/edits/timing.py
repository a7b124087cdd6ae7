"""Edits to when requests are sent."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean, pstdev

from rapidfuzz.distance import Prefix

from breakwatch.core.verdict import Terms
from breakwatch.detector.cache.edits.edit import Edit, Stage
from breakwatch.detector.prompts.hashes import DIGEST_BYTES
from breakwatch.detector.prompts.prompt import Body, Prompt, Segment, Start, Traffic
from breakwatch.providers import Role

_STEADY_GAPS = 0.35  # their deviation over their mean. For people who come at random it is about 0.8
_GROUPED_SHARE = 0.98  # of what neighbours would share in the best order
_AT_ONCE_SECONDS = 1
_WARM_UP_SECONDS = 5  # by which a warm-up leads, since it asks for no answer


def _gaps_in(prompts: Iterable[Prompt]) -> list[float]:
    return [after - before for before, after in pairwise(sorted(prompt.time or 0 for prompt in prompts))]


def is_steady(gaps: Sequence[float]) -> bool:
    """As a batch is. People's requests cannot be sent in another order, and come at random."""
    usual = sorted(gaps)[: len(gaps) * 9 // 10]  # the longest lie between two runs of the batch
    return bool(usual) and pstdev(usual) <= fmean(usual) * _STEADY_GAPS


def _by_prefix(traffic: Traffic, run: list[int]) -> list[int]:
    """Requests with one prefix keep their order, and so does a run that is grouped already."""
    texts = {number: traffic[number].body.run.digests for number in run}

    def shared_with_next(order: list[int]) -> list[int]:
        return [Prefix.similarity(texts[one], texts[other]) // DIGEST_BYTES for one, other in pairwise(order)]

    shared = shared_with_next(ordered := sorted(run, key=texts.__getitem__))
    if sum(shared_with_next(run)) >= sum(shared) * _GROUPED_SHARE:
        return run
    lengths = dict(zip(ordered, map(max, pairwise([0, *shared, 0])), strict=True))
    return sorted(run, key=lambda number: texts[number][: lengths[number] * DIGEST_BYTES])


class Group(Edit):
    name, stage, changes = "group", Stage.SHARING, "billing"
    purpose = "Send [similar requests] one after another"

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        are_one_shots = all(prompt.parent is None and prompt.time is not None for prompt in traffic.values())
        return [cls()] if are_one_shots and is_steady(_gaps_in(traffic.values())) else []

    def apply(self, traffic: Traffic) -> None:
        """Each run of a batch keeps its sending times, and its requests take them in the order of their prefixes."""
        runs, previous = list[list[int]](), 0.0
        for number, prompt in traffic.items():
            if not runs or (prompt.time or 0) - previous > prompt.traits.lifetime:
                runs.append([])
            runs[-1].append(number)
            previous = prompt.time or 0
        for run in runs:
            times = [traffic[number].time for number in run]
            for number, time in zip(_by_prefix(traffic, run), times, strict=True):
                traffic[number] = traffic[number].but(time=time)

    @property
    def title(self) -> str:
        return "Send the requests that share a prefix together"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return (
            "If this is a batch, sort its requests by their prefix, and send those that share one in a row. "
            "Today each prefix expires before it comes round again."
        )


class Warm(Edit):
    name, stage, changes = "warm", Stage.WARMING, "billing"
    purpose = "Fill the cache before [parallel requests] start"
    undoes = ("race",)

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        timed = [prompt for prompt in traffic.values() if prompt.time is not None and prompt.traits.exact]
        races = sum((later.time or 0) - (sent.time or 0) < sent.first_byte for sent, later in pairwise(timed))
        return [cls()] if races >= len(traffic) / 3 else []

    def apply(self, traffic: Traffic) -> None:
        """A program cannot tell whether the cache is cold, so it warms the longest shared prefix of every fan-out."""
        leaders: dict[int, tuple[Prompt, int]] = {}  # the request that opened the latest fan-out on each entry
        longest: dict[int, tuple[Prompt, int]] = {}  # of each such request, by its key in the traffic
        for number, prompt in sorted(traffic.items(), key=lambda pair: pair[1].time or 0):
            now, has_joined = prompt.time or 0, False
            for position, _ in reversed(prompt.breakpoints) if prompt.time is not None else ():
                leader, first = leaders.get(key := prompt.key(position), (prompt, number))
                if leader is prompt or now - (leader.time or 0) > max(_AT_ONCE_SECONDS, leader.first_byte):
                    leaders[key] = prompt, number
                elif not has_joined and prompt.tokens_at(position) >= prompt.traits.minimum:
                    longest[first], has_joined = (leader, max(position, longest.get(first, (leader, 0))[1])), True
        lowest = min([0, *traffic])
        for count, (leader, position) in enumerate(longest.values(), 1):
            traffic[lowest - count] = _warm_up(leader, position)

    @property
    def title(self) -> str:
        return "Warm the cache before a fan-out"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return (
            "Before a fan-out, send its shared prefix once, up to its marker, and ask for as little output as the API "
            "allows. Fan out once that has been answered, which takes a few seconds."
        )


def _warm_up(prompt: Prompt, position: int) -> Prompt:
    body = prompt.body
    messages = body.messages[: max(0, position - body.setup_end)]
    if not messages or messages[-1].role != Role.USER:
        messages += (Segment.made_up("Reply with OK.", Role.USER, Start.ITEM),)
    return prompt.but(
        body=Body(body.setup, messages),
        markers={at: lifetime for at, lifetime in prompt.markers.items() if at <= position},
        time=(prompt.time or 0) - _WARM_UP_SECONDS,
        first_byte=0,
        parent=None,
        findings=(),
        is_added=True,
    )
