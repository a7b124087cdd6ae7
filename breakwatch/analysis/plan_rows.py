"""A plan, and what `whatif` found, as the rows of `--json`. Their keys are a promise."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from breakwatch.analysis.advising import Advised
from breakwatch.analysis.money import rounded
from breakwatch.analysis.plans import Plan, PlanStep, saved_by
from breakwatch.analysis.whatif import Outlook, Saving

Row = dict[str, Any]

_OF_SAVING = "remedy", "saved_tokens", "saved_usd", "saved_tokens_low", "saved_usd_low"


def plan_rows(plan: Plan) -> list[Row]:
    return [_step_row(step, plan.monthly(step.saved_usd)) for step in plan.steps]


def _step_row(step: PlanStep, monthly_usd: float | None) -> Row:
    return {
        **_saved(step.remedy, step.saved_tokens, step.saved_usd, step.certainty),
        "section": step.section,
        "title": step.title,
        "fix": step.fix,
        "evidence": step.evidence,
        "markers": msgspec.to_builtins(step.markers),
        "markers_today": msgspec.to_builtins(step.markers_today),
        "monthly_usd": rounded(monthly_usd),
    }


def _saved(remedy: str | None, tokens: int, usd: float | None, certainty: float) -> Row:
    values = remedy, tokens, rounded(usd), round(tokens * certainty), rounded(usd and usd * certainty)
    return dict(zip(_OF_SAVING, values, strict=True))


def saving_row(saving: Saving | None) -> Row:
    if saving is None:
        return dict.fromkeys(_OF_SAVING)
    saved, name = saving.saved, saving.remedy.name if saving.remedy else None
    return _saved(name, saved.unread, saved.usd if saving.is_priced else None, saving.certainty if saving.helps else 1)


def outlook_rows(outlook: Outlook, steps: Sequence[Advised]) -> list[Row]:
    """The plans' steps and then the other remedies. What is true of the whole replay is repeated on each line."""
    together, fidelity = saving_row(outlook.together), outlook.fidelity
    if outlook.together is None:
        usd = saved_by(outlook.plans.values())
        together = _saved(None, sum(each.step.saved_tokens for each in steps), usd or None, 1)
    whole = {
        "turns": outlook.turns,
        "replay_error": fidelity.error and round(fidelity.error, 6),
        "replay_absolute_error": fidelity.absolute_error and round(fidelity.absolute_error, 6),
        "together_saved_tokens": together["saved_tokens"],
        "together_saved_usd": together["saved_usd"],
    }
    return [{**row, **whole} for row in (*_planned(outlook, steps), *map(_tried, outlook.savings))]


def _planned(outlook: Outlook, steps: Sequence[Advised]) -> Iterator[Row]:
    tokens, usd = outlook.totals.input - outlook.totals.read, outlook.totals.input_usd
    for workload, step, monthly_usd, *_ in steps:
        before = _bill("before", tokens, usd)
        tokens, usd = tokens - step.saved_tokens, usd - (step.saved_usd or 0)
        yield {
            **_step_row(step, monthly_usd),
            **before,
            **_bill("after", tokens, usd),
            "workload": workload.id,
        }


def _tried(saving: Saving) -> Row:
    return {
        **saving_row(saving),
        "section": saving.remedy and saving.remedy.section,
        **dict.fromkeys(("title", "fix", "evidence", "markers", "markers_today", "monthly_usd")),
        **_bill("before", saving.before.unread, saving.before.usd),
        **_bill("after", saving.after.unread, saving.after.usd),
        "workload": None,
    }


def _bill(name: str, tokens: int, usd: float) -> Row:
    return {f"{name}_tokens": tokens, f"{name}_usd": rounded(usd or None)}
