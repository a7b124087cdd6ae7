"""`verify`."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from breakwatch.analysis.store import Store
from breakwatch.cli import common
from breakwatch.cli.recordings import Recordings
from breakwatch.core.addresses import base_url
from breakwatch.core.words import visible, wait
from breakwatch.experiments.plans import Experiment, experiments_for, send_all
from breakwatch.experiments.probes import probes_for
from breakwatch.experiments.results import result_of
from breakwatch.experiments.sending import Sender, Stopped
from breakwatch.experiments.spending import Allowance, Outgoing
from breakwatch.experiments.target import Target, Unsendable
from breakwatch.present.caches import caches_text
from breakwatch.present.experiments import preview_lines, result_row, result_text, spent_on
from breakwatch.present.rows import cache_rows
from breakwatch.providers.calling import usual_dialect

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
    if max_usd is None and max_tokens is None:
        raise click.UsageError("Give a limit with --max-usd, or with --max-tokens for a model that has no price.")
    if model and files:
        raise click.UsageError("Give files or --model, not both.")
    try:
        upstream = base_url(upstream)
    except ValueError as error:
        raise common.BadInput(f"--upstream {error}") from None
    try:
        target = Target(upstream, common.settings_with(rules=rules).rules)
        session = _Session(target, Allowance(max_usd, max_tokens, seconds or 0), timeout, yes, as_json)
        if model:
            sys.exit(session.measure(model, dialect))
        recordings = Recordings(dialect)
        store = recordings.store_of(files, db, rules, scope)
        recordings.exit_if_bad()
        sys.exit(session.try_plans(store, length))
    except Unsendable as error:
        raise common.BadInput(f"nothing was sent: {error}.") from None
    except (KeyboardInterrupt, click.Abort):  # click would exit with 1, which says that a plan is refuted
        click.echo("\nbreakwatch: interrupted.", err=True)
        sys.exit(_INTERRUPTED)


class _Session(NamedTuple):
    """The options that both kinds of experiment take. Each method gives the exit status."""

    target: Target
    allowance: Allowance
    timeout: float
    is_agreed: bool
    as_json: bool

    def measure(self, model: str, dialect: str | None) -> int:
        requests = probes_for(self.target, model, dialect or usual_dialect(model))
        if objection := self.allowance.objection_to(requests):
            raise Unsendable(objection)
        status = self._send(requests, ())
        fits, _ = self.target.fits_of(requests)
        if self.as_json:
            common.print_json(cache_rows(fits))
        elif fits:
            common.show(caches_text(fits, 0))
        _say_what_was_spent(requests)
        return status

    def try_plans(self, store: Store, length: int) -> int:
        common.note_emptied(store)
        common.require_text(store, "send")
        with common.progress("replaying") as advance:
            experiments = experiments_for(store, self.target, self.allowance, length, advance)
        if not experiments:
            click.echo("No workload has a plan that can be tried. `verify --model` tests the endpoint.", err=True)
            return 0
        if requests := [request for experiment in experiments for request in experiment.requests]:
            status = self._send(requests, experiments)
        else:
            status = _FAILED if any(experiment.refusal for experiment in experiments) else 0
        results = [result_of(experiment, self.target) for experiment in experiments]
        if self.as_json:
            common.print_json(map(result_row, results))
            for result in (result for result in results if result.experiment.refusal or result.experiment.rejection):
                common.BadInput(result.reason).show()
        else:
            common.show(*map(result_text, results))
        _say_what_was_spent(requests)
        if any(result.outcome == "refuted" for result in results):
            return _REFUTED
        return status or (_FAILED if any(experiment.rejection for experiment in experiments) else 0)

    def _send(self, requests: Sequence[Outgoing], experiments: Sequence[Experiment]) -> int:
        """It shows what will be sent, and asks. A stop raises nothing, since what was measured is still to be shown."""
        sender = Sender(self.target, self.allowance.limit_for(requests), self.timeout, _progress_of(requests))
        click.echo("\n".join(map(visible, preview_lines(sender, requests, experiments))), err=True)
        if not (self.is_agreed or sys.stdin.isatty()):
            raise Unsendable("there is no terminal to ask on, so add --yes")
        if not (self.is_agreed or click.confirm("Send them?", err=True)):
            raise Unsendable("you said no")
        click.echo(err=True)
        try:
            if experiments:
                send_all(experiments, sender)
            else:
                sender.send(requests)
        except Stopped as error:
            common.BadInput(f"stopped: {error}.").show()
            return _FAILED
        except KeyboardInterrupt:
            click.echo("\nbreakwatch: interrupted, so no more is sent.", err=True)
            return _INTERRUPTED
        return 0


def _progress_of(requests: Sequence[Outgoing]) -> Callable[[float], None]:
    """Lines and not a bar, since a run with pauses may take an hour in a CI job's log."""
    said_at: float | None = None

    def show(pause: float) -> None:
        nonlocal said_at
        said_at = said_at or time.monotonic()
        if max(pause, time.monotonic() - said_at) > _PROGRESS_SECONDS:
            done, said_at = sum(bool(request.turn) for request in requests), time.monotonic()
            waiting = f" Waiting for {wait(pause)}." * (pause > _PROGRESS_SECONDS)
            click.echo(f"{done} of {len(requests)} answered, for {spent_on(requests)}.{waiting}", err=True)

    return show


def _say_what_was_spent(requests: Sequence[Outgoing]) -> None:
    if any(request.spent.tokens for request in requests):
        click.echo(f"Spent {spent_on(requests)}.", err=True)
