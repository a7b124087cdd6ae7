"""Holds a turn against a basis, and charges each token that it lost to one finding.

1. A turn that read about all that was reusable lost nothing, whatever differs. Text under the minimum is not reusable.
2. Where nothing is being cached at all, no difference is to blame.
3. Otherwise the differences are listed, less those that the source cannot show and those that the provider read past.
4. They explain the loss down to the read that they allow, and share that part by what undoing each would save.
5. Whatever is lost below that is a finding of its own.
"""

from dataclasses import replace
from typing import Any

from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.judging.bases.basis import Basis
from breakwatch.detector.judging.charges import charged
from breakwatch.detector.judging.differences import Difference, differences_of
from breakwatch.detector.judging.facts import Facts, Outcome
from breakwatch.detector.judging.leftovers import Leftover, caches_nothing, finding_for, ignores_markers


def attribute(facts: Facts, basis: Basis) -> Outcome:
    if basis.reusable and _is_too_short(facts, basis):
        return _below_minimum(facts, basis)
    is_uncached = caches_nothing(facts, basis)
    if not is_uncached and basis.reusable - facts.read <= basis.noise:
        return facts.nothing_lost()
    if _follows_gap(facts, basis):
        return facts.nothing_lost(unjudged=basis.reusable - facts.read)

    listed = [] if is_uncached else differences_of(facts, basis)
    allowed = min([basis.reusable, *(each.reads_to for each in listed if each.is_certain)])
    read = 0 if is_uncached else _read_of(facts, basis, allowed)
    if basis.reusable - read <= basis.noise:
        return facts.nothing_lost(read)
    standing = [each for each in listed if each.is_seen and not _was_read_past(each, basis, read)]
    certain = [each for each in standing if each.is_certain]
    suspects = [each.finding for each in standing if not each.is_certain]

    expected = _expected_read(facts, basis, certain)
    is_intact = not basis.changes() and all(each.finding.cause != "setting_changed" for each in certain)
    leftover = Leftover(facts, basis, expected, read, suspects, is_intact)
    rest = finding_for(leftover) if (is_uncached or facts.has_usage) and _is_unexplained(leftover, certain) else None
    found = charged(facts, basis, certain, expected if rest else read)
    found += [replace(rest, lost=expected - read)] if rest else []
    return Outcome(basis.reusable, read, found) if found else facts.nothing_lost(read, unjudged=basis.reusable - read)


def _is_too_short(facts: Facts, basis: Basis) -> bool:
    turn, earlier, old = facts.turn, basis.earlier, basis.earlier.layout
    if turn.rules.first_party and ignores_markers(facts, basis):
        return basis.reusable < thresholds.LARGEST_MINIMUM_TOKENS
    if basis.is_opening or basis.cached or turn.cached or facts.read:
        return basis.case == "short"
    least = turn.rules.minimum
    if old.cached_end and turn.layout.cached_end and basis.reusable <= least + thresholds.MIN_UNMARKED_TOKENS:
        error = thresholds.PLACE_ERROR if old.cached_end < old.end else 0
        return earlier.tokens_at(old.cached_end) < least * (1 + error)
    return basis.reusable < least


def _below_minimum(facts: Facts, basis: Basis) -> Outcome:
    """Nothing is lost, unless the same text was being cached on another model."""
    turn, earlier = facts.turn, basis.earlier
    values: dict[str, str | None] = {**(basis.advice or {}), "minimum": f"{turn.rules.minimum:,}"}
    fields: dict[str, Any]
    if earlier.used_cache and earlier.model != turn.model:
        models = {"before": earlier.model, "after": turn.model}
        lost, fields = basis.reusable, {"case": "model", "section": "model", "values": values | models, **models}
    else:
        lost, fields = 0, {"case": "measured" if ignores_markers(facts, basis) else None, "values": values}
    return Outcome(lost, 0, [replace(findings.of_cause("below_minimum", **fields), lost=lost)])


def _follows_gap(facts: Facts, basis: Basis) -> bool:
    """A turn that was not recorded may have made the change, and paid for it."""
    start, end = basis.earlier.time, facts.turn.time
    skips_turns = basis.reply_start > 0 and facts.turn.layout.reply_count(basis.reply_start) > 1
    return skips_turns and start is not None and end is not None and facts.history.dropped_between(start, end)


def _read_of(facts: Facts, basis: Basis, allowed: int) -> int:
    """The provider's figure, or else what the differences allow. An entry from elsewhere may serve more."""
    if facts.has_usage:
        return facts.read
    predicted, usage = max(facts.read, allowed), facts.turn.usage
    return min(predicted, usage.read or 0) if usage.summed else predicted  # no pass read more than all of them did


def _was_read_past(difference: Difference, basis: Basis, read: int) -> bool:
    """If an older request lacks the difference, the read may have come from that one."""
    return read >= difference.passed_at and (
        not difference.is_certain or all(map(difference.stands_against, basis.line()))
    )


def _expected_read(facts: Facts, basis: Basis, certain: list[Difference]) -> int:
    """The read as the request was sent. Where entries lie only at markers, the model of the cache knows it best."""
    limits = [each.reads_to for each in certain]
    if limits and facts.turn.rules.caching != "prefix":
        limits.append(facts.expected.tokens)
    return min([basis.reusable, *limits])


def _is_unexplained(leftover: Leftover, certain: list[Difference]) -> bool:
    """Beside a difference, the rest must also exceed the error in our estimate of where that difference lies."""
    facts, basis, expected, read = leftover[:4]
    if not certain:
        return expected - read >= basis.least_miss or bool(leftover.suspects and not read)
    rules = facts.turn.rules
    error = thresholds.PLACE_ERROR if rules.caching == "prefix" else thresholds.MARKER_ERROR
    least = max(
        basis.least_miss, thresholds.least_miss(rules, 1), expected * error + thresholds.MIN_UNMARKED_LOSS_TOKENS
    )
    return expected - read >= least
