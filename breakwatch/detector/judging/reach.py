"""How much of an earlier prompt a turn can read, if it parts from it at some place."""

from collections.abc import Iterator
from typing import NamedTuple

from breakwatch.detector.judging.bases.basis import Basis
from breakwatch.detector.judging.facts import Facts


class Reach(NamedTuple):
    facts: Facts
    basis: Basis
    now: float  # the time at which entries must be alive

    def up_to(self, position: int, estimate: int) -> int:
        """The place is in the earlier prompt: `estimate` tokens in, within the block that starts at `position`."""
        rules = self.facts.turn.rules
        if not self.basis.has_places:
            return self.facts.read
        if rules.caching != "prefix":
            return max(self._entries_up_to(position), default=0)
        tokens = self.basis.earlier.tokens(estimate)
        return tokens if tokens >= rules.minimum else 0

    def _entries_up_to(self, end: int) -> Iterator[int]:
        """The sizes of those that the turn's markers would find."""
        old, new = self.basis.earlier.layout, self.facts.turn.layout
        positions = {at - new.setup_end + old.setup_end for at in new.prefix.probes() if at > new.setup_end}
        positions.update(mark.position for mark in old.breakpoints if mark.position <= old.setup_end)
        positions &= set(range(min(end, old.end) + 1))
        entries = self.facts.history.entries([old.prefix.key(at) for at in sorted(positions)])
        yield from (entry.tokens for entry in entries.values() if entry.idle(self.now) <= entry.lifetime)
        # A fault that strikes on every turn has kept the older turns' entries apart. Undone, it would not have.
        for older in self.basis.line() if end > old.setup_end and not self.basis.is_opening else ():
            messages = older.layout.digests_of(older.layout.setup_end, older.layout.cached_end)
            at = old.setup_end + older.layout.cached_end - older.layout.setup_end
            if messages and at in positions and messages == old.digests_of(old.setup_end, at):
                is_alive = self.now - (older.time or self.now) <= older.layout.breakpoints[-1].lifetime
                yield older.cached if is_alive else 0
