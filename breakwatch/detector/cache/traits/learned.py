"""The traits that the fit learns from an endpoint's reads.

Each guesses its own value from the readings, says which losses it accounts for, and words itself. `simulate` gives it
its effect.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, chain
from statistics import median_low
from typing import Any

from breakwatch.core.advice import TRY_TWICE
from breakwatch.core.verdict import Finding
from breakwatch.core.words import counted, lifetime_name, percent, span
from breakwatch.detector.cache.readings import (
    GENEROUS,
    LEAST_CHANCE,
    LEAST_CHANCES,
    Fields,
    Observed,
    Reading,
    ReadKind,
    best_split,
)
from breakwatch.detector.cache.traits.trait import PLACE_ERROR, Shortfall, Trait, with_counts
from breakwatch.detector.prompts.diff.ignored import ignored_differences, unruled_fields
from breakwatch.detector.prompts.prompt import Prompt
from breakwatch.providers import Kind
from breakwatch.providers.rules import Traits

_ROUND_SECONDS = 3600, 300, 600, 1800, 60, 120, 180, 900, 1200, 7200, 86400
_MAX_FIELDS = 3  # that are simulated, of those that go with the misses
_HIT_OVER_MISS = 4  # how much more a hit says against a trait than a miss says for it
LARGEST_MINIMUM = 4096  # that any provider documents


def _hits_and_misses(readings: Iterable[Reading]) -> tuple[list[Reading], list[Reading]]:
    listed = list(readings)
    return [hit for hit in listed if not hit.is_short], [miss for miss in listed if miss.is_short]


def _hits(observed: Observed, fitted: Fields) -> list[Reading]:
    return _hits_and_misses(observed.chances(fitted))[0]


def _against(guess: Fields, observed: Observed, fitted: Fields) -> int:
    """How many requests read as the fit predicts, and would not under this guess."""
    predicted = [at for at, reading in observed.readings(fitted).items() if reading.kind is ReadKind.AS_PREDICTED]
    tried = observed.readings({**fitted, **guess})
    return sum(tried[at].kind is not ReadKind.AS_PREDICTED for at in predicted)


class Bypass(Trait):
    name, cause = "bypass", "setting_changed"
    title = "A request that has {value} is not cached"
    evidence = "{borne_out} of {struck} requests that had it, or followed one that did, missed."

    def guesses(self, observed: Observed, fitted: Fields) -> Iterable[Fields]:
        hits, misses = _hits_and_misses(observed.chances(fitted))
        on_hits, on_misses = (
            Counter(n for r in part for n in unruled_fields(r.prompt.turn)) for part in (hits, misses)
        )
        likely = [name for name, count in on_misses.most_common() if count > max(1, _HIT_OVER_MISS * on_hits[name])]
        return [{"bypass": name} for name in likely[:_MAX_FIELDS]]

    def odds_for(self, observed: Observed) -> float:
        return _odds_among_fields(observed)

    def strikes(self, short: Shortfall) -> bool:
        name = short.new.traits.bypass
        return name is not None and any(name in prompt.turn.context.fields for prompt in short[:2])

    def finding(self, short: Shortfall) -> Finding:
        return replace(self._finding(self.case, short.new.traits.bypass), pattern=self.name)


def varying_fields(observed: Observed) -> set[str]:
    first, *others = (unruled_fields(prompt.turn).items() for prompt in observed.traffic.values())
    return {name for fields in others for name, _ in first ^ fields}


def _odds_among_fields(observed: Observed) -> float:
    return 40 * len(varying_fields(observed))


class ContextLimit(Trait):
    """`Traits.context` is measured in our estimated tokens, because the server's count stops growing at the limit."""

    name, cause = "context", "server_edit"
    title = "The server cuts the history at about {value} tokens"
    evidence = "The history went on growing, and the server's count of its tokens stopped there."
    odds = 0  # the counts show it, whatever was read
    _LEAST_GROWTH, _LEAST_TOKENS = 64, 1024

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        grown = [
            (new.body.estimates[-1], self._has_stalled(old, new), new)
            for old, new in _continued(observed)
            if new.body.estimates[-1] - old.body.estimates[-1] >= self._LEAST_GROWTH
        ]
        if not (stalled := [(estimate, prompt) for estimate, has_stalled, prompt in grown if has_stalled]):
            return
        first, prompt = min(stalled, key=lambda pair: pair[0])
        fitting = [estimate for estimate, has_stalled, _ in grown if not has_stalled]
        # After a deep cut the count grows again, but never beyond where it stopped.
        has_stopped = max(old.turn.size for _, _, old in grown) <= observed.traffic[prompt.parent or 0].turn.size * 1.25
        is_real = fitting or observed.traits.provider == "self-hosted"  # a mock's count never follows
        reading = observed.readings(fitted).get(prompt.turn.id)
        is_borne_out = reading.is_short if reading else len(stalled) > 1
        if has_stopped and is_real and is_borne_out:
            yield {"context": first - 1}

    def _has_stalled(self, old: Prompt, new: Prompt) -> bool:
        growth = new.body.estimates[-1] - old.body.estimates[-1]
        return old.turn.size >= self._LEAST_TOKENS and new.turn.size - old.turn.size < growth / 5

    def reads_without(self, observed: Observed, simulated: dict[int, int]) -> dict[int, int]:
        """A cut prompt's count no longer grows by its new text, which had to be evaluated in any case."""
        uncut = min(observed.traffic.values(), key=lambda prompt: prompt.body.estimates[-1]).turn
        old_text = {
            new.turn.id: new.turn.size - uncut.tokens(new.body.estimates[-1] - old.body.estimates[-1])
            for old, new in _continued(observed)
            if not new.findings  # a verdict's figure stands
        }
        return {at: min(read, old_text.get(at, read)) for at, read in simulated.items()}

    def value(self, traits: Traits, observed: Observed) -> int | None:
        return max(prompt.turn.size for prompt in observed.traffic.values()) if traits.context else None

    def strikes(self, short: Shortfall) -> bool:
        """One pair of requests can show it, if the count fell while the prompt grew."""
        old, new = short[:2]
        has_grown = short.reply_start and new.body.estimates[-1] > old.body.estimates[-1] and short.is_intact
        has_shrunk = old.turn.measured_read is not None and new.turn.size < old.turn.size * 0.9 and not new.turn.unseen
        return bool(has_grown and has_shrunk) or 0 < new.traits.context < new.body.estimates[-1]


def _continued(observed: Observed) -> Iterator[tuple[Prompt, Prompt]]:
    """Pairs of requests that the endpoint counted, of which the second only adds plain content to the first."""
    for new in observed.traffic.values():
        if (old := observed.traffic.get(new.parent or 0)) is None:
            continue
        is_counted = all(prompt.turn.usage.input and not prompt.turn.usage.summed for prompt in (old, new))
        may_drop = new.turn.reply.server_edit or {Kind.THINKING, Kind.COMPACTION}.intersection(new.body.run.kinds)
        if is_counted and not (new.turn.unseen or may_drop) and new.body.run.digests.startswith(old.body.run.digests):
            yield old, new


class MovedTokens(Trait):
    name, cause, is_simulated = "moved_tokens", "server_edit", False
    title = "The server adds about {value} tokens to some turns, and evaluates them again each time"
    evidence = "Where the history only grew, the server's count leapt by that {borne_out} times, and fell back again."
    odds = 0  # the counts show it, whatever was read
    _LEAST_TOKENS = 256

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        is_own = observed.traits.may_be_users_own and not any(prompt.price for prompt in observed.traffic.values())
        if is_own and len(leaps := self.lost_unseen(observed)) > 1:
            yield {self.name: median_low(leaps.values())}

    def lost_unseen(self, observed: Observed) -> dict[int, int]:
        """An image or a dense text makes the count leap too, but then it does not fall by as much afterwards."""
        pairs = list(_continued(observed))
        falls = {old.turn.id: old.turn.size - new.turn.size for old, new in pairs}
        leaps = {
            new.turn.id: new.turn.size - old.turn.size - (new.body.estimates[-1] - old.body.estimates[-1])
            for old, new in pairs
        }
        return {
            at: leap
            for at, leap in leaps.items()
            if leap >= self._LEAST_TOKENS and leap / 2 < falls.get(at, 0) <= leap * 2
        }

    def evidence_in(self, observed: Observed, fitted: Fields, without: Fields) -> str:
        return with_counts(self.evidence, [True] * len(self.lost_unseen(observed)))

    def may_claim(self, reading: Reading) -> bool:
        return False


class IgnoredMarkers(Trait):
    name = "ignored_markers"
    title = "The cache markers are ignored {value}"
    evidence = "{borne_out} of {struck} requests read no more than they would have without those markers."
    odds = 50

    def guesses(self, observed: Observed, fitted: Fields) -> Iterable[Fields]:
        # Without a setup there is only one part, and to ignore it is to read nothing.
        prompts = (prompt for prompt in observed.traffic.values() if prompt.body.setup_end)
        is_marked = any(prompt.sent_markers and not prompt.turn.unseen for prompt in prompts)
        return [
            {self.name: part} for part in ("messages", "system") if is_marked and observed.traits.caching != "prefix"
        ]

    def tested(self, observed: Observed, fitted: Fields) -> str:
        counts = {guess[self.name]: _against(guess, observed, fitted) for guess in self.guesses(observed, fitted)}
        reads = [
            f"{counted(count, 'read')} ended at a marker {self.shown(part)}." for part, count in counts.items() if count
        ]
        return " ".join(reads)

    def shown(self, value: Any) -> str:
        return {"all": "everywhere", "messages": "in the messages", "system": "before the messages"}.get(
            value, "nowhere"
        )

    def strikes(self, short: Shortfall) -> bool:
        return short.is_unwritten or short.stops_short or short.new.traits.ignored_markers is not None

    def finding(self, short: Shortfall) -> Finding:
        traits = short.new.traits
        part = traits.ignored_markers or ("messages" if short.stops_short else "all")
        if part == "all":
            return self._finding("all markers", "markers", minimum=f"{traits.minimum:,}")
        is_image = part == "messages" and short.new.body.run.kinds.endswith(Kind.RESULT_WITH_IMAGE)
        return self._finding("marker on an image" if is_image else f"markers in the {part}", "markers")


class Reads(Trait):
    """The fit sets it when next to nothing is read. Any other trait needs hits to be told from this one."""

    name, blame = "reads", "not explained"
    title = "Nothing is read from the cache"
    evidence = "{borne_out} of {struck} requests that repeated an earlier prompt read none of it."

    def shown(self, value: Any) -> str:
        return percent(value)

    def tested(self, observed: Observed, fitted: Fields) -> str:
        hits, chances = len(_hits(observed, fitted)), len(observed.chances(fitted))
        return f"{hits:,} of {chances:,} requests read all that they could."

    def headline(self, finding: Finding, value: Any, expected: Any) -> str:
        return self.title if value < 0.1 else f"Only {percent(value)} of what could be read is read"

    def strikes(self, short: Shortfall) -> bool:
        return short.new.traits.reads_nothing

    def finding(self, short: Shortfall) -> Finding:
        prompt, upstream = short.new, short.new.turn.reply.route.get("upstream")
        if known := prompt.traits.without_cache(prompt.dialect):
            return self._finding("known", None, "no_cache", known=known)
        if prompt.turn.shows_cache or (prompt.traits.is_known and prompt.traits.caching != "markers"):
            return self._finding(self.case, None, **advice_terms(prompt))
        advice = None if upstream else prompt.traits.miss_advice
        return self._finding(upstream and "upstream", upstream, "no_cache", providers_advice=advice)


def advice_terms(prompt: Prompt) -> dict[str, Any]:
    """What the rules suggest for a miss that nothing explains."""
    traits, key = prompt.traits, prompt.traits.routing_key
    if traits.caching == "breakpoints" and not prompt.sent_markers:
        return {"no_breakpoint": True}
    if key and key not in prompt.turn.context.fields:
        return {"unsent_key": key}
    return {"providers_advice": traits.miss_advice or TRY_TWICE}


class Key(Trait):
    name, cause = "key", "setting_changed"
    title = "Each value of {value} has a cache of its own"
    evidence = "{borne_out} of {struck} requests read only what an earlier one with the same value had left."

    def guesses(self, observed: Observed, fitted: Fields) -> Iterable[Fields]:
        """A field is no key if requests read under a value that none had sent before."""
        readings, seen = observed.readings(fitted), set[tuple[str, int | None]]()
        names, scores = varying_fields(observed), Counter[str]()
        for number, prompt in observed.traffic.items() if names else ():
            fields, reading = prompt.turn.context.fields, readings.get(number)
            parent = observed.traffic.get(prompt.parent or 0, prompt).turn.context.fields
            for name in names:
                is_new = (name, fields.get(name)) not in seen
                if reading and reading.is_chance and (is_new or parent.get(name) != fields.get(name)):
                    scores[name] += 1 if reading.is_short else -_HIT_OVER_MISS * is_new
                seen.add((name, fields.get(name)))
        return [{"key": name} for name, score in scores.most_common(_MAX_FIELDS) if score > 1]

    def odds_for(self, observed: Observed) -> float:
        return _odds_among_fields(observed)

    def strikes(self, short: Shortfall) -> bool:
        return short.new.traits.key in ignored_differences(short.old.turn, short.new.turn)

    def finding(self, short: Shortfall) -> Finding:
        return self._finding(self.case, short.new.traits.key)


class EntryLifetime(Trait):
    name, cause, blame = "lifetime", "expired", "not avoidable"
    title = "An entry that is not used lasts about {value}"
    evidence = "{borne_out} of {struck} requests after a longer pause missed."
    evidence_of_gain = "{borne_out} of {struck} requests read after a longer pause than the rules allow."

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        chances, asked = observed.chances({**fitted, **GENEROUS}), _asked_lifetime(observed)
        if split := best_split((reading.idle, reading.is_short) for reading in chances):
            middle = round(math.sqrt(max(1, split.below) * split.above))
            seconds = next((usual for usual in (asked, *_ROUND_SECONDS) if split.below <= usual < split.above), middle)
            stated = [p.turn.reply.written_long for p in observed.traffic.values() if p.turn.usage.write]
            if seconds < asked:  # a gateway that drops the longer lifetime is billed for the shorter
                yield {"kept_at_most": seconds, **({"bills_long_writes": False} if set(stated) == {0} else {})}
            elif seconds > asked:
                yield {"kept_at_least": seconds}
        if (longest := max((reading.idle for reading in chances if not reading.is_short), default=0)) > asked:
            yield {"kept_at_least": math.ceil(longest)}

    def value(self, traits: Traits, observed: Observed) -> float | None:
        return None if (seconds := traits.kept_for(_asked_lifetime(observed))) == math.inf else seconds

    def tested(self, observed: Observed, fitted: Fields) -> str:
        return f"The longest pause before a hit was {span(max(hit.idle for hit in _hits(observed, fitted)))}."

    def shown(self, value: Any) -> str:
        return "no limit" if value is None else span(value)

    def headline(self, finding: Finding, value: Any, expected: Any) -> str:
        if finding.terms["case"] == "dropped":
            return f"You ask for {lifetime_name(expected)}, and this endpoint keeps entries for {span(value)}"
        return super().headline(finding, value, expected)

    def strikes(self, short: Shortfall) -> bool:
        return short.new.turn.since(short.old.turn) > short.new.traits.kept_at_most

    def finding(self, short: Shortfall) -> Finding:
        traits, asked = short.new.traits, max((mark.lifetime for mark in short.new.breakpoints), default=0)
        if traits.kept_at_most < asked > traits.lifetime and not traits.lifetime_advice:
            return self._finding("dropped", self.name, kept=span(traits.kept_at_most))
        advice, kept = traits.lifetime_advice, traits.kept_for(asked)
        return self._finding("advised" if advice else "cut short", self.name, advice=advice, kept=span(kept))


def _asked_lifetime(observed: Observed) -> float:
    lifetimes = [prompt.breakpoints[-1].lifetime for prompt in observed.traffic.values() if prompt.breakpoints]
    return median_low(lifetimes or [observed.traits.lifetime])


class Minimum(Trait):
    name, cause, blame = "minimum", "below_minimum", "not avoidable"
    title = "No prefix under about {value} tokens is cached"
    evidence = "{borne_out} of {struck} requests with a shorter prefix missed."
    evidence_of_gain = "{borne_out} of {struck} requests read a shorter prefix than the rules allow."

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        readings = observed.readings({**fitted, "minimum": 0}).values()
        chances = sorted((r.could, r.kind is ReadKind.NOTHING) for r in readings if r.is_chance)
        scores = list(accumulate((1 if has_missed else -_HIT_OVER_MISS for _, has_missed in chances), initial=0))
        least = min((reading.read for reading in readings if reading.read > LEAST_CHANCE), default=0)
        # The smallest read is the minimum, unless a stray one came through.
        for limit in sorted({least, *(could for could, _ in chances[scores.index(max(scores)) :][:1])} - {0}):
            missed = max((could for could, has_missed in chances if has_missed and could < limit), default=0)
            # In one conversation the short prefixes are also the early ones, so that shows no unusual minimum.
            threads = {r.prompt.turn.thread for r in readings if r.is_chance and r.could < limit}
            if (missed and (len(threads) > 1 or missed < LARGEST_MINIMUM)) or limit < observed.traits.minimum:
                steps = (limit // step * step for step in (1024, 512, 128))
                yield {"minimum": next((tokens for tokens in steps if tokens > missed > 0), limit)}

    def tested(self, observed: Observed, fitted: Fields) -> str:
        return f"The shortest read was {min(hit.read for hit in _hits(observed, fitted)):,} tokens."

    def finding(self, short: Shortfall) -> Finding:
        return self._finding(self.case, self.name, minimum=f"{short.new.traits.minimum:,}")


class ReadCap(Trait):
    name, blame = "cap", "not avoidable"
    title = "No more than {value} tokens of a prompt are read"
    evidence = "{borne_out} of {struck} requests that could have read more stopped there."

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        """A read that stops where the setup ends says that the messages were not kept, and that has other causes."""
        chances = observed.chances(fitted)
        most = max((reading.read for reading in chances), default=0)
        stopped = [r.prompt for r in chances if r.is_short and most - r.read <= max(r.prompt.traits.rounding, 16)]
        beyond = [p for p in stopped if abs(most - p.share_up_to(p.body.setup_end)) > most * PLACE_ERROR]
        if most and len(beyond) > 2 and not any(prompt.turn.unseen for prompt in beyond):
            yield {"cap": most}

    def strikes(self, short: Shortfall) -> bool:
        return short.read >= short.new.traits.cap * (1 - PLACE_ERROR) > 0

    def finding(self, short: Shortfall) -> Finding:
        cap, setup = short.new.traits.cap, short.new.share_up_to(short.new.body.setup_end)
        return self._finding("cap in the setup" if cap < setup else self.case, self.name, cap=f"{cap:,}")


class Order(Trait):
    name, cause = "order", "out_of_order"
    title = "The prompt is cached with the {value}"
    evidence = "{borne_out} of {struck} requests that the two orders tell apart read as far as this one allows."
    odds = 30

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        setups = {p.body.run.between(0, p.body.setup_end).digests for p in observed.traffic.values() if p.body.tools}
        if len(setups) > 1:
            yield {"system_first": not observed.traits.system_first}

    def tested(self, observed: Observed, fitted: Fields) -> str:
        count = sum(_against(guess, observed, fitted) for guess in self.guesses(observed, fitted))
        return f"{counted(count, 'request')} read as only this order allows." * bool(count)

    def value(self, traits: Traits, observed: Observed) -> str:
        return "system_first" if traits.system_first else "tools_first"

    def shown(self, value: Any) -> str:
        return "system text before the tools" if value == "system_first" else "tools before the system text"

    def finding(self, short: Shortfall) -> Finding:
        return self._finding(self.case, self.name, first="system text" if short.new.traits.system_first else "tools")


class Slots(Trait):
    name = "slots"
    title = "The server keeps only {value} at a time"
    evidence = "{borne_out} of {struck} requests missed after that many others had come between."

    def guesses(self, observed: Observed, fitted: Fields) -> Iterable[Fields]:
        threads = len({prompt.turn.thread for prompt in observed.traffic.values()})
        may_be_own = observed.traits.may_be_users_own and observed.traits.caching == "prefix"
        return [{"slots": count} for count in (1, 2, 4) if count < threads and may_be_own]

    def shown(self, value: Any) -> str:
        return "no limit" if value is None else f"{value} conversation{'s' * (value > 1)}"

    def strikes(self, short: Shortfall) -> bool:
        return 0 < short.new.traits.slots < short.new.turn.id - short.old.turn.id


class Replicas(Trait):
    name, is_simulated = "replicas", False
    title = "Requests are spread over separate caches, {value} or so"
    evidence = "{borne_out} of {struck} misses read just what an older turn of their conversation had left."
    odds = 0  # it tests its own guess
    _LOG_ODDS, _RARELY, _COUNTED_BACK = math.log(150), 0.1, 4

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        """Each earlier turn went to this request's replica by one chance in the number of replicas."""
        chances = [reading for reading in observed.chances(fitted) if self._is_seen(reading) and reading.left]
        # A replica that has read an entry holds a longer one afterwards, so the same read again is no further sign.
        distinct = {(reading.prompt.turn.thread, reading.read): reading for reading in reversed(chances)}
        if sum(map(self._log_odds, distinct.values())) > self._LOG_ODDS:
            counted = max(self._COUNTED_BACK, median_low(r.turns_back for r in chances if r.turns_back))
            backs = [(reading.turns_back, min(len(reading.left), counted)) for reading in chances]
            found = sum(0 < back <= limit for back, limit in backs)
            tried = sum(min(back or limit, limit) for back, limit in backs)
            yield {"replicas": max(2, round(tried / (found or 1)))}

    def evidence_in(self, observed: Observed, fitted: Fields, without: Fields) -> str:
        misses = _hits_and_misses(observed.readings(fitted).values())[1]
        return with_counts(self.evidence, [miss.kind is ReadKind.OLDER for miss in misses])

    def _is_seen(self, reading: Reading) -> bool:
        """An agent that drops or rewrites part of its history reads up to an older turn too."""
        return not (reading.prompt.turn.view and reading.prompt.turn.context.client)

    def may_claim(self, reading: Reading) -> bool:
        """A miss that read an older turn, or one so early in its conversation that its replica may have had none."""
        is_early = len(reading.left) < 2 * reading.prompt.traits.replicas
        return reading.kind is ReadKind.OLDER or (is_early and all(reading.read < left.tokens for left in reading.left))

    def _log_odds(self, reading: Reading) -> float:
        """Where turns add little, any partial read lies near the end of one of them."""
        if not reading.is_short or reading.read < (lowest := reading.left[-1].tokens) - reading.noise:
            return 0
        near = sum(left.window * (1 + (left.answer > left.window)) for left in reading.left[1:])
        covered = max(self._RARELY / 3, min(1 - self._RARELY, near / (reading.could - lowest + 1)))
        is_older = reading.kind is ReadKind.OLDER
        return math.log((1 - self._RARELY) / covered if is_older else self._RARELY / (1 - covered))

    def strikes(self, short: Shortfall) -> bool:
        return short.new.traits.replicas > 1

    def finding(self, short: Shortfall) -> Finding:
        if (key := short.new.traits.routing_key) is None:
            return self._finding(self.case, self.name)
        is_sent = key in short.new.turn.context.fields
        return self._finding(
            "routed" if is_sent else "unrouted", self.name, **{"key" if is_sent else "unsent_key": key}
        )


class HidesReads(Trait):
    name, is_simulated = "hides_reads", False
    evidence = "{borne_out} of {struck} requests that could read waited only for their new tokens, so the cache works."
    odds = 0  # the waits have been tested already

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        if observed.is_timed and len(_hits(observed, fitted)) >= LEAST_CHANCES:
            yield {"hides_reads": True}

    def shown(self, value: Any) -> str:
        return "yes" if value else "no"

    def evidence_in(self, observed: Observed, fitted: Fields, without: Fields) -> str:
        chances = observed.chances(fitted)
        figure = "no cache figure" if chances[-1].prompt.turn.measured_read is None else "a figure of 0, which is wrong"
        return f"{with_counts(self.evidence, [not hit.is_short for hit in chances])} The server gives {figure}."


class Rounding(Trait):
    name = "rounding"
    evidence = "Every read is a multiple of that."
    odds = 0
    _LEAST_READS = 5  # that differ

    def guesses(self, observed: Observed, fitted: Fields) -> Iterator[Fields]:
        readings = observed.readings(fitted).values()
        step = math.gcd(*(reads := {reading.prompt.turn.measured_read or 0 for reading in readings} - {0}))
        older = (left.tokens - r.read for r in readings if r.is_short for left in r.left[1:])
        unread = chain((r.could - r.read for r in readings), older)
        is_felt = sum(step / 2 < tokens < step for tokens in unread) > 1
        is_coarser = observed.traits.caching == "prefix" and step > max(32, observed.traits.rounding)
        if is_coarser and is_felt and len(reads) >= self._LEAST_READS:
            yield {"rounding": step}
