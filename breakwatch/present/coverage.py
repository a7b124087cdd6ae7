"""Says what a report leaves out: other projects, and requests whose figures are missing."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from breakwatch.analysis.store import Store
from breakwatch.core.projects import current_project
from breakwatch.core.words import counted, visible
from breakwatch.storage import REVISION, Gap


def coverage_notes(store: Store) -> Iterator[str]:
    yield from filter(None, [projects_note(store), incompleteness(store.queries.gaps())])
    if store.database.revision_found not in (None, REVISION):
        yield "This store has an older format, so a copy was read. `breakwatch upgrade` saves that time."


def projects_note(store: Store) -> str | None:
    """None if the store holds no other project than the one that the user would expect."""
    project, folders = store.queries.scope.folder, store.queries.folders()
    if project and folders - {project}:
        return f"This covers only the project in {visible(project)}. --all-projects covers the whole store."
    if not project and (recorded := folders - {""}) and len(recorded | {current_project()} - {None}) > 1:
        return f"This covers the whole store, which holds the requests of {counted(len(recorded), 'project')}."
    return None


def incompleteness(gaps: Sequence[Gap]) -> str | None:
    if not (missing := [gap for gap in gaps if gap.lacks_figures]):
        return None
    whole_from = datetime.fromtimestamp(max(gap.last_at for gap in missing) + 60)
    reasons = "; ".join(gaps_of(missing))
    return f"The totals are incomplete: {reasons}. --since {whole_from:%Y-%m-%dT%H:%M} gives whole ones."


def without_text(turns: int) -> str:
    return f"The size cap has taken the text of {counted(turns, 'request')}, so a saving in those may be missed."


def gaps_of(gaps: Sequence[Gap]) -> list[str]:
    return [_gap(gap) for gap in gaps]


def _gap(gap: Gap) -> str:
    last, requests = f"{datetime.fromtimestamp(gap.last_at):%Y-%m-%d %H:%M}", counted(gap.requests, "request")
    if gap.kind == "interrupted":
        when = f"{'' if gap.requests == 1 else 'the last '}after {last}"
        return f"{counted(gap.requests, 'writer')} ended with work in hand ({when}), so some requests are missing"
    if gap.kind == "pruned":
        return f"{requests} pruned, up to {last}"
    return f"{requests} {'billed but not judged' if gap.kind == 'usage_only' else gap.kind}: {visible(gap.reason)}"
