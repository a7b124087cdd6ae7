"""Fits one endpoint's traits. It starts from the rules, and takes the guess that best beats chance until none does."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec.structs import replace

from breakwatch.core.advice import CACHE_ON, HOST_READS, TOO_FEW_SLOTS, figures_advice
from breakwatch.core.causes import UNEXPLAINED
from breakwatch.core.words import listed
from breakwatch.detector.cache.fit.contrast import Contrast, contrast
from breakwatch.detector.cache.fit.timing import Timing, timing_of
from breakwatch.detector.cache.readings import (
    GENEROUS,
    LEAST_CHANCES,
    Fields,
    Observed,
    Reading,
    Readings,
    ReadKind,
    best_split,
    log_likelihood,
)
from breakwatch.detector.cache.simulate import Fidelity, simulate
from breakwatch.detector.cache.traits import LARGEST_MINIMUM, TRAITS, Trait, varying_fields
from breakwatch.detector.prompts.prompt import Prompt, Traffic
from breakwatch.providers.rules import Destination, Fitted

_TURNS, _LEAST_TURNS = 1200, 300  # the latest, for all the endpoints together and for one
_MAX_TRAITS, _MAX_FIELDS = 4, 8
_A_READ = 64  # tokens. Any two prompts share the opening of the chat template
_CHANGE_ODDS = 50  # by which two fits must beat one, times the number of places at which the change could lie
_CHANGES_TRIED = 2
_NEXT_TO_NOTHING = 0.1  # of the chances
_USUAL_SHARE = 0.75  # of what a best-effort cache could read
_USUAL_SHORTFALL = 2048  # tokens, on such a cache
# `simulate` does not know these, so a turn that has one says nothing of the traits.
_UNMODELLED = {"server_edit", "prompt_suggestion", "setting_changed", "route_changed", "lookback_exceeded", "race"}


class Seen(NamedTuple):
    """One trait of an endpoint."""

    value: Any
    expected: Any
    evidence: str | None  # None where nothing contradicts the rules


@dataclass(frozen=True)
class Fit:
    observed: Observed
    learned: dict[str, Fields]  # by trait, in the order in which they were found
    timing: Timing | None
    host_reads: bool  # for any model, and through any upstream
    earlier: "Fit | None" = None  # of its older turns, if the endpoint has changed since

    @cached_property
    def contrast(self) -> Contrast:
        chances = self.observed.chances(self.fields)
        return contrast(self.observed, chances, {reading.prompt.turn.id for reading in chances if _is_miss(reading)})

    @property
    def since(self) -> float | None:
        return self.observed.traffic[next(iter(self.observed.reads))].turn.filed_at if self.earlier else None

    @property
    def log_likelihood(self) -> float:
        return log_likelihood(self.observed.readings(self.fields).values())

    @property
    def figures_advice(self) -> str:
        return _figures_advice(self.latest)

    @property
    def destination(self) -> Destination:
        return self.latest.turn.destination

    @property
    def latest(self) -> Prompt:
        return next(reversed(self.observed.traffic.values()))

    @property
    def fields(self) -> dict[str, Any]:
        return _merged(self.learned)

    @property
    def fidelity(self) -> Fidelity:
        readings = self.observed.readings(self.fields).values()
        return Fidelity.between((reading.could, reading.read, reading.prompt.turn.size) for reading in readings)

    def is_only_a_lead(self, name: str) -> bool:
        """True of a limit that would excuse misses, while the model still gets much of the traffic wrong."""

        def predicted(fields: Fields) -> int:
            return sum(reading.could for reading in self.observed.readings(fields).values())

        is_doubtful = TRAITS[name].blame == "not avoidable" and self.fidelity.is_far_off
        return is_doubtful and predicted(self.fields) < predicted(self.without(name))

    def without(self, *names: str) -> Fields:
        return _merged({other: fields for other, fields in self.learned.items() if other not in names})

    def seen(self) -> dict[str, Seen]:
        observed, given = self.observed, self.observed.traits
        fitted = replace(given, **self.fields)
        seen = {
            name: Seen(trait.value(fitted, observed), trait.value(given, observed), self.evidence(trait))
            for name, trait in TRAITS.items()
            if trait.is_fitted and name != "reads"
        }
        return {**seen, "reads": self._reads()}

    def evidence(self, trait: Trait) -> str | None:
        if trait.name not in self.learned:
            return None
        if self.earlier and self.earlier.learned.get(trait.name) == self.learned[trait.name]:
            return self.earlier.evidence(trait)  # the turns since may not have put it to the test
        return trait.evidence_in(self.observed, self.fields, self.without(trait.name))

    def tested(self, name: str) -> str:
        """For a trait that nothing contradicts."""
        has_hit = any(not reading.is_short for reading in self.observed.chances(self.fields))
        return TRAITS[name].tested(self.observed, self.fields) if has_hit else ""

    def _reads(self) -> Seen:
        chances = self.observed.chances(self.without("reads"))
        if not chances:
            return Seen(None, 1, None)
        read = sum(min(r.read, r.could) if r.is_short else r.could for r in chances)
        share = round(read / sum(r.could for r in chances), 3)
        if self.fields.get("reads_nothing"):
            return Seen(share, 1, self.evidence(TRAITS["reads"]))
        is_low = share < _USUAL_SHARE and len(chances) >= LEAST_CHANCES
        return Seen(share, 1, TRAITS["reads"].tested(self.observed, self.without("reads")) if is_low else None)


def _figures_advice(prompt: Prompt) -> str:
    has_usage = bool(prompt.turn.usage.input)
    return figures_advice(prompt.dialect, may_be_users_own=prompt.traits.may_be_users_own, has_usage=has_usage)


def _merged(learned: Mapping[str, Fields]) -> dict[str, Any]:
    return {name: value for fields in learned.values() for name, value in fields.items()}


def fits_of(
    prompts: Iterable[Prompt],
    figures: Mapping[int, int],
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> list[Fit]:
    """For each endpoint, the busiest first. `figures` are the reads that were reported, by turn."""
    traffics = defaultdict[Destination, Traffic](dict)
    for prompt in sorted(prompts, key=lambda prompt: (prompt.turn.filed_at, prompt.turn.id)):
        traffics[prompt.turn.destination][prompt.turn.id] = prompt
    reading = {place.host for place, traffic in traffics.items() if any(figures.get(at, 0) > _A_READ for at in traffic)}
    fits, most = list[Fit](), max(_LEAST_TURNS, _TURNS // (len(traffics) or 1))
    for place in sorted(traffics, key=lambda place: -len(traffics[place])):
        advance(len(fits), len(traffics))
        traffic = dict(list(traffics[place].items())[-most:])
        fits.append(_fit_of(traffic, {at: figures[at] for at in traffic if at in figures}, place.host in reading))
    return fits


def _fit_of(traffic: Traffic, figures: Mapping[int, int], host_reads: bool) -> Fit:
    reads, timing = {at: read for at, read in figures.items() if _is_modelled(traffic[at])}, None
    is_priced, turns = any(prompt.price for prompt in traffic.values()), [prompt.turn for prompt in traffic.values()]
    # An endpoint that has a price bills by its figures, whatever it really reads.
    if any(read > _A_READ for read in figures.values()) or (is_priced and figures):
        timing = None if is_priced else timing_of(turns, figures, is_certain=True)
    elif any(turn.reply.wait or turn.first_byte for turn in turns):
        could = {at: bill.read for at, bill in simulate(Observed(traffic, {}).under(GENEROUS)).items()}
        timing = timing_of(turns, could, is_certain=False)
        reads = {at: read for at, read in timing.reads.items() if _is_modelled(traffic[at])} if timing else reads
    is_timed = bool(timing and timing.reads)
    observed = Observed(traffic, reads, is_timed=is_timed)
    whole = Fit(observed, _search(observed, host_reads=host_reads), timing, host_reads)
    return next(filter(None, (_fit_from(place, whole) for place in _likely_changes(whole))), whole)


def _likely_changes(whole: Fit) -> list[int]:
    """Places in the traffic at which the misses begin or end, or at which some guess begins or ceases to hold."""
    observed, places = whole.observed, {number: place for place, number in enumerate(whole.observed.traffic)}
    fitted, chances = observed.readings(whole.fields), observed.chances(whole.fields)
    series = [{r.prompt.turn.id: r.is_short for r in chances}]
    series.append({r.prompt.turn.id: r.kind is ReadKind.NOTHING for r in chances})
    for tried in observed.tried():
        is_right = {at: reading.kind is ReadKind.AS_PREDICTED for at, reading in tried.items()}
        series.append(
            {at: is_right[at] for at, r in fitted.items() if is_right[at] != (r.kind is ReadKind.AS_PREDICTED)}
        )
    found = [
        (split.log_odds, int(split.above if way > 0 else -split.below))
        for points in series
        for way in (1, -1)
        if (split := best_split((way * places[at], point) for at, point in points.items())) and split.log_odds > 0
    ]
    return list(dict.fromkeys(place for _, place in sorted(found, reverse=True)))[:_CHANGES_TRIED]


def _fit_from(place: int, whole: Fit) -> Fit | None:
    """A fit of the turns from that place on, if they have other traits than those before. Following a fix does that.

    An earlier trait stands until the later turns contradict it.
    """
    observed, traffic = whole.observed, whole.observed.traffic
    older = dict(list(traffic.items())[:place])

    def part(of: Traffic, turns: Container[int]) -> Observed:
        return Observed(
            of, {at: read for at, read in observed.reads.items() if at in turns}, is_timed=observed.is_timed
        )

    before, after = part(older, older), part(traffic, observed.reads.keys() - older)
    # A turn that reads across the change may obey the traits of either side.
    settled = part(traffic, {at for at in after.reads if traffic[at].parent not in older})
    # The user's own server may have had its cache off on one side, whatever it read on the other.
    is_on = whole.host_reads and not observed.traits.may_be_users_own
    earlier = Fit(before, _search(before, host_reads=is_on), whole.timing, is_on)
    standing = {
        name: fields
        for name, fields in earlier.learned.items()
        if TRAITS[name].is_simulated
        and log_likelihood(settled.readings(earlier.fields).values())
        >= log_likelihood(settled.readings(earlier.without(name)).values())
    }
    host_reads = whole.host_reads or "reads" not in earlier.learned
    later = Fit(after, _search(settled, host_reads=is_on, given=standing), whole.timing, host_reads, earlier)
    gain = earlier.log_likelihood + later.log_likelihood - whole.log_likelihood
    has_changed = any(TRAITS[name].title for name in earlier.learned.keys() ^ later.learned.keys())
    is_sure = gain > math.log(_CHANGE_ODDS * len(observed.reads)) and not later.fidelity.is_poor
    return later if has_changed and is_sure else None


def _is_modelled(prompt: Prompt) -> bool:
    if prompt.is_by_figures and prompt.turn.parent and not prompt.parent:
        return False  # its blocks start afresh, so the model knows nothing of what it could read
    known = {
        found.cause
        for found in prompt.findings
        if "trait" not in found.terms and found.section not in Destination._fields
    } - {*UNEXPLAINED, "expired"}
    is_blind = prompt.turn.unseen or prompt.is_by_figures
    return not (prompt.turn.context.named_cache or (known if is_blind else known & _UNMODELLED))


def _search(
    observed: Observed, *, host_reads: bool, given: Mapping[str, Fields] = MappingProxyType({})
) -> dict[str, Fields]:
    learned = dict(given)

    def take_as_shown(name: str) -> None:
        """For a trait that tests its own guess."""
        for guess in TRAITS[name].guesses(observed, _merged(learned)):
            learned[name] = guess

    take_as_shown("rounding")
    take_as_shown("context")
    take_as_shown("moved_tokens")
    chances = observed.chances(_merged(learned))
    hits = sum(reading.kind is not ReadKind.NOTHING for reading in chances)
    least = LEAST_CHANCES - (not observed.traits.is_known)
    intact = sum(_is_known_intact(reading.prompt) for reading in chances)
    if intact >= least and hits <= len(chances) * _NEXT_TO_NOTHING and hits < 2:
        prompts = [reading.prompt for reading in chances]
        if all(p.turn.traits.caching == "markers" and p.sent_markers and not p.turn.usage.write for p in prompts):
            learned["ignored_markers"] = {"ignored_markers": "all"}
        else:
            advice = _advice_where_nothing_is_read(observed, chances, host_reads)
            learned["reads"] = {"reads_nothing": True, "miss_advice": advice}
    while len(learned) < _MAX_TRAITS and (
        best := max(_gains(observed, learned), key=lambda gain: gain[0], default=None)
    ):
        learned[best[1]] = best[2]
    take_as_shown("replicas")
    take_as_shown("hides_reads")
    return learned


def _is_known_intact(prompt: Prompt) -> bool:
    """A prompt that is not seen may have changed. A coding agent's is trusted, unless it is written anew."""
    turn = prompt.turn
    return set(turn.unseen) <= {"markers"} or bool(turn.context.client and not turn.shows_cache)


def _advice_where_nothing_is_read(observed: Observed, chances: Sequence[Reading], host_reads: bool) -> str | None:
    """It names the other traits that would leave nothing to read in this traffic too, and how to tell them apart."""

    def leaves_nothing(fields: Fields) -> bool:
        return len(observed.chances(fields)) <= len(chances) * _NEXT_TO_NOTHING

    traits, sentences = observed.traits, [observed.traits.miss_advice]
    if traits.may_be_users_own:
        prompt = chances[-1].prompt
        figures_on = _figures_advice(prompt) if prompt.turn.measured_read is None else None
        sentences = [HOST_READS, traits.miss_advice] if host_reads else [CACHE_ON, figures_on]
    if any(map(leaves_nothing, list(TRAITS["slots"].guesses(observed, {}))[:1])):
        sentences.append(TOO_FEW_SLOTS)
    if names := [name for name in sorted(varying_fields(observed))[:_MAX_FIELDS] if leaves_nothing({"key": name})]:
        sentences.append(f"A cache for each value of {listed(names)} would look the same. To tell, keep that the same.")
    largest = max(reading.could for reading in chances)
    if largest < LARGEST_MINIMUM // (1 + (traits.provider == "self-hosted")) and not host_reads:
        sentences.append(f"A minimum or a block size above {largest:,} tokens would look the same.")
    return " ".join(filter(None, sentences)) or None


def _is_miss(reading: Reading) -> bool:
    is_usual = reading.read and not reading.prompt.traits.exact and reading.could - reading.read < _USUAL_SHORTFALL
    return reading.is_short and not is_usual


def _gains(observed: Observed, learned: Mapping[str, Fields]) -> Iterator[tuple[float, str, Fields]]:
    """The guesses that beat chance, each with the logarithm of its margin and its trait's name.

    A guess that would send the user to mend something must hardly ever be contradicted.
    """
    fitted = _merged(learned)
    readings = observed.readings(fitted)
    wrong = [at for at, reading in readings.items() if reading.kind is not ReadKind.AS_PREDICTED]
    if "reads" in learned or len(wrong) < 2:
        return
    now = log_likelihood(readings.values())
    for trait in TRAITS.values():
        for guess in trait.guesses(observed, fitted) if trait.odds and trait.name not in learned else ():
            tried = observed.readings({**fitted, **guess})
            gain = log_likelihood(tried.values()) - now - math.log(trait.odds_for(observed) or 1)
            mended = sum(tried[at].kind is ReadKind.AS_PREDICTED for at in wrong)
            refuted = sum(r.kind is ReadKind.MORE is not readings[at].kind for at, r in tried.items())
            is_borne_out = trait.blame != "avoidable" or refuted <= mended * _NEXT_TO_NOTHING
            if gain > 0 and mended > 1 and is_borne_out and _has_hits(tried):
                yield gain, trait.name, guess


def _has_hits(readings: Readings) -> bool:
    """A trait that leaves nothing to read cannot be told from a cache that is off."""
    return sum(reading.is_chance and reading.kind is not ReadKind.NOTHING for reading in readings.values()) > 1


def fitted_fields(fits: Sequence[Fit]) -> Fitted:
    """What recording needs to know of each endpoint. It is empty for one that obeys its rules."""
    fields: dict[Destination, dict[str, Any]] = {}
    for found in fits:
        left_out = [name for name in found.learned if found.is_only_a_lead(name)]
        if found.destination.upstream and found.host_reads:  # a hop to one that never reads is still the fault
            left_out.append("reads")
        fields[found.destination] = dict(found.without(*left_out))
        if found.contrast.words and found.contrast.harmless:
            fields[found.destination]["harmless"] = found.contrast.harmless
    return fields
