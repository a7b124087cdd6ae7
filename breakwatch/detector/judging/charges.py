"""Shares a loss among its differences, by simulating the read with each of them undone.

The one whose undoing saves most is charged that saving, and each of the others what it saves on top. Differences that
hide each other save nothing alone, so they share what they save together. What cannot be avoided is undone last, and so
is charged all that would be lost anyway.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from breakwatch.core.advice import ONLY_TOGETHER
from breakwatch.core.verdict import Finding
from breakwatch.core.words import headline
from breakwatch.detector.judging.bases.basis import Basis
from breakwatch.detector.judging.differences import Difference
from breakwatch.detector.judging.facts import Facts
from breakwatch.detector.prompts.parse.turn import Turn

_Standing = frozenset[int]  # the differences that have not been undone, by their index
_Offer = tuple[int, _Standing]  # what an earlier request left in the cache, and the differences from it


def charged(facts: Facts, basis: Basis, differences: list[Difference], floor: int) -> list[Finding]:
    """`floor` is the read with all of them standing."""
    found = [each.finding for each in differences]
    found[:1] = [replace(each, side_effect=False) for each in found[:1]]
    own = frozenset(index for index, each in enumerate(found) if not each.side_effect)
    avoidable = frozenset(index for index in own if found[index].avoidable)
    offers = [(basis.reusable, own), *(_older_offers(facts, basis, differences) if len(avoidable) > 1 else ())]

    def read_with(standing: _Standing) -> int:
        reads = (min([size, *(differences[index].reads_to for index in standing & apart)]) for size, apart in offers)
        return max(floor, *reads)

    lost, standing, level = dict.fromkeys(range(len(found)), 0), own, floor
    while standing:
        undone = _next_to_undo(standing & avoidable or standing, standing, read_with, differences)
        standing -= undone
        gain = read_with(standing) - level
        if standing and gain <= facts.turn.rules.rounding:
            continue
        for rank, index in enumerate(sorted(undone)):
            lost[index] = gain // len(undone) + (rank < gain % len(undone))
        level += gain

    def finding_of(index: int) -> Finding:
        finding, alone = found[index], read_with(own - {index}) - read_with(own)
        if index in avoidable and not lost[index]:  # what it would have kept was lost anyway
            return replace(finding, lost=0, avoidable=False)
        others = [found[other] for other in sorted(avoidable - {index}) if lost[other]]
        if index in avoidable and others and alone < lost[index] / 2:
            hider = headline(others[0].cause, others[0].pattern, others[0].section)
            finding = replace(finding, fix=f"{finding.fix} {ONLY_TOGETHER.format(hider)}")
        return replace(finding, lost=lost[index])

    return sorted(map(finding_of, lost), key=lambda each: not (each.lost or each.side_effect))


def _next_to_undo(
    candidates: _Standing, standing: _Standing, read_with: Callable[[_Standing], int], differences: list[Difference]
) -> _Standing:
    best = max(sorted(candidates), key=lambda index: read_with(standing - {index}))
    if read_with(standing - {best}) > read_with(standing):
        return frozenset([best])
    lowest = max(read_with(standing), min(differences[index].reads_to for index in candidates))
    return frozenset(index for index in candidates if differences[index].reads_to <= lowest)


def _older_offers(facts: Facts, basis: Basis, differences: list[Difference]) -> Iterator[_Offer]:
    """Where a value takes turns, such as the order of the tools, an older request may have sent this one."""
    turn = facts.turn
    for older in basis.line():
        if any(turn.since(older) <= mark.lifetime for mark in older.layout.breakpoints):
            stands = partial(_stands_against, differences, older)
            yield min(older.cached, basis.reusable), frozenset(filter(stands, range(len(differences))))


def _stands_against(differences: list[Difference], older: Turn, index: int) -> bool:
    return differences[index].stands_against(older)
