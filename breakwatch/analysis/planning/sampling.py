"""The traffic that a workload's plan rests on: its latest conversations, whole, as prompts."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import median
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from breakwatch.analysis.store import Progress, Store
from breakwatch.core.agents import AGENTS
from breakwatch.core.verdict import Finding, is_ignored, place_of
from breakwatch.detector import DAY, MIN_REQUESTS, Item, Prompt, Traffic, Turn, bodies_of, is_steady, price_of
from breakwatch.providers import Role
from breakwatch.providers.rules import Fitted
from breakwatch.storage import Queries, StoredTurn, Totals

MAX_BLOCKS = 1_000_000  # for one workload, about 150 MB. Each turn holds its whole history, so turns are no bound
# Turns for all the workloads together, and the least and most for one.
_BUDGET, _LEAST, _MOST = 3000, 60, 1000
_MAX_PLANNED = 50  # workloads, the dearest
_PAGE = 200
_FIRST_ITEMS = 4  # of a field, among which the system text usually lies
_TOKENS_AHEAD = 2_000_000  # of setups whose text is fetched in one go
_FLOODED_SHARE = 0.3


class Loaded(NamedTuple):
    stored: StoredTurn
    turn: Turn


class Sample(NamedTuple):
    """The requests that get one plan, in the order of time."""

    workloads: list[str]  # several, if one batch job cycles through them
    turns: list[Loaded]


def agents_workloads(store: Store) -> set[str]:
    return {workload for workload, service in store.totals_by("workload", "service") if service in AGENTS}


def samples_of(store: Store, totals: Mapping[str, Totals], progress: Progress) -> list[Sample]:
    """The dearest first, without coding agents. A workload that is too small for a plan may be part of a batch."""
    dearest = sorted(
        totals.keys() - agents_workloads(store),
        key=lambda workload: (-totals[workload].input_usd, -totals[workload].input, workload),
    )
    large = [workload for workload in dearest if totals[workload].turns >= MIN_REQUESTS][:_MAX_PLANNED]
    small = [workload for workload in dearest if 1 < totals[workload].turns < MIN_REQUESTS][:_MAX_PLANNED]
    size, samples = min(_MOST, max(_LEAST, _BUDGET // max(1, len(large)))), []
    for done, workload in enumerate(large + small):
        progress(done, len(large + small))
        turns = load(
            store, _latest(store.queries, workload, totals[workload], size), MAX_BLOCKS // (1 + len(large) // 3)
        )
        if len(turns) < totals[workload].turns and _count_duplicates(turns) > len(turns) * _FLOODED_SHARE:
            # A flood may have crowded out the ordinary traffic, so the day before is looked at too.
            scope = store.queries.scope._replace(until=turns[0].stored.at - DAY / 2, workload=workload)
            for before in store.within(scope).queries.totals_by("workload").values():
                turns[:0] = load(store, _latest(store.within(scope).queries, workload, before, size))
        samples += [Sample([workload], turns)] if turns else []
    return _with_batches_joined(samples)


def _count_duplicates(turns: Sequence[Loaded]) -> int:
    """The requests that are sent again while the cache could still hold them."""
    count, times = 0, dict[bytes, float]()
    for stored, turn in turns:
        count += stored.at - times.get(turn.layout.run.digests, -math.inf) <= turn.traits.lifetime
        times[turn.layout.run.digests] = stored.at
    return count


def _latest(queries: Queries, workload: str, totals: Totals, size: int) -> list[int]:
    """Conversations that began one after another, so that the gaps between their requests are the real ones."""
    if totals.turns <= size or not (threads := queries.latest_threads(workload, size, totals.last_turn)):
        return queries.latest_of(workload, size, totals.last_turn)
    # Those that began lately may be unfinished, and would make conversations look shorter than they are.
    longest = max(thread.last_at - thread.first_at for thread in threads)
    finished = [thread for thread in threads if thread.first_at + longest <= totals.last_at] or threads
    counts = accumulate((thread.turns for thread in finished), initial=0)
    chosen = [thread.thread for thread, before in zip(finished, counts, strict=False) if before < size]
    return queries.ids_in(chosen, 2 * size)


def _with_batches_joined(samples: list[Sample]) -> list[Sample]:
    """Each workload's entries expire between its requests, although the job as a whole is never idle for long."""
    by_caller: dict[tuple[str | None, ...], list[Sample]] = defaultdict(list)
    for sample in samples:
        turn, gaps = sample.turns[-1].turn, _gaps(sample.turns)
        if gaps and median(gaps) > turn.traits.lifetime and all(_is_one_shot(turn) for _, turn in sample.turns):
            by_caller[turn.model, turn.provenance.origin].append(sample)
    for members in by_caller.values():
        turns = sorted((loaded for sample in members for loaded in sample.turns), key=_in_time)
        if members[1:] and is_steady(gaps := _gaps(turns)) and median(gaps) <= turns[-1].turn.traits.lifetime / 2:
            batch = Sample([sample.workloads[0] for sample in members], turns)
            samples = [batch if sample is members[0] else sample for sample in samples if sample not in members[1:]]
    return samples


def _is_one_shot(turn: Turn) -> bool:
    return turn.parent is None and turn.time is not None


def _gaps(turns: Sequence[Loaded]) -> list[float]:
    return [after.stored.at - before.stored.at for before, after in pairwise(turns)]


def _in_time(loaded: Loaded) -> tuple[float, int]:
    return loaded.stored.at, loaded.stored.id


def load(store: Store, ids: Iterable[int], max_blocks: float = MAX_BLOCKS) -> list[Loaded]:
    """Those of the turns that show their prompt, in the order of time. If they are too large, the last are taken."""
    wanted, loaded = sorted(ids, reverse=True), list[Loaded]()
    for start in range(0, len(wanted), _PAGE):
        with store.snapshot():
            stored = store.queries.turns(wanted[start : start + _PAGE])
            answered = [id for id in sorted(stored, reverse=True) if stored[id].verdict.status != "failed"]
            for turn in store.history.load(answered):
                if max_blocks > 0 and not (turn.lacks_messages or turn.is_skimmed):
                    # The same first request again continues nothing.
                    loaded.append(
                        Loaded(stored[turn.id], turn if turn.layout.run.reply_count() else turn.but(parent=None))
                    )
                    max_blocks -= turn.layout.end
        if max_blocks <= 0:
            break
    return sorted(loaded, key=_in_time)


def traffic_of(
    store: Store, sample: Sequence[Loaded], fitted: Fitted = MappingProxyType({})
) -> tuple[Traffic, Traffic]:
    """The prompts for the usual endpoint, which a plan edits, and those for any other."""
    turns, now = _with_traits([turn for _, turn in sample], fitted), time.time()
    findings = [[found for found in stored.verdict.findings if not found.vendor] for stored, _ in sample]
    slips = {place_of(found) for listed in findings for found in listed if found.edit == "same_bytes"}
    with store.snapshot():
        _fetch_ahead(store, turns)
        bodies = bodies_of(
            turns, store.texts, slips, lambda name: is_ignored(Finding(cause="", section=name), store.ignore)
        )
    [(usual, _)] = Counter(_endpoint(turn) for turn in turns).most_common(1)
    own, others = Traffic(), Traffic()
    for (stored, _), turn, body, found in zip(sample, turns, bodies, findings, strict=True):
        price, fresh = price_of(turn, store.tables.prices, now), turn.layout.end - (stored.parent_end or 0)
        prompt = Prompt.of(
            turn, body, price=price, parent=turn.parent, fresh=body.in_last_blocks(fresh), findings=found
        )
        (own if _endpoint(turn) == usual else others)[turn.id] = prompt
    return own, others


def _with_traits(turns: list[Turn], fitted: Fitted) -> list[Turn]:
    """Turns that had one `Traits` get one again, since layouts are remembered by its identity."""
    kinds = {(id(turn.traits), turn.destination): turn.traits for turn in turns if fitted.get(turn.destination)}
    changed = {key: replace(traits, **fitted[key[1]]) for key, traits in kinds.items()}
    return [
        turn.but(traits=changed[key]) if (key := (id(turn.traits), turn.destination)) in changed else turn
        for turn in turns
    ]


def _endpoint(turn: Turn) -> tuple[str, str]:
    return turn.context.dialect, turn.traits.caching


def _fetch_ahead(store: Store, turns: Sequence[Turn]) -> None:
    """Under a clock each turn has its own system text, and a query for each would cost more than the simulation."""
    items = {item.key: sum(item.run.estimates) for item in _first_items(turns) if Role.SYSTEM in item.run.roles}
    keys = [key for key, tokens in zip(items, accumulate(items.values()), strict=True) if tokens <= _TOKENS_AHEAD]
    store.history.contents.fetch_ahead(keys)
    store.texts.pieces([item for turn in turns if turn.parent is None for item in turn.layout.messages[:_FIRST_ITEMS]])


def _first_items(turns: Sequence[Turn]) -> Iterator[Item]:
    return (item for turn in turns for field in turn.fields for item in field.items[:_FIRST_ITEMS])
