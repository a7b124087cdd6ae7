"""Which workload of one store is which of another.

An id that was not given by a tag depends on the template's text and on the order of the requests. So two stores may
give one job two ids, or two jobs one id, and workloads are paired by their fixed text, in whatever order it stands.
"""

from collections.abc import Iterable
from itertools import product

from breakwatch.analysis.workloads import Template, Workload

_MIN_SHARE = 0.5  # of a template, as within one store
_MIN_GROWN_TOKENS = 128  # a shorter template inside a much longer one may be boilerplate


def earlier_ids(before: Iterable[Workload], after: Iterable[Workload]) -> dict[str, str]:
    """From a later workload's id to its earlier one. The most alike are paired first, and each only once."""
    pairs = [(_likeness(old, new), old.id == new.id, old.id, new.id) for old, new in product(before, after)]
    found: dict[str, str] = {}
    for likeness, _, old, new in sorted(pairs, reverse=True):
        if likeness and new not in found and old not in found.values():
            found[new] = old
    return found


def _likeness(old: Workload, new: Workload) -> float:
    """From 0, for two jobs, to 1."""
    is_tagged = old.provenance.workload_tag and new.provenance.workload_tag
    if is_tagged or old.template is None or new.template is None:
        return float(old.id == new.id)
    (old_kept, old_size), (new_kept, new_size) = _kept(old.template, new.template), _kept(new.template, old.template)
    if not (old_size and new_size):
        return float(old.id == new.id)
    low, high = sorted((old_kept / old_size, new_kept / new_size))
    has_grown = high >= _MIN_SHARE and min(old_kept, new_kept) >= _MIN_GROWN_TOKENS
    has_same_setup = bool(old.template.opening.setup) and old.template.opening.setup == new.template.opening.setup
    # With one opening, the payload cannot be told from the template.
    is_lone_twin = has_same_setup and old.id == new.id and min(old.template.requests, new.template.requests) == 1
    return (low + high) / 2 if low >= _MIN_SHARE or has_grown or is_lone_twin else 0


def _kept(template: Template, other: Template) -> tuple[float, float]:
    """The tokens of its fixed text that the other has, and all the tokens of its fixed text."""
    opening = template.opening
    fixed = frozenset(
        piece for part in template.parts if part.is_fixed for piece in opening.hashes[part.start : part.end]
    )
    return opening.size_of(fixed & other.opening.all), opening.size_of(fixed)
