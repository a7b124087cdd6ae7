"""Finds how a request rewrote the history that its parent had sent."""

from collections.abc import Iterator

from breakwatch.detector import compare
from breakwatch.detector.blocks import DIGEST_BYTES, Kind, Role
from breakwatch.detector.compare import MAX_CHANGES, Change, Piece, Sections, pieces_of
from breakwatch.detector.layout import Layout

_CAUSE = "history_changed"
_MIN_SUMMARY_TOKENS = 20  # anything shorter is a note that messages were left out


def shared_history(old: Layout, new: Layout) -> int:
    """How many blocks the two histories share from their start."""
    a, b = old.digests_of(old.setup_end, old.end), new.digests_of(new.setup_end, new.end)
    if b.startswith(a):
        return len(a) // DIGEST_BYTES
    low, high = 0, min(len(a), len(b)) // DIGEST_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[: middle * DIGEST_BYTES] == b[: middle * DIGEST_BYTES] else (low, middle - 1)
    return low


class Rewrite:
    """Compares `old` up to `reach` with `new` up to `horizon`, the point at which the parent's reply begins."""

    def __init__(self, old: Layout, new: Layout, reach: int, horizon: int, sections: Sections) -> None:
        self._old, self._new, self._reach, self._horizon, self._sections = old, new, reach, horizon, sections

    def changes(self, *, strips_thinking: bool = False) -> list[Change]:
        old, new = self._old, self._new
        shared = shared_history(old, new)
        if old.setup_end + shared >= self._reach:
            return []
        was, now = list(range(old.setup_end + shared, old.end)), list(range(new.setup_end + shared, self._horizon))
        if strips_thinking:
            # The server drops these blocks whether or not the client does.
            cut = old.end if new.last_ask >= self._horizon else old.last_ask
            was = [at for at in was if at >= cut or old.kinds[at] != Kind.THINKING]
            now = [at for at in now if at >= new.last_ask or new.kinds[at] != Kind.THINKING]
        before, after = [old.digests_of(at, at + 1) for at in was], [new.digests_of(at, at + 1) for at in now]
        if before == after:
            return []
        if old.assistant_turns() > new.assistant_turns(0, self._horizon):
            return [self._turns_dropped(was, now, set(before), set(after))]
        if sorted(before) == sorted(after):
            found = [self._whole("reordered", new, now[0], was[0])]
        else:
            found = list(self._edits(was, now, before, after))
        return [change for change in found if change.position < self._reach]

    def _pieces(self, layout: Layout, position: int) -> list[Piece]:
        return pieces_of(layout, position, self._sections)

    def _whole(self, pattern: str, layout: Layout, at: int, position: int) -> Change:
        """A change to the whole block at `at` in `layout`, which affects the old prompt from `position`."""
        pieces = self._pieces(layout, at)
        change = compare.whole(_CAUSE, pattern, pieces[0], position, self._old.totals[position])
        change.weight = pieces[0].slot.block.weight
        if change.old is not None:
            text = "".join(piece.section.text or "" for piece in pieces if piece.section.start >= 0)
            is_gone = layout is self._old
            change.old, change.new = (text, "") if is_gone else ("", text)
        return change

    def _turns_dropped(self, was: list[int], now: list[int], before: set[bytes], after: set[bytes]) -> Change:
        old, new = self._old, self._new
        summary = next((at for at in now if self._is_summary(at, was[0], before)), None)
        if summary is not None:
            change = self._whole("compacted", new, summary, was[0])
        else:
            from_start = old.assistant_turns(0, was[0]) <= 1  # a window may keep the opening exchange
            change = self._whole("truncated" if from_start else "removed", old, was[0], was[0])
        change.section, change.offset = "messages", None
        change.weight = sum(
            old.totals[at + 1] - old.totals[at] for at in was if old.digests_of(at, at + 1) not in after
        )
        return change

    def _is_summary(self, at: int, first_changed: int, before: set[bytes]) -> bool:
        new = self._new
        if new.kinds[at] == Kind.COMPACTION:
            return new.digests_of(at, at + 1) not in before
        weight = new.totals[at + 1] - new.totals[at]
        if new.kinds[at] != Kind.TEXT or weight < _MIN_SUMMARY_TOKENS or new.digests_of(at, at + 1) in before:
            return False
        # An opening message whose clock moved on is no summary, but one that a summary was added to is.
        edits = self._block_changes(first_changed, at)
        return sum(change.weight for change in edits if change.pattern in ("edited", "added")) >= _MIN_SUMMARY_TOKENS

    def _edits(self, was: list[int], now: list[int], before: list[bytes], after: list[bytes]) -> Iterator[Change]:
        old, new = self._old, self._new
        budget = MAX_CHANGES
        later = {new.digests_of(at, at + 1) for at in range(self._horizon, new.end)}
        later |= set(after)
        for old_indexes, new_indexes in compare.hunks(before, after):
            olds, news = [was[index] for index in old_indexes], [now[index] for index in new_indexes]
            place = was[old_indexes.start] if old_indexes.start < len(was) else old.end
            while (olds or news) and (budget := budget - 1) >= 0:
                if olds and news and self._correspond(olds, news):
                    yield from self._block_changes(olds.pop(0), news.pop(0))
                elif olds and len(olds) >= len(news):
                    at = olds.pop(0)
                    is_moved = old.digests_of(at, at + 1) in later and old.roles[at] != Role.ASSISTANT
                    yield self._whole("moved" if is_moved else "removed", old, at, at)
                else:
                    yield self._whole("added", new, news.pop(0), place)

    def _correspond(self, olds: list[int], news: list[int]) -> bool:
        """Whether the first of each are one block in two versions."""
        a, b = self._old.slot(olds[0]).block, self._new.slot(news[0]).block
        if a.role != b.role:
            return False
        if len(olds) == len(news):
            return True
        edits = self._block_changes(olds[0], news[0]) if a.kind == b.kind else []
        return bool(edits) and (a.kind != Kind.TEXT or sum(change.weight for change in edits) < a.weight / 2)

    def _block_changes(self, was: int, now: int) -> list[Change]:
        before, after = self._pieces(self._old, was), self._pieces(self._new, now)
        changes = compare.section_changes(_CAUSE, before, after, was, self._old.totals[was + 1])
        a, b = before[0].slot.block, after[0].slot.block
        if a.kind != b.kind and a.weight > b.weight * 2:  # such as a note in place of a screenshot
            changes[0].pattern = "cleared"
            return changes[:1]
        return changes
