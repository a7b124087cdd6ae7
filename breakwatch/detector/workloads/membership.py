"""Which workload an opening belongs to. A *workload* is the requests that one template produces.

The index gives the few earlier openings that share most text with this one. It joins the workload of the first whose
template it contains, where a workload's template is the text that its latest openings all have. Otherwise it founds a
workload of its own. A `workload` tag settles the matter without any of that.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from breakwatch.detector.hashes import index_key, workload_id
from breakwatch.detector.history import History
from breakwatch.detector.parse.texts import Texts
from breakwatch.detector.parse.turn import Turn
from breakwatch.detector.workloads.opening import Opening

RECENT_OPENINGS = 3  # openings that make a template
_MAX_CANDIDATES = 3
_MIN_SHARE = 0.5  # of a template. A release that rewrites more than half of it starts a new workload
_GENERIC_TOKENS = 64  # a setup this short, such as "You are a helpful assistant.", is given to all kinds of job
_MIN_TEMPLATE_TOKENS = 128  # two requests that share this much are related, however large their payloads
_MIN_FRAME_TOKENS = 8  # as are two that open or end with the same words, such as "Translate this into French:"
_SPLIT_RATIO = 2


class Membership(NamedTuple):
    workload: str
    recent: Sequence[Opening] = ()  # the workload's latest openings before this one, the newest first
    closest: Opening | None = None  # the one that shares most text with it, which may be older
    is_founder: bool = False
    shows_pool: bool = False  # it and the latest openings draw chunks from a pool


def members_key(workload: str) -> int:
    return index_key("workload", workload)


def founder_key(workload: str) -> int:
    return index_key("founder", workload)


def pool_key(workload: str) -> int:
    """For its openings that showed a pool."""
    return index_key("pool", workload)


def cached_key(workload: str) -> int:
    """For its openings that read or wrote the cache."""
    return index_key("cached", workload)


def workload_without_content(turn: Turn) -> str:
    """With no text to go by, it is the calls from one place."""
    given = turn.provenance
    if given.workload_tag:
        return workload_id("tag", given.workload_tag)
    return workload_id("place", turn.view and turn.view.source, given.service, given.span, bool(turn.context.agent))


class Finder:
    def __init__(self, opening: Opening, history: History, texts: Texts) -> None:
        self._opening, self._history, self._texts = opening, history, texts
        self._loaded: dict[int, Opening | None] = {}

    def load(self, turn_id: int | None) -> Opening | None:
        """None if that turn has been pruned, or has turned out to have a parent."""
        if turn_id is None:
            return None
        if turn_id not in self._loaded:
            turn = self._history.turn(turn_id)
            self._loaded[turn_id] = Opening(turn, self._texts) if turn and turn.thread == turn.id else None
        return self._loaded[turn_id]

    def newest_under(self, key: int) -> Opening | None:
        return self.load(self._history.filed_under([key]).get(key))

    def has_any_under(self, key: int) -> bool:
        return bool(self._history.filed_under([key]))

    def membership(self) -> Membership:
        keys, provenance = self._opening.keys_to_probe(), self._opening.turn.provenance
        candidates = self._most_alike(self._history.filed_under(keys).values())
        if name := provenance.workload_tag:
            workload = workload_id("tag", name)
            recent = self.latest(workload)
            own = (each for each in (*candidates, *recent) if each.turn.workload == workload)
            return Membership(workload, recent, next(own, None), is_founder=not recent)
        likest: dict[str, Opening] = {}
        for candidate in candidates:
            likest.setdefault(candidate.turn.workload or "", candidate)
        for workload, candidate in likest.items():
            recent = self.latest(workload) or [candidate]
            if self._belongs(candidate, recent):
                return Membership(workload, recent, candidate)
        # A request that is stored late, or an older log, must not rename the workload that it turns out to precede.
        later = self._most_alike(self._history.filed_next_under(keys).values())
        adopted = next((each.turn.workload for each in later if self._belongs(each, [each])), None)
        return Membership(adopted or provenance.exported_workload or self._new_id(), is_founder=True)

    def _most_alike(self, turn_ids: Iterable[int]) -> list[Opening]:
        votes = Counter(turn_ids)
        likeliest = sorted(votes, key=lambda each: -votes[each])[:_MAX_CANDIDATES]
        tag = self._opening.turn.provenance.workload_tag
        found = [each for each in map(self.load, likeliest) if each and each.turn.workload]
        found = [each for each in found if each.turn.provenance.workload_tag == tag]
        return sorted(found, key=lambda each: (-round(self._opening.size_shared_with(each)), _age(each.turn)))

    def latest(self, workload: str, count: int = RECENT_OPENINGS) -> list[Opening]:
        latest = map(self.load, self._history.latest_under(members_key(workload), count))
        return [each for each in latest if each and each.turn.workload == workload]

    def _belongs(self, candidate: Opening, recent: Sequence[Opening]) -> bool:
        if self._is_another_agent(candidate):
            return False
        if self._opening.size_of(candidate.setup) > _GENERIC_TOKENS and all(
            each.setup is self._opening.setup for each in (candidate, *recent)
        ):
            return True
        if len(recent) == 1:
            return self._resembles(candidate)
        template = _template_of(recent)
        size = recent[0].size_of(template)
        if self._has_own_template(candidate, size):
            return False
        is_same_setup = self._opening.setup == candidate.setup and candidate.size_of(candidate.setup) > _GENERIC_TOKENS
        if is_same_setup or not template:
            return is_same_setup or self._resembles(candidate)
        return recent[0].size_of(template & self._opening.all) >= size * _MIN_SHARE

    def _is_another_agent(self, other: Opening) -> bool:
        """Sub-agents share most of their tools, and have other instructions."""
        opening = self._opening
        if opening.tool_names == other.tool_names:
            return False
        mine, theirs = _system_pieces(opening), _system_pieces(other)
        return opening.size_of(mine & theirs) < max(opening.size_of(mine), other.size_of(theirs)) * _MIN_SHARE

    def _resembles(self, other: Opening) -> bool:
        """Of two requests alone, it cannot be told which text is template."""
        opening = self._opening
        shared = opening.size_of(other.all)
        if opening.setup and opening.setup == other.setup:
            return True
        setups = [each.size_of(each.setup) for each in (opening, other)]
        if min(setups) > 0 and not opening.setup & other.setup:
            return False  # two jobs on one document
        if shared >= min(sum(opening.sizes), sum(other.sizes)) * _MIN_SHARE:
            return True
        has_same_frame = any(opening.hashes[end:][:1] == other.hashes[end:][:1] for end in (0, -1))
        return shared >= (_MIN_FRAME_TOKENS if has_same_frame else _MIN_TEMPLATE_TOKENS)

    def _has_own_template(self, candidate: Opening, template_size: float) -> bool:
        """Jobs that share only a preamble are taken for one at first. One leaves when its own text comes again."""
        opening = self._opening
        own = _without_documents(opening, [candidate], opening.all & candidate.all)
        is_own_setup = opening.size_of(own & opening.setup) > max(template_size * _SPLIT_RATIO, _GENERIC_TOKENS)
        is_own_message = template_size <= _GENERIC_TOKENS and opening.size_of(own) > sum(opening.sizes) * _MIN_SHARE
        if not is_own_setup and not (is_own_message and opening.size_of(own) > _MIN_TEMPLATE_TOKENS):
            return False
        founder = self.newest_under(founder_key(candidate.turn.workload or ""))
        return founder is not None and opening.size_of(own & founder.all) < opening.size_of(own) * _MIN_SHARE

    def _new_id(self) -> str:
        """From a piece of the template, so that another store is likely to give the same job the same id."""
        workload = workload_id("piece", self._opening.founding_hash())
        key = members_key(workload)
        is_taken = self._history.filed_under([key]) or self._history.filed_next_under([key])
        return workload_id("request", self._opening.turn.layout.run.digests) if is_taken else workload


def _age(turn: Turn) -> tuple[float, int]:
    return -turn.filed_at, -turn.id


def _system_pieces(opening: Opening) -> frozenset[int]:
    return opening.setup.difference(opening.hashes[: opening.starts[opening.turn.layout.tools_end]])


def _template_of(recent: Sequence[Opening]) -> frozenset[int]:
    return _without_documents(recent[0], recent[1:], recent[0].all.intersection(*(each.all for each in recent[1:])))


def _without_documents(opening: Opening, others: Sequence[Opening], shared: frozenset[int]) -> frozenset[int]:
    """A message block that recurs whole, beside real instructions, is a document. The next may be another."""
    layout = opening.turn.layout
    if opening.size_of(opening.setup) <= _GENERIC_TOKENS or layout.reply_count():
        return shared
    theirs = {placed.block.digest for placed in others[0].blocks}
    documents = [at for at in range(layout.setup_end, layout.end) if opening.blocks[at].block.digest in theirs]
    return shared.difference(*(opening.hashes[opening.starts[at] : opening.starts[at + 1]] for at in documents))
