"""The report as one file to send, in HTML, Markdown or JSON."""

import json
from datetime import UTC, datetime
from pathlib import PurePath

import jinja2

from breakwatch.analysis.report import Report
from breakwatch.analysis.store import Store
from breakwatch.analysis.timeline import column_of, turns_to_draw
from breakwatch.core import words
from breakwatch.present import bill, finding, plan, rows, workloads
from breakwatch.present import report as wording
from breakwatch.present.document import charts
from breakwatch.present.document.quoting import NOTICES as NOTICES
from breakwatch.present.document.quoting import Quoting
from breakwatch.present.style import GLYPHS, STATUS_GLYPHS

FORMS = ".html", ".md", ".json"
_COLUMNS = 16  # so many hashes fit across a printed page


def rendered(report: Report, store: Store, form: str) -> str:
    """`store` is the one that the report was made of. It says how much of the prompts' text may be quoted."""
    quoting = Quoting(report, store)
    if form == ".json":
        return json.dumps(rows.report_row(report, quoting.prose), indent=2) + "\n"
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    filters = words.dollars, words.counted, words.percent, words.compact, words.minute_of
    quoted = quoting.shown, quoting.prose, quoting.html, quoting.markdown, quoting.code, quoting.fenced
    environment.filters |= {function.__name__: function for function in (*filters, *quoted)}
    drawn = next((problem for problem in report.problems if problem.is_break and problem.examples), None)
    with store.snapshot():
        turns = turns_to_draw(store, drawn.workload, drawn.examples[0].turn, _COLUMNS) if drawn else []
        columns = [column_of(store, turn) for turn in turns]
    return environment.get_template(f"report{form}").render(
        **{module.__name__.rpartition(".")[2]: module for module in (bill, charts, finding, plan, workloads)},
        say=wording,
        report=report,
        totals=report.totals,
        quoting=quoting,
        drawn=drawn,
        columns=columns,
        filters=_filters(report),
        notice=NOTICES[store.quotes],
        after=f"{datetime.fromtimestamp(report.totals.last_at + 1, UTC):%Y-%m-%dT%H:%M:%SZ}",
        glyphs=GLYPHS | STATUS_GLYPHS,
    )


def _filters(report: Report) -> list[str]:
    scope = report.scope
    named = [(name, getattr(scope, name)) for name in ("service", "release", "workload", "conversation")]
    named.append(("project", scope.folder and PurePath(scope.folder).name))
    return [f"{name}={value}" for name, value in (*named, *(scope.tags or ())) if value is not None]
