"""The changes to the tools and the system text."""

from dataclasses import replace

from breakwatch.detector.prompts.diff.changes import MAX_CHANGES, Change, edit, section_changes, sections_at, tool_name
from breakwatch.detector.prompts.parse.layout import Layout
from breakwatch.detector.prompts.parse.names import veiled
from breakwatch.detector.prompts.parse.sections import Sections
from breakwatch.providers import Role


def setup_changes(old: Layout, new: Layout, sections: Sections) -> list[Change]:
    """In cache order."""
    if old.digests_of(0, old.setup_end) == new.digests_of(0, new.setup_end):
        return []
    changes = [*_ToolDiff(old, new, sections).changes(), *_system_changes(old, new, sections)]
    return sorted(changes, key=lambda change: change.estimate_before)


def _positions(layout: Layout, role: str) -> list[int]:
    return [position for position, placed in enumerate(layout.setup) if placed.block.role == role]


def _names(layout: Layout) -> str:
    return "\n".join(tool_name(layout, position) for position in _positions(layout, Role.TOOLS))


def _are_equal(old: Layout, new: Layout, role: str) -> bool:
    before, after = ([each.setup[at].block.digest for at in _positions(each, role)] for each in (old, new))
    return before == after


def _system_changes(old: Layout, new: Layout, sections: Sections) -> list[Change]:
    if _are_equal(old, new, Role.SYSTEM):
        return []
    was, now = _positions(old, Role.SYSTEM), _positions(new, Role.SYSTEM)
    before = [each for position in was for each in sections_at(old, position, sections)]
    after = [each for position in now for each in sections_at(new, position, sections)]
    end = was[-1] + 1 if was else old.tools_end
    return section_changes("system_changed", before, after, end, old.estimates[end])


def _swap(removal: Change, addition: Change) -> Change:
    """Tools that go as others come are one thing to mend."""
    first = min(removal, addition, key=lambda change: change.position)
    return replace(
        addition,
        pattern="swapped",
        section="tools",
        position=first.position,
        estimate_before=first.estimate_before,
        estimate=removal.estimate + addition.estimate,
        old_places=removal.old_places,
    )


class _ToolDiff:
    """Tools are paired by name."""

    def __init__(self, old: Layout, new: Layout, sections: Sections) -> None:
        self._old, self._new, self._sections = old, new, sections
        self._before, self._after = (
            {veiled(each.setup[at].block.name): at for at in _positions(each, Role.TOOLS)} for each in (old, new)
        )

    def changes(self) -> list[Change]:
        if _are_equal(self._old, self._new, Role.TOOLS):
            return []
        before, after, found = self._before, self._after, []
        removed, added = [name for name in before if name not in after], [name for name in after if name not in before]
        if removed:
            found.append(self._whole_tools("removed", removed, before[removed[0]]))
        if added:
            pushed_back = (before[name] for name in after if name in before and after[name] > after[added[0]])
            end = max(before.values(), default=self._old.tools_end - 1) + 1
            found.append(self._whole_tools("added", added, next(pushed_back, end)))
        if removed and added:
            found = [_swap(*found)]
        kept = zip([name for name in before if name in after], [name for name in after if name in before], strict=True)
        if displaced := [(was, now) for was, now in kept if was != now]:
            found.append(self._whole_tools("reordered", [now for _, now in displaced], before[displaced[0][0]]))
        found += self._edits()
        # Nothing is found only if tools that share a name differ.
        return found or [self._whole_tools("edited", list(after), min(before.values()))]

    def _edits(self) -> list[Change]:
        old, new, before, after = self._old, self._new, self._before, self._after
        names = [n for n in before if n in after and old.setup[before[n]].block != new.setup[after[n]].block]
        pairs = [
            (sections_at(old, before[name], self._sections)[0], sections_at(new, after[name], self._sections)[0])
            for name in names[:MAX_CHANGES]
        ]
        edits = [edit("tools_changed", was, now) for was, now in pairs if was.section.exact != now.section.exact]
        if edits:
            edits[-1].new_places += [(after[name], 0) for name in names[MAX_CHANGES:]]
        return edits

    def _whole_tools(self, pattern: str, names: list[str], position: int) -> Change:
        """Its old and new texts are the lists of names."""
        layout, positions = (self._old, self._before) if pattern == "removed" else (self._new, self._after)
        tools = [layout.setup[positions[name]] for name in names]
        is_whole_list = pattern == "reordered" or (len(names) > 1 and not self._after)
        change = Change(
            cause="tools_changed",
            pattern=pattern,
            section="tools" if is_whole_list else f"tools > {tool_name(layout, positions[names[0]])}",
            zone="static",
            position=position,
            estimate_before=self._old.estimates[position],
            estimate=0 if pattern == "reordered" else sum(tool.block.estimate for tool in tools),
            path=tools[0].path,
        )
        (change.old_places if pattern == "removed" else change.new_places).extend((positions[n], 0) for n in names)
        if self._sections(tools[0].item)[tools[0].rank][0].text is not None:
            change.old, change.new = _names(self._old), _names(self._new)
        return change
