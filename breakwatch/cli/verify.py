"""`verify`."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from breakwatch.cli import common
from breakwatch.core.addresses import base_url
from breakwatch.core.words import visible, wait

if TYPE_CHECKING:
    from breakwatch.analysis.store import Store
    from breakwatch.experiments.plans import Allowance, Experiment
    from breakwatch.experiments.sending import Outgoing, Sender

_REFUTED, _FAILED, _INTERRUPTED = 1, 2, 130
_PROGRESS_SECONDS = 3


def _positive(value: str) -> float:
    if not 0 < float(value) < math.inf:
        raise click.BadParameter("it must be a number above 0.")
    return float(value)


def _name(value: str) -> str:
    if not (value.strip() and value.isprintable()):  # an unset variable must not make it send the recorded prompts
        raise click.BadParameter("it must be a model's name.")
    return value


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--upstream", required=True, metavar="URL", help="The base URL to send to. Nothing goes anywhere else.")
@click.option("--max-usd", type=_positive, metavar="N", help="The most to spend, with cache writes and output.")
@click.option("--max-tokens", type=click.IntRange(1), help="The same in tokens. A model with no price needs it.")
@click.option(
    "--model", type=_name, metavar="NAME", help="Try no plan, but measure how this model caches, with filler text."
)
@click.option("--requests", "length", type=click.IntRange(2, 200), default=10, show_default=True, help="In each run.")
@click.option("--wait", "seconds", type=common.length, metavar="TIME", help="Allow pauses this long in all, as 30m.")
@click.option("--timeout", type=_positive, default="120", metavar="SECONDS", show_default=True, help="For an answer.")
@click.option("--yes", is_flag=True, help="Send without asking.")
@common.db_option
@common.scope_options
@click.option(
    "--dialect",
    type=common.DIALECT_CHOICE,
    help="The API for --model, if its name does not tell. Otherwise, the format of lines that have no URL.",
)
@common.rules_option
@common.json_option
def verify(
    files: tuple[str, ...],
    upstream: str,
    max_usd: float | None,
    max_tokens: int | None,
    model: str | None,
    length: int,
    seconds: float | None,
    timeout: float,
    yes: bool,
    db: str | None,
    dialect: str | None,
    rules: str | None,
    as_json: bool,
    **scope: Any,
) -> None:
    """Try the plan on your own endpoint, or measure how it caches. This spends money.

    It sends a few recorded requests as they were and then as mended, and compares the saving with the promise. The key
    comes from the provider's usual variable, such as ANTHROPIC_API_KEY. It shows what it will send before it does.
    """
    from breakwatch.cli.recordings import Recordings
    from breakwatch.experiments.plans import Allowance
    from breakwatch.experiments.sending import Sender, Unsendable

    if max_usd is None and max_tokens is None:
        raise click.UsageError("Give a limit with --max-usd, or with --max-tokens for a model that has no price.")
    if model and files:
        raise click.UsageError("Give files or --model, not both.")
    try:
        upstream = base_url(upstream)
    except ValueError as error:
        raise common.BadInput(f"--upstream {error}") from None
    allowance = Allowance(max_usd, max_tokens, seconds or 0)
    try:
        sender = Sender(upstream, common.settings_with(rules=rules).rules, timeout)
        if model:
            sys.exit(_measure(sender, model, dialect, allowance, yes=yes, as_json=as_json))
        recordings = Recordings(dialect)
        store = recordings.store_of(files, db, rules, scope)
        recordings.exit_if_bad()
        sys.exit(_try_plans(sender, store, allowance, length, yes=yes, as_json=as_json))
    except Unsendable as error:
        raise common.BadInput(f"nothing was sent: {error}.") from None
    except (KeyboardInterrupt, click.Abort):  # click would exit with 1, which says that a plan is refuted
        click.echo("\nbreakwatch: interrupted.", err=True)
        sys.exit(_INTERRUPTED)


def _measure(
    sender: "Sender", model: str, dialect: str | None, allowance: "Allowance", *, yes: bool, as_json: bool
) -> int:
    from breakwatch.analysis.rows import cache_rows
    from breakwatch.experiments.probes import probes_for
    from breakwatch.experiments.sending import Unsendable
    from breakwatch.present.caches import caches_text
    from breakwatch.providers.calling import usual_dialect

    requests = probes_for(sender, model, dialect or usual_dialect(model))
    if objection := allowance.objection_to(requests):
        raise Unsendable(objection)
    sender.limit = allowance.limit_for(requests)
    status = _send_if_agreed(sender, requests, (), lambda: sender.send(requests), yes=yes)
    fits, _ = sender.fits_of(requests)
    if as_json:
        common.print_json(cache_rows(fits))
    elif fits:
        common.show(caches_text(fits, 0))
    _say_what_was_spent(sender, requests)
    return status


def _try_plans(
    sender: "Sender", store: "Store", allowance: "Allowance", length: int, *, yes: bool, as_json: bool
) -> int:
    from breakwatch.experiments.plans import experiments_for, send_all
    from breakwatch.experiments.results import result_of, result_row
    from breakwatch.present.experiments import result_text

    common.note_emptied(store)
    common.require_text(store, "send")
    with common.progress("replaying") as advance:
        experiments = experiments_for(store, sender, allowance, length, advance)
    if not experiments:
        click.echo(
            "No workload has a plan that can be tried. `verify --model MODEL` tests the endpoint itself.", err=True
        )
        return 0
    if requests := [request for experiment in experiments for request in experiment.requests]:
        sender.limit = allowance.limit_for(requests)
        status = _send_if_agreed(sender, requests, experiments, lambda: send_all(experiments, sender), yes=yes)
    else:
        status = _FAILED if any(experiment.refusal for experiment in experiments) else 0
    results = [result_of(experiment, sender) for experiment in experiments]
    if as_json:
        common.print_json(map(result_row, results))
        for result in (result for result in results if result.experiment.refusal or result.experiment.rejection):
            common.BadInput(result.reason).show()
    else:
        common.show(*map(result_text, results))
    _say_what_was_spent(sender, requests)
    if any(result.outcome == "refuted" for result in results):
        return _REFUTED
    return status or (_FAILED if any(experiment.rejection for experiment in experiments) else 0)


def _send_if_agreed(
    sender: "Sender",
    requests: "Sequence[Outgoing]",
    experiments: "Sequence[Experiment]",
    send: Callable[[], None],
    *,
    yes: bool,
) -> int:
    """Shows what will be sent and asks. It gives the exit status, since what was measured is shown after a stop too."""
    from breakwatch.experiments.sending import Stopped, Unsendable
    from breakwatch.present.experiments import amount, preview_lines

    click.echo("\n".join(map(visible, preview_lines(sender, requests, experiments))), err=True)
    if not (yes or sys.stdin.isatty()):
        raise Unsendable("there is no terminal to ask on, so add --yes")
    if not (yes or click.confirm("Send them?", err=True)):
        raise Unsendable("you said no")
    click.echo(err=True)
    said_at = time.monotonic()

    def show_progress(pause: float) -> None:
        nonlocal said_at
        if max(pause, time.monotonic() - said_at) > _PROGRESS_SECONDS:
            done, said_at = sum(bool(request.turn) for request in requests), time.monotonic()
            waiting = f" Waiting for {wait(pause)}." * (pause > _PROGRESS_SECONDS)
            click.echo(f"{done} of {len(requests)} answered, for {amount(sender.spent, requests)}.{waiting}", err=True)

    sender.on_progress = show_progress
    try:
        send()
    except Stopped as error:
        common.BadInput(f"stopped: {error}.").show()
        return _FAILED
    except KeyboardInterrupt:
        click.echo("\nbreakwatch: interrupted, so no more is sent.", err=True)
        return _INTERRUPTED
    return 0


def _say_what_was_spent(sender: "Sender", requests: "Sequence[Outgoing]") -> None:
    from breakwatch.present.experiments import amount

    if sender.spent.tokens:
        click.echo(f"Spent {amount(sender.spent, requests)}.", err=True)
