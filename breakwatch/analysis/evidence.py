"""What a finding rests on: the whole of its old and new text, and the line of source that wrote it."""

from typing import NamedTuple

from breakwatch.analysis.source.search import Line, Project, Surroundings
from breakwatch.analysis.store import Store
from breakwatch.analysis.workloads import Workload, template_of
from breakwatch.core.verdict import Finding
from breakwatch.detector import common_ends, worded
from breakwatch.storage import Scope, StoredTurn

_OF_A_TEMPLATE = ("out_of_order", "system_changed", "marker_misplaced", "no_marker")
_WITHOUT_SURROUNDINGS = (None, "removed", "truncated", "compacted", "cleared")


class Evidence(NamedTuple):
    finding: Finding
    old: str | None  # the whole text, or failing that the finding's excerpt
    new: str | None
    written_at: Line | None = None


def evidence_of(store: Store, stored: StoredTurn, project: Project | None = None) -> list[Evidence]:
    changes = store.changes_of(stored)
    texts = {(c.cause, c.pattern, c.section): (c.old, c.new) for c in reversed(changes) if c.old is not None}
    found = []
    for each in stored.verdict.findings:
        whole = texts.get((each.cause, each.pattern or "", each.section or ""))
        evidence = Evidence(worded(each), *(whole or (each.before, each.after)))
        if project and each.avoidable and (around := _surroundings(store, stored, evidence, is_whole=bool(whole))):
            evidence = evidence._replace(
                written_at=project.line_that_wrote(around, stored.verdict.origin, stored.library_frame)
            )
        found.append(evidence)
    return found


def template_written_at(workload: Workload, project: Project) -> Line | None:
    """Where the template's first fixed text starts."""
    parts = workload.template.parts if workload.template else []
    text = next((part.text for part in parts if part.is_fixed and part.text and part.place != "tools"), "")
    return project.line_that_wrote(
        Surroundings("", text), workload.provenance.origin, workload.provenance.library_frame
    )


def _surroundings(store: Store, stored: StoredTurn, evidence: Evidence, *, is_whole: bool) -> Surroundings | None:
    finding, old, new, _ = evidence
    shared = _shared_ends(old, new) if old and new and finding.pattern not in _WITHOUT_SURROUNDINGS else None
    is_in_template = stored.sibling and not is_whole and finding.cause in _OF_A_TEMPLATE
    if is_in_template and (outer := _in_template(store, stored)):
        inner = shared or Surroundings("", "")
        return Surroundings(outer.before + inner.before, f"{inner.after}\n{outer.after}")
    return shared


def _shared_ends(old: str, new: str) -> Surroundings:
    """Without the words that the change cuts through."""
    start, shared_end = common_ends(old, new)
    end = len(new) - shared_end
    while start and new[start - 1].isalnum():
        start -= 1
    while end < len(new) and new[end].isalnum():
        end += 1
    return Surroundings(new[:start], new[end:])


def _in_template(store: Store, stored: StoredTurn) -> Surroundings | None:
    """The fixed text on each side of the first that varies."""
    template = template_of(store.within(Scope()), stored.verdict.workload or "", stored.id)
    if template is None or template.opening.turn.id != stored.id:
        return None
    parts = [part for part in template.parts if part.place != "tools"]
    if (first := next((at for at, part in enumerate(parts) if not part.is_fixed), None)) is None:
        return None
    sides = parts[first - 1] if first else None, next((part for part in parts[first:] if part.is_fixed), None)
    before, after = (template.text_of(part.start, part.end) or "" if part else "" for part in sides)
    is_in_same_block = sides[0] is not None and sides[0].place == parts[first].place
    return Surroundings(before if is_in_same_block else f"{before}\n\n", after)
