"""The static prefixes in use, grouped by agent, with the sections that split one agent's prefix into several."""

from dataclasses import dataclass, field
from typing import NamedTuple

from breakwatch.analysis.column import named_sections
from breakwatch.analysis.store import Store
from breakwatch.detector import Change, PlacedSection, Turn, setup_changes, volatile_in
from breakwatch.storage import PrefixRow

_MIN_SHARE = 0.6  # of the static text, for two prefixes to be one agent's
_MAX_COMPARED = 5


class Variant(NamedTuple):
    row: PrefixRow
    tokens: int
    turn: Turn
    sections: dict[str, PlacedSection]
    changes: list[Change]  # from the agent's busiest variant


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
    """The busiest first."""
    groups: list[tuple[PrefixGroup, set[int]]] = []
    for row in store.queries.prefixes(limit):
        with store.snapshot():
            if (turn := store.history.turn(row.last_turn)) is None:
                continue
            sections = {
                name: placed
                for name, placed in named_sections(turn.layout, store.sections).items()
                if placed.zone == "static"
            }
            variant = Variant(row, turn.tokens(_estimate(sections)), turn, sections, [])
            traits = {
                trait
                for placed in sections.values()
                for trait in (placed.section.trimmed, *placed.placed.block.end_hashes)
            }
            related = [
                (len(traits & known), group) for group, known in groups if group.variants[0].row.model == row.model
            ]
            for shared, group in sorted(related, key=lambda pair: -pair[0])[:_MAX_COMPARED]:
                if shared and (changes := _changes_if_alike(store, group.variants[0], variant)) is not None:
                    group.variants.append(variant._replace(changes=changes))
                    break
            else:
                groups.append((PrefixGroup([variant]), traits))
    return sorted((group for group, _ in groups), key=lambda group: -group.turns)


def _estimate(sections: dict[str, PlacedSection]) -> int:
    return sum(placed.section.estimate for placed in sections.values())


def _changes_if_alike(store: Store, first: Variant, other: Variant) -> list[Change] | None:
    changes = setup_changes(first.turn.layout, other.turn.layout, store.sections)
    changes = [change for change in changes if change.zone == "static"]
    estimate = max(_estimate(first.sections), _estimate(other.sections))
    return changes if sum(change.estimate for change in changes) <= estimate * (1 - _MIN_SHARE) else None
