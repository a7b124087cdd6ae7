"""Reads the cache from the wait for the first token. See Gu et al., "Auditing Prompt Caching in Language Model APIs".

A wait is a fixed time, a time for each token that is evaluated, and, unless the first token was timed, a time for each
token of the answer. A token costs more the later it lies, so a hit's wait grows with the prompt too. That curve is
fitted as if every request had read, as if none had, and as if some had. Where the three fit about as well, or a
constant does, the waits say nothing.
"""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean, median
from typing import NamedTuple

from breakwatch.detector.cache.readings import TELLING_SHARE, log_evidence
from breakwatch.detector.prompts.parse.turn import Turn

_LEAST_TURNS, _MOST_TURNS = 5, 150
_DOUBLINGS = math.inf, 16_000, 4000, 1000  # the positions at which a token may cost twice as much as the first
_BATCH = 256  # tokens. On a CPU, llama.cpp takes about as long for 25 new tokens as for this many
_MARGIN = math.log(50)
_LEAST_SPREAD = 0.06  # of the logarithms of the waits
_LEAST_RATE, _LEAST_SECONDS = 1e-5, 0.03  # for a token and for a prompt. Anything faster is a mock that parses JSON
# Costs, each under the margin, so that none decides alone:
_OFF_COST = math.log(2)  # most servers cache by default
_LOAD_COST = 3  # the most for a slow request, if the server may have had to load the model
_FIXED_COST = 3.5  # for a curve on which even a whole prompt takes no time beside the fixed wait
_OFF_SPREAD = 0.3  # with more, some requests are so much faster than others that they may have read
_SURE_RATIO = 2.5  # of a miss's wait to a hit's
_IDLE_SECONDS = 240  # after which a server may have to load the model


class _Wait(NamedTuple):
    turn: int
    seconds: float
    size: int
    could: int
    output: int
    replayed: int  # tokens of its parent's answer, which a server may keep too
    may_load: bool


class _Curve(NamedTuple):
    doubling: float
    keeps_answers: bool
    batch: int  # fewer new tokens take as long as this many
    weights: Sequence[float]

    def terms(self, wait: _Wait, read: int) -> tuple[float, float, float]:
        read = max(read, min(wait.size - 1, read + wait.replayed * (self.keeps_answers and read > 0)))
        return 1, max(wait.size - read, self.batch) * (1 + (wait.size + read) / 2 / self.doubling), wait.output

    def excess(self, wait: _Wait, read: int) -> float:
        """The logarithm of the wait over the curve's."""
        (fixed, token, output), (_, work, answer) = self.weights, self.terms(wait, read)
        return math.log(wait.seconds / (fixed + token * work + output * answer + 1e-9))


class _Account(NamedTuple):
    """One account of the waits."""

    cost: float  # the negative logarithm of its likelihood
    curve: _Curve
    reads: Sequence[int]
    spread: float


class Timing(NamedTuple):
    seconds_per_token: float  # that a read saves
    reads: Mapping[int, int]  # by turn, if they were asked for and the waits tell


def timing_of(turns: Sequence[Turn], could: Mapping[int, int], *, is_certain: bool) -> Timing | None:
    """`could` is what each turn could have read, or did read if that `is_certain`."""
    all_waits = _waits(turns, could)
    if len(waits := all_waits[-_MOST_TURNS:]) < _LEAST_TURNS:
        return None
    telling = [not is_certain and _is_telling(wait) for wait in waits]

    def share_read(account: _Account) -> float:
        return sum(read > 0 for read, tells in zip(account.reads, telling, strict=True) if tells) / (sum(telling) or 1)

    accounts = [_account(waits, [wait.could for wait in waits])]
    if sum(telling) > 2:
        unread = _account(waits, [wait.could * (not tells) for wait, tells in zip(waits, telling, strict=True)])
        accounts += [unread._replace(cost=unread.cost + _OFF_COST), _mixed(waits, telling, accounts[0].curve)]
    best = min(accounts, key=lambda account: account.cost)
    rivals = [account for account in accounts if abs(share_read(account) - share_read(best)) >= 0.5]
    rivals.append(_account(waits, [wait.size for wait in waits], _DOUBLINGS[:1]))
    rate = best.curve.weights[1] * fmean(best.curve.terms(wait, 0)[1] for wait in waits) / fmean(w.size for w in waits)
    is_model = rate >= _LEAST_RATE and rate * max(wait.size for wait in waits) >= _LEAST_SECONDS
    if not is_model or any(rival.cost - best.cost < _MARGIN for rival in rivals):
        return None
    if best is not accounts[0] and share_read(best) < 0.2 and best.spread > _OFF_SPREAD:
        return None
    if len(accounts) == 1:
        return Timing(
            rate, {} if is_certain else {wait.turn: wait.could for wait in all_waits if not _is_telling(wait)}
        )
    if best is accounts[2]:
        return Timing(rate, _sure_reads(best.curve, all_waits))
    return Timing(rate, {wait.turn: wait.could * (best is accounts[0] or not _is_telling(wait)) for wait in all_waits})


def _sure_reads(curve: _Curve, waits: Sequence[_Wait]) -> dict[int, int]:
    """A miss is sure only beside hits of about its size, since a server can be slow on a few tokens too.

    Where most are unsure, the hits may be chance as well, and nothing is given.
    """
    reads = {wait.turn: _nearer(curve, wait) for wait in waits}
    hits = sorted((wait.size, wait.seconds / wait.size) for wait in waits if _is_telling(wait) and reads[wait.turn])
    for wait in waits if hits else ():
        at = bisect(hits, (wait.size,))
        usual = median(rate for _, rate in hits[max(0, at - 2) : at + 2])
        if _is_telling(wait) and not reads[wait.turn] and wait.seconds / wait.size < usual * _SURE_RATIO:
            del reads[wait.turn]
    return reads if len(reads) * 2 > len(waits) else {}


def _waits(turns: Sequence[Turn], could: Mapping[int, int]) -> list[_Wait]:
    waits, answers = [], {turn.id: turn.usage.output or 0 for turn in turns}
    # Where some streams' first token was timed, the first byte of another may be only its headers.
    has_tokens = any(turn.reply.wait for turn in turns)
    for earlier, turn in zip([None, *turns], turns, strict=False):
        if turn.id in could and (seconds := turn.reply.wait or (not has_tokens and turn.first_byte)):
            output = 0 if turn.reply.wait or turn.reply.streamed else turn.usage.output or 0
            is_idle = earlier is None or turn.since(earlier) > _IDLE_SECONDS
            may_load = is_idle and turn.context.dialect != "ollama"  # which states the loading apart
            readable, replayed = min(could[turn.id], turn.size - 1), answers.get(turn.parent or 0, 0)
            waits.append(_Wait(turn.id, seconds, turn.size, readable, output, replayed, may_load))
    return waits


def _is_telling(wait: _Wait) -> bool:
    return wait.could >= wait.size * TELLING_SHARE


def _nearer(curve: _Curve, wait: _Wait) -> int:
    """A request can be slow for many reasons, so a miss must have taken most of the time of a whole prompt."""
    as_hit, as_miss = curve.excess(wait, wait.could), curve.excess(wait, 0)
    return 0 if _is_telling(wait) and as_hit > -2 * as_miss else wait.could


def _mixed(waits: Sequence[_Wait], telling: Sequence[bool], curve_of_hits: _Curve) -> _Account:
    """It starts from two guesses: that the requests which were slow for their size missed, and that few did."""
    rates = sorted(wait.seconds / wait.size for wait in waits)
    middle = math.sqrt(rates[len(rates) // 10] * rates[-1 - len(rates) // 10])
    fast = [wait.could * (not _is_telling(wait) or wait.seconds / wait.size < middle) for wait in waits]
    accounts = []
    for reads in {tuple(_nearer(c, wait) for wait in waits) for c in (_account(waits, fast).curve, curve_of_hits)}:
        account = _account(waits, reads)
        misses = sum(tells and not read for tells, read in zip(telling, reads, strict=True))
        accounts.append(account._replace(cost=account.cost - log_evidence([misses, sum(telling) - misses])))
    return min(accounts, key=lambda account: account.cost)


def _account(waits: Sequence[_Wait], reads: Sequence[int], doublings: Sequence[float] = _DOUBLINGS) -> _Account:
    accounts, least = [], sorted(wait.seconds for wait in waits)[len(waits) // 10]
    targets = [max(wait.seconds, least / 2) for wait in waits]  # one wait of next to nothing would outweigh the rest
    has_answers = any(read and wait.replayed > (wait.size - read) / 5 for wait, read in zip(waits, reads, strict=True))
    has_few = any(wait.size - read < _BATCH / 4 for wait, read in zip(waits, reads, strict=True))
    for shape in product(doublings, {False, has_answers}, {0, _BATCH * has_few}):
        curve, trust = _Curve(*shape, ()), [0.1 if wait.may_load else 1.0 for wait in waits]
        terms = [curve.terms(wait, read) for wait, read in zip(waits, reads, strict=True)]
        for _ in range(3):  # each round trusts the outliers of the last one less
            curve = curve._replace(weights=_least_squares(terms, targets, trust))
            excesses = list(map(curve.excess, waits, reads))
            spread = max(_LEAST_SPREAD, 1.5 * median(map(abs, excesses)))
            trust = [1 / (1 + (max(0, excess) / spread) ** 2 / 4) for excess in excesses]
        cost = sum(_surprise(excess / spread, wait) for excess, wait in zip(excesses, waits, strict=True))
        whole = fmean(term[1] for term in map(curve.terms, waits, [0] * len(waits))) * curve.weights[1]
        cost += _FIXED_COST * curve.weights[0] / (curve.weights[0] + whole + 1e-9) * (len(doublings) > 1)
        accounts.append(_Account(cost + len(waits) * math.log(spread), curve, reads, spread))
    return min(accounts, key=lambda account: account.cost)


def _surprise(spreads: float, wait: _Wait) -> float:
    """A queue or a busy machine can make a request far slower than the curve, and nothing makes it far faster."""
    if spreads < 0:
        return 4.5 * math.log1p(spreads**2 / 8)
    return min(1.5 * math.log1p(spreads**2 / 2), _LOAD_COST if wait.may_load else math.inf)


def _least_squares(terms: Sequence[Sequence[float]], targets: Sequence[float], trust: Sequence[float]) -> list[float]:
    """The weights, none of them negative, whose sums come relatively closest to the targets."""
    columns = [
        [term[column] * math.sqrt(weight) / target for term, target, weight in zip(terms, targets, trust, strict=True)]
        for column in range(3)
    ]
    products = [[sum(map(float.__mul__, one, other)) for other in columns] for one in columns]
    goals = [sum(map(float.__mul__, column, map(math.sqrt, trust))) for column in columns]
    weights = [0.0] * 3
    for _ in range(100):
        for at in (1, 0, 2):  # the tokens first, so that they get a wait which either could account for
            row = products[at]
            rest = goals[at] - sum(map(float.__mul__, row, weights))
            weights[at] = max(0.0, weights[at] + rest / row[at]) if row[at] else 0.0
    return weights
