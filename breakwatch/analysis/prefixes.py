"""The static prefixes in use, by workload, with the sections that split one workload's prefix into several."""

from dataclasses import dataclass, field
from typing import NamedTuple

from breakwatch.analysis.store import Store
from breakwatch.analysis.timeline import named_sections
from breakwatch.analysis.workloads import name_of
from breakwatch.detector import Change, PlacedSection, Turn, setup_changes, volatile_in
from breakwatch.storage import PrefixRow


class Variant(NamedTuple):
    row: PrefixRow
    tokens: int
    turn: Turn
    sections: dict[str, PlacedSection]
    changes: list[Change]  # from the workload's busiest variant


class Split(NamedTuple):
    section: str
    pattern: str
    versions: int  # being absent counts as one


class Advice(NamedTuple):
    section: str
    pattern: str
    text: str


@dataclass(slots=True)
class PrefixGroup:
    name: str  # of the workload
    variants: list[Variant] = field(default_factory=list)  # the busiest first

    @property
    def turns(self) -> int:
        return sum(variant.row.turns for variant in self.variants)

    @property
    def splits(self) -> list[Split]:
        patterns = {change.section: change.pattern for variant in reversed(self.variants) for change in variant.changes}
        names = dict.fromkeys(name for variant in self.variants for name in variant.sections)
        splits = []
        for name in names:
            versions = {
                variant.sections[name].section.trimmed if name in variant.sections else None
                for variant in self.variants
            }
            if len(versions) > 1:
                splits.append(Split(name, "added" if None in versions else patterns.get(name, "edited"), len(versions)))
        split = {each.section for each in splits}
        # What is left differs in order or in blanks alone.
        others = [(name, pattern) for name, pattern in patterns.items() if name not in split]
        return splits + [Split(name, pattern, self._versions(name, pattern)) for name, pattern in others]

    def _versions(self, section: str, pattern: str) -> int:
        return 1 + len(
            {c.new for v in self.variants for c in v.changes if (c.section, c.pattern) == (section, pattern)}
        )

    @property
    def advice(self) -> list[Advice]:
        """Clocks and ids in the static zone that have not split it yet. They may be harmless, so this is no finding."""
        split = {each.section for each in self.splits}
        texts = [(name, placed.section.text) for name, placed in self.variants[0].sections.items() if name not in split]
        return [Advice(name, *found) for name, text in texts if text and (found := volatile_in(text))]


def prefix_groups_of(store: Store, limit: int = 100) -> list[PrefixGroup]:
    """The busiest first. Each model has a cache of its own, so a workload that uses two has two groups."""
    groups: dict[tuple[str, str], PrefixGroup] = {}
    for row in store.queries.prefixes(limit):
        with store.snapshot():
            if (turn := store.history.turn(row.last_turn)) is None or not row.static_hash:
                continue
            sections = {
                name: placed
                for name, placed in named_sections(turn.layout, store.sections).items()
                if placed.zone == "static"
            }
            if (group := groups.get((row.workload, row.model))) is None:
                group = groups[row.workload, row.model] = PrefixGroup(name_of(store, row.workload))
            busiest = group.variants[0].turn if group.variants else turn
            changes = [
                each for each in setup_changes(busiest.layout, turn.layout, store.sections) if each.zone == "static"
            ]
            group.variants.append(Variant(row, turn.tokens(_estimate(sections)), turn, sections, changes))
    return sorted(groups.values(), key=lambda group: -group.turns)


def _estimate(sections: dict[str, PlacedSection]) -> int:
    return sum(placed.section.estimate for placed in sections.values())
