"""What moved the bill between two bodies of traffic, in parts that add up to the change, and who moved it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from breakwatch.analysis.bill import HOUR, by_tag, sampling_rate, tags_in
from breakwatch.analysis.store import Parts, Store, summed
from breakwatch.analysis.workloads import name_of
from breakwatch.core.agents import AGENTS
from breakwatch.core.exchange import TENANT
from breakwatch.storage import Totals

Spans = Sequence[tuple[Store, float]]  # spans of traffic, each with the weight of its figures
Pair = tuple[str | None, str | None]  # a workload's ids on the two sides

KINDS = "model", "status", "duplicate"  # the keys of the `Parts` that a bill is worked out from
MAX_UNPRICED = 0.1  # of the traffic, between two bills that are compared
_TELLING = 0.1  # of the largest part, for a part to have its workload, release and tag looked for
_MOST = 0.6  # of a part, for one workload or tag value to account for it
_ABOVE_ITS_SHARE = 0.25  # a tag value that always had most of the bill explains nothing
_TRIED_TAGS = 5
_ROUNDING_USD = 1e-9


class MovedUsd(NamedTuple):
    """Dollars. They add up to the change in the bill."""

    requests: float = 0
    duplicates: float = 0
    size: float = 0  # of the prompts
    model: float = 0  # any change of price
    caching: float = 0
    answers: float = 0  # their length


class Driver(NamedTuple):
    """One part of a change, with whatever accounts for most of it."""

    part: str  # a field of `MovedUsd`
    usd: float
    workload: str | None = None
    name: str | None = None
    release: str | None = None
    tag: tuple[str, str] | None = None
    tag_share: float = 0  # of the part


class BillChange(NamedTuple):
    before: Totals
    after: Totals
    drivers: list[Driver]  # the largest first
    moved: dict[Pair, MovedUsd]


class RequestCost(NamedTuple):
    """Of the requests that were answered and have a price. The others would make a request look cheaper."""

    billed: Totals
    models: frozenset[str]
    list_price: float | None  # of an uncached token, over the mix of models. None if a source only stated the bill

    @classmethod
    def of(cls, parts: Parts, *, with_duplicates: bool = True) -> "RequestCost | None":
        """None if no request has a bill."""
        billed = [(key[0], sums) for key, sums in parts.items() if sums.input_usd and (with_duplicates or not key[2])]
        if not (whole := Totals.of(totals for _, totals in billed)).turns:
            return None
        is_listed = all(totals.uncached_usd for _, totals in billed)
        return cls(whole, frozenset(dict(billed)), whole.uncached_usd / _tokens_of(whole) if is_listed else None)

    @property
    def usd(self) -> float:
        """For the input of one request."""
        return self.billed.input_usd / self.billed.turns

    @property
    def tokens(self) -> float:
        return _tokens_of(self.billed) / self.billed.turns

    def kinds_of_text(self) -> list[tuple[float, float]]:
        """The text that a cache could have served, and the rest: each as its tokens and their price."""
        billed = self.billed
        tokens, usd = (billed.fresh + billed.unknown) / billed.turns, (billed.fresh_usd + billed.unknown_usd)
        parts = (self.tokens - tokens, self.usd - usd / billed.turns), (tokens, usd / billed.turns)
        return [(tokens, usd / tokens if tokens >= 1 else 0) for tokens, usd in parts]


def unpriced_share(totals: Totals) -> float:
    return max(totals.unpriced_turns / (totals.turns or 1), totals.unpriced_output / (totals.output or 1))


def _tokens_of(totals: Totals) -> int:
    return max(totals.input, totals.size)


def moved_input(old: RequestCost, new: RequestCost) -> MovedUsd:
    """For one request. It changes the size first, and then the list price. The rest is how well the cache was used."""
    ratio = new.list_price / old.list_price if old.list_price and new.list_price else None
    size = _cost_of_growth(old, new, ratio or 1)
    rest = new.usd - old.usd - size
    # With no list price, a new model cannot be told apart from its caching.
    model = (old.usd + size) * (ratio - 1) if ratio else rest * (old.models != new.models)
    return MovedUsd(size=size, model=model, caching=rest - model)


def _cost_of_growth(old: RequestCost, new: RequestCost, price_ratio: float) -> float:
    """The tokens gained or shed, at the old price of their kind: a longer payload costs more than a longer rubric.

    Tokens that only went from one kind to the other are no growth, so they count as caching.
    """
    (old_reusable, old_rate), (old_rest, old_rest_rate) = old.kinds_of_text()
    (new_reusable, new_rate), (new_rest, new_rest_rate) = new.kinds_of_text()
    growth = new.tokens - old.tokens
    kinds = (
        (new_reusable - old_reusable, old_rate or new_rate / price_ratio),
        # Whether new text pays a write premium is shown by the side that has the text.
        (new_rest - old_rest, new_rest_rate / price_ratio if growth > 0 else old_rest_rate),
    )
    grown = [(tokens, rate) for tokens, rate in kinds if tokens * growth > 0]
    return growth * sum(tokens * rate for tokens, rate in grown) / sum(tokens for tokens, _ in grown) if grown else 0


def moved_in(old: Parts, new: Parts, like: Parts | None = None) -> MovedUsd:
    """For one workload. A new one has its requests held against those of `like`, which it has replaced."""
    duplicates = _usd(new, 1) - _usd(old, 1)
    rest = _usd(new, 0) - _usd(old, 0)
    was, now = (RequestCost.of(parts, with_duplicates=False) for parts in (like or old, new))
    if was is None or now is None:
        return MovedUsd(rest, duplicates)
    before, after = was.billed.scaled(now.billed.turns / was.billed.turns), now.billed
    _, _, size, model, caching, _ = (usd * after.turns for usd in moved_input(was, now))
    answers = after.output_usd - before.output_usd
    if before.output:
        longer = (after.output - before.output) * before.output_usd / before.output
        model, answers = model + answers - longer, longer
    return MovedUsd(rest - size - model - caching - answers, duplicates, size, model, caching, answers)


def _usd(parts: Parts, *duplicate: int) -> float:
    return sum(totals.usd for key, totals in parts.items() if key[2] in duplicate)


def parts_of(side: Spans, *keys: str, one_in: int = 1) -> Parts:
    """By these keys, and then by `KINDS`."""
    rows = ((store.queries.totals_by(*keys, *KINDS, one_in=one_in), weight) for store, weight in side)
    return summed((key, totals.scaled(weight)) for parts, weight in rows for key, totals in parts.items())


def split(parts: Parts) -> dict[str, Parts]:
    """By their first key."""
    found: dict[str, Parts] = {}
    for (first, *rest), totals in parts.items():
        found.setdefault(first, {})[tuple(rest)] = totals
    return found


def change_of(
    before: Spans, after: Spans, pairs: Iterable[Pair] | None = None, began: float | None = None
) -> BillChange:
    """With no `pairs`, a workload has one id on both sides. `began` is the hour in which a rise began."""
    old, new = split(parts_of(before, "workload")), split(parts_of(after, "workload"))
    pairs = pairs or [(name if name in old else None, name if name in new else None) for name in sorted(old | new)]
    sides = {(was, now): ({} if was is None else old[was], {} if now is None else new[now]) for was, now in pairs}
    rewritten = _rewritten(sides)
    moved = {pair: moved_in(*parts, rewritten.get(pair)) for pair, parts in sides.items()}
    sums = {part: sum(getattr(own, part) for own in moved.values()) for part in MovedUsd._fields}
    drivers = []
    for part, usd in sorted(sums.items(), key=lambda pair: -abs(pair[1])):
        shares = {pair: getattr(own, part) / (usd or 1) for pair, own in moved.items()}
        pair = max(shares, key=shares.__getitem__)
        suspects = _Suspects(before, after, pair if shares[pair] >= _MOST else None, rewritten.get(pair), began)
        is_telling = abs(usd) > max(_ROUNDING_USD, max(map(abs, sums.values())) * _TELLING)
        drivers.append(
            suspects.named(Driver(part, usd), usd * sum(sums.values()) > 0) if is_telling else Driver(part, usd)
        )
    totals = (Totals.of(sums for parts in side.values() for sums in parts.values()) for side in (old, new))
    return BillChange(next(totals), next(totals), drivers, moved)


def driver_of(part: str, before: Spans, after: Spans, workload: str) -> Driver:
    """Who accounts for one part of the change in one workload's bill."""
    return _Suspects(before, after, (workload, workload), None, None).named(Driver(part, 0), goes_with_the_bill=True)


def _rewritten(sides: Mapping[Pair, tuple[Parts, Parts]]) -> dict[Pair, Parts]:
    """The dearest new workload is taken for a rewrite of the dearest that is gone, if it is about as busy."""
    gone = max((old for old, new in sides.values() if not new), key=lambda parts: _usd(parts, 0, 1), default={})
    came = max(
        (pair for pair in sides if not sides[pair][0]), key=lambda pair: _usd(sides[pair][1], 0, 1), default=None
    )
    if came is None or not gone:
        return {}
    return {came: gone} if 0.5 <= Totals.of(sides[came][1].values()).turns / Totals.of(gone.values()).turns <= 2 else {}


class _Suspects(NamedTuple):
    """The tag values and the releases in one workload's traffic, or with no `pair` in all of it."""

    before: Spans
    after: Spans
    pair: Pair | None
    like: Parts | None
    began: float | None

    def named(self, driver: Driver, goes_with_the_bill: bool) -> Driver:
        """A part that runs against the bill is often a side effect, such as a warmer cache, so it is nobody's doing."""
        tag, share = self._tag(driver.part) if goes_with_the_bill else (None, 0)
        is_senders_own = tag and driver.part not in ("model", "caching")
        release = self._release(driver.part) if goes_with_the_bill and not is_senders_own else None
        store, workload = self.after[0][0], self.pair and self.pair[1]
        if self.pair and workload is None:
            store, workload = self.before[0][0], self.pair[0]
        if tag and (not store.names_tags or (store.quotes != "all" and "@" in tag[1])):
            tag = tag[0], "[left out]"
        return Driver(driver.part, driver.usd, workload, workload and name_of(store, workload), release, tag, share)

    def _parts(self, side: Spans, at: int, key: str) -> Parts:
        """By `key` and the workload."""
        if self.pair and self.pair[at] is None:
            return {}
        rate = sampling_rate(sum(store.queries.totals(["turns"]).turns for store, _ in side)) if key == "tags" else 1
        own = [(store.of_workload(self.pair[at]) if self.pair else store, weight * rate) for store, weight in side]
        return parts_of(own, key, "workload", one_in=rate)

    def _moved(self, old: Parts, new: Parts, part: str) -> float:
        """One part of the change between some of the results of `_parts`."""
        was, now = (
            split(summed((("" if self.pair else key[1], *key[2:]), totals) for key, totals in parts.items()))
            for parts in (old, new)
        )
        like = self.like if self.pair else None
        return sum(getattr(moved_in(was.get(job, {}), now.get(job, {}), like), part) for job in was | now)

    def _tag(self, part: str) -> tuple[tuple[str, str] | None, float]:
        """The value without whose requests most of this part would not be there, and how much of it."""
        old, new = self._parts(self.before, 0, "tags"), self._parts(self.after, 1, "tags")
        if not (whole := self._moved(old, new, part)):
            return None, 0
        was, now, earlier_usd = by_tag(old), by_tag(new), Totals.of(old.values()).usd
        growth = {tag: (now.get(tag, Totals()).usd - was.get(tag, Totals()).usd) / whole for tag in was | now}
        names = {name for name, _ in was}
        tried = [
            tag for tag in sorted(growth, key=lambda tag: -growth[tag])[:_TRIED_TAGS] if tag[0] in names or not old
        ]
        for name, value in sorted(tried, key=lambda tag: tag[0] != TENANT):
            others = [
                {key: totals for key, totals in parts.items() if tags_in(key[0]).get(name) != value}
                for parts in (old, new)
            ]
            share = 1 - self._moved(others[0], others[1], part) / whole
            usual = was.get((name, value), Totals()).usd / (earlier_usd or 1)
            if share >= max(_MOST, usual + _ABOVE_ITS_SHARE) and (others[1] or (name == TENANT and not old)):
                return (name, value), share
        return None, 0

    def _release(self, part: str) -> str | None:
        """The first new release that has this part. More traffic is put down to one only if they began together."""
        store, until = self.after[0][0], self.after[-1][0].queries.scope.until
        if store.queries.scope.release:
            return None
        if self.began is not None:  # the side may leave out the day on which the rise began
            store = store.within(store.queries.scope._replace(since=self.began - HOUR, until=until))
        old, new = self._parts(self.before, 0, "release"), self._parts([(store, 1)], 1, "release")
        # What a coding agent costs depends on its user's habits, so its version is not blamed.
        known = {"", *(key[0] for key in old)}
        known |= {release for service, release in store.totals_by("service", "release") if service in AGENTS}
        releases = summed((key[0], totals) for key, totals in new.items() if key[0] not in known)
        usual = self._moved(old, new, part) / (Totals.of(new.values()).turns or 1)  # for a request
        for release, totals in sorted(releases.items(), key=lambda row: row[1].first_at):
            own = {key: totals for key, totals in new.items() if key[0] == release}
            if part in ("requests", "duplicates"):
                # With daily releases, some release begins with any rise.
                are_rare = len({key[0] for key in old}) <= (len(self.before) + 1) / 2
                began_together = self.began is not None and totals.first_at < self.began + HOUR
                return str(release) if are_rare and began_together else None
            if usual and self._moved(old, own, part) / totals.turns / usual >= _MOST:
                return str(release)
        return None
