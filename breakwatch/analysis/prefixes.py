"""The static prefixes in use, grouped by agent, with the sections that split one agent's prefix into several."""

from dataclasses import dataclass, field
from typing import NamedTuple

from breakwatch.analysis.column import named_pieces
from breakwatch.analysis.store import Store
from breakwatch.detector.compare import Change, Piece, setup_changes
from breakwatch.detector.patterns import volatile_in
from breakwatch.detector.turn import Turn
from breakwatch.storage.rows import PrefixRow

_MIN_SHARE = 0.6  # of the static text, for two prefixes to be one agent's
_MAX_COMPARED = 5


class Variant(NamedTuple):
    row: PrefixRow
    tokens: int
    turn: Turn
    pieces: dict[str, Piece]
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
class Agent:
    variants: list[Variant] = field(default_factory=list)  # the busiest first

    @property
    def turns(self) -> int:
        return sum(variant.row.turns for variant in self.variants)

    @property
    def splits(self) -> list[Split]:
        patterns = {change.section: change.pattern for variant in reversed(self.variants) for change in variant.changes}
        names = dict.fromkeys(name for variant in self.variants for name in variant.pieces)
        splits = []
        for name in names:
            versions = {
                variant.pieces[name].section.core if name in variant.pieces else None for variant in self.variants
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
        texts = [(name, piece.section.text) for name, piece in self.variants[0].pieces.items() if name not in split]
        return [Advice(name, *found) for name, text in texts if text and (found := volatile_in(text))]


def agents_of(store: Store, limit: int = 100) -> list[Agent]:
    """The busiest first."""
    agents: list[tuple[Agent, set[int]]] = []
    for row in store.queries.prefixes(limit):
        with store.snapshot():
            if (turn := store.archive.turn(row.last_turn)) is None:
                continue
            pieces = {
                name: piece
                for name, piece in named_pieces(turn.layout, store.archive).items()
                if piece.zone == "static"
            }
            variant = Variant(row, turn.tokens(_weight(pieces)), turn, pieces, [])
            traits = {trait for piece in pieces.values() for trait in (piece.section.core, *piece.slot.block.sketch)}
            related = [
                (len(traits & known), agent) for agent, known in agents if agent.variants[0].row.model == row.model
            ]
            for shared, agent in sorted(related, key=lambda pair: -pair[0])[:_MAX_COMPARED]:
                if shared and (changes := _changes_if_alike(store, agent.variants[0], variant)) is not None:
                    agent.variants.append(variant._replace(changes=changes))
                    break
            else:
                agents.append((Agent([variant]), traits))
    return sorted((agent for agent, _ in agents), key=lambda agent: -agent.turns)


def _weight(pieces: dict[str, Piece]) -> int:
    return sum(piece.section.weight for piece in pieces.values())


def _changes_if_alike(store: Store, first: Variant, other: Variant) -> list[Change] | None:
    changes = setup_changes(first.turn.layout, other.turn.layout, store.archive.sections)
    changes = [change for change in changes if change.zone == "static"]
    weight = max(_weight(first.pieces), _weight(other.pieces))
    return changes if sum(change.weight for change in changes) <= weight * (1 - _MIN_SHARE) else None
