"""Fits each endpoint's traits to the traffic that the plans rest on, and leaves the result for recording."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from breakwatch import storage
from breakwatch.analysis.planning.sampling import Sample, samples_of, traffic_of
from breakwatch.analysis.store import Progress, Store, no_progress
from breakwatch.detector import Fit, Traffic, by_figures_alone, fits_of, fitted_fields, price_of
from breakwatch.storage import StoreError, Totals

_OTHER_TURNS = 1000  # of those that no plan rests on


def fits_in(store: Store, progress: Progress = no_progress) -> list[Fit]:
    """For each endpoint in scope, the busiest first."""
    totals = store.workloads
    samples = samples_of(store, totals, lambda done, total: progress(done, total and 2 * total))
    traffics = [traffic_of(store, sample.turns) for sample in samples]
    return learn(
        store, totals, samples, traffics, lambda done, total: progress((total or 0) + done, total and 2 * total)
    )


def learn(
    store: Store,
    totals: Mapping[str, Totals],
    samples: Sequence[Sample],
    traffics: Sequence[tuple[Traffic, Traffic]],
    progress: Progress,
) -> list[Fit]:
    figures = {stored.id: stored.verdict.tokens.read for sample in samples for stored, _ in sample.turns}
    prompts = {number: prompt for own, others in traffics for number, prompt in (own | others).items()}
    if unsampled := totals.keys() - {workload for sample in samples for workload in sample.workloads}:
        _add_by_figures(store, unsampled, prompts, figures)
    reads = {at: read for at, read in figures.items() if read is not None and not prompts[at].turn.usage.summed}
    fits = fits_of(prompts.values(), reads, progress)
    if not any(store.queries.scope._replace(folder=None)):  # a part of the store may be out of date
        with suppress(StoreError):
            storage.keep_fit(store.database, store.tables.signature, fitted_fields(fits))
    return fits


def _add_by_figures(store: Store, workloads: set[str], prompts: Traffic, figures: dict[int, int | None]) -> None:
    """The latest turns of these workloads, such as a coding agent's, whose prompts are not seen or not cut."""
    with store.snapshot():
        latest = store.queries.latest(_OTHER_TURNS)
        verdicts = {stored.id: stored.verdict for stored in latest if (stored.verdict.workload or "") in workloads}
        for turn in store.history.load([at for at, verdict in verdicts.items() if verdict.status != "failed"]):
            price, verdict = price_of(turn, store.tables.prices, time.time()), verdicts[turn.id]
            parent = prompts.get(turn.parent or 0)
            prompts[turn.id] = by_figures_alone(turn, parent, price=price, findings=verdict.findings)
            figures[turn.id] = verdict.tokens.read
