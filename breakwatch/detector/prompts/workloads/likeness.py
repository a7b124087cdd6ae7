"""Whether an opening comes from the same template as some earlier ones.

A template is the text that recurs across different payloads. So a large shared text proves little by itself: it may be
one document that several jobs were given. And a small difference may tell two jobs apart, if it recurs.
"""

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, permutations
from statistics import mode

from breakwatch.core.causes import PATTERNS
from breakwatch.detector.prompts.diff.setup import setup_changes
from breakwatch.detector.prompts.parse.passages import MIN_KEY_CHARACTERS
from breakwatch.detector.prompts.parse.pieces import BLANK
from breakwatch.detector.prompts.parse.sections import Sections
from breakwatch.detector.prompts.workloads.opening import Opening

_MIN_SHARE = 0.5  # of a template. A release that rewrites more than half of it starts a new workload
_GENERIC_TOKENS = 64  # a setup this short, such as "You are a helpful assistant.", is given to all kinds of job
_MIN_TEMPLATE_TOKENS = 128  # two requests that share this much are related, however large their payloads
_MIN_FRAME_TOKENS = 8  # as are two that open or end with the same words, such as "Translate this into French:"
_MAX_BOILERPLATE_TOKENS = 256  # jobs that share more could share a cache too, so they are judged together
_MIN_PAYLOAD_TOKENS = 24
_SPLIT_RATIO = 2
_MIN_FRAMED_REQUESTS = 3  # of each job, since two requests share text by chance
_OPENING_LINES = 3  # shared text that lies further in may be a retrieved passage
_MOST, _STRAY_SHARE = 0.8, 0.1


def shares_all_its_setup(opening: Opening, others: Sequence[Opening]) -> bool:
    is_same = all(each.setup is opening.setup for each in others)
    return is_same and opening.size_of(opening.setup) > _GENERIC_TOKENS


def shares_a_long_preamble(opening: Opening, others: Sequence[Opening]) -> bool:
    """Their system texts open with the same instructions, so what follows is filled in, as a tenant's rubric is."""
    if any(each.first_line != opening.first_line or _are_sent_from_apart(opening, each) for each in others):
        return False
    return opening.size_of(opening.system_pieces & opening.shared_with(*others)) >= _MAX_BOILERPLATE_TOKENS


def all_open_alike(opening: Opening, recent: Sequence[Opening]) -> bool:
    """With the same instructions. Or with the same first line, where much of the system text is a payload."""
    if len(recent) < 2:
        return False
    if opening.instruction_key and all(each.instruction_key == opening.instruction_key for each in recent):
        return opening.has_instructions or opening.lead_key != 0
    if any(each.first_line != opening.first_line for each in recent):
        return False
    varying = [each.size_of(each.system_pieces - recent[0].shared_with(*recent)) for each in recent]
    return max(varying) >= _MIN_TEMPLATE_TOKENS and not repeat_their_instructions(recent)


def have_one_label(opening: Opening, others: Sequence[Opening]) -> bool:
    """Their messages open with the same line, however short, such as "Sources:"."""
    return len({each.hashes[each.setup_end] for each in (opening, *others) if each.outside_setup}) == 1


def all_end_alike(opening: Opening, others: Sequence[Opening]) -> bool:
    return all(each.hashes[-1:] == opening.hashes[-1:] for each in others)


def fits(opening: Opening, candidate: Opening, recent: Sequence[Opening]) -> bool:
    """`recent` are the latest openings of the candidate's workload."""
    if _is_another_agent(opening, candidate):
        return False
    if opening.setup == candidate.setup and candidate.size_of(candidate.setup) > _GENERIC_TOKENS:
        return True
    template = _template_of(recent) if len(recent) > 1 else frozenset()
    if not template:
        return _resembles(opening, candidate)
    held = recent[0].size_of(template & opening.all)
    if held < _MIN_TEMPLATE_TOKENS and _are_sent_from_apart(opening, candidate):
        return False
    holds_enough = held >= recent[0].size_of(template) * _MIN_SHARE
    return holds_enough or all_open_alike(opening, recent) or shares_a_long_preamble(opening, recent)


def _is_another_agent(opening: Opening, other: Opening) -> bool:
    """Sub-agents share most of their tools, and have other instructions."""
    if opening.tool_names == other.tool_names:
        return False
    mine, theirs = opening.system_pieces, other.system_pieces
    return opening.size_of(mine & theirs) < max(opening.size_of(mine), other.size_of(theirs)) * _MIN_SHARE


def _are_sent_from_apart(opening: Opening, other: Opening) -> bool:
    sites = [each.turn.provenance.call_site for each in (opening, other)]
    return all(sites) and sites[0] != sites[1]


def _resembles(opening: Opening, other: Opening) -> bool:
    """Of two requests alone, it cannot be told which text is template."""
    if _are_sent_from_apart(opening, other) and opening.lead_key != other.lead_key:
        return opening.size_of(opening.setup & other.setup) >= _MAX_BOILERPLATE_TOKENS
    if opening.setup and opening.setup == other.setup:
        return True
    setups = [each.size_of(each.setup) for each in (opening, other)]
    if min(setups) > 0 and opening.setup & other.setup <= {BLANK}:
        return False  # two jobs on one document
    shared = opening.size_shared_with(other)
    if shared >= min(opening.size, other.size) * _MIN_SHARE:
        return True
    has_same_frame = any(opening.hashes[end:][:1] == other.hashes[end:][:1] for end in (0, -1))
    return shared >= (_MIN_FRAME_TOKENS if has_same_frame else _MIN_TEMPLATE_TOKENS)


def has_other_payload(opening: Opening, earlier: Opening) -> bool:
    """A transcript that has only grown has not, and nor has the same document under another schema."""
    least = 1 if opening.has_instructions else _MIN_PAYLOAD_TOKENS
    lacking = [one.size_of(one.outside_setup - other.all) for one, other in permutations((opening, earlier))]
    return min(lacking) >= least and not _has_only_grown(opening, earlier)


def _has_only_grown(opening: Opening, earlier: Opening) -> bool:
    """All that it lacks of the other is a last question, beside much that it keeps."""
    dropped = earlier.size_lacking_in(opening)
    is_small = dropped <= min(_GENERIC_TOKENS, earlier.size_of(earlier.outside_setup) / 4)
    return is_small and opening.size_lacking_in(earlier) > dropped * _SPLIT_RATIO


def has_own_instructions(opening: Opening, others: Sequence[Opening], sections: Sections) -> bool:
    """They are no new release of the others', and differ from those by more than a value that is filled in."""
    old, new = others[0].turn, opening.turn
    if len({old.provenance.release, new.provenance.release}) > 1:
        return False
    changes = setup_changes(old.layout, new.layout, sections) if opening.has_instructions else []
    return not changes or not all(PATTERNS[each.pattern].varying for each in changes)


def share_only_boilerplate(opening: Opening, others: Sequence[Opening]) -> bool:
    return opening.size_of(opening.shared_with(*others)) < _MAX_BOILERPLATE_TOKENS


def repeat_their_instructions(openings: Sequence[Opening]) -> bool:
    counts = Counter(each.instruction_key for each in openings if each.instruction_key)
    return max(counts.values(), default=0) > 1


def own_template(opening: Opening, candidate: Opening, recent: Sequence[Opening]) -> frozenset[int]:
    """The text that it shares with the candidate, if that far outweighs what the workload's requests share."""
    if len(recent) < 2 or not has_other_payload(opening, candidate):
        return frozenset()
    template = _template_of(recent)
    common, own = recent[0].size_of(template), _without_documents(opening, [candidate], opening.shared_with(candidate))
    is_own_setup = opening.size_of(own & opening.setup) > max(common * _SPLIT_RATIO, _GENERIC_TOKENS)
    is_own_message = common <= _GENERIC_TOKENS and opening.size_of(own) > max(
        opening.size * _MIN_SHARE, _MIN_TEMPLATE_TOKENS
    )
    return own if is_own_setup or is_own_message else frozenset()


def holds_most_of(text: frozenset[int], opening: Opening, other: Opening) -> bool:
    """`text` is some of the pieces of `opening`."""
    return opening.size_of(text & other.all) >= opening.size_of(text) * _MOST


def is_made_from(template: frozenset[int], opening: Opening, other: Opening) -> bool:
    """True if `other` has most of the opening's template, and does not merely quote it behind words of its own."""
    return holds_most_of(template, opening, other) and not that_open_otherwise(opening, template, [other])


def have_a_frame(opening: Opening, recent: Sequence[Opening]) -> bool:
    return all_open_alike(opening, recent) or not share_only_boilerplate(opening, recent)


def are_other_jobs(others: Sequence[Opening], own: frozenset[int], opening: Opening) -> bool:
    """Some have one long system text. Or they have next to none of its own text, and repeat text of theirs."""
    if repeat_their_instructions([each for each in others if each.size_of(each.setup) > _GENERIC_TOKENS]):
        return True
    first, *rest = others
    own -= opening.shared_with(*others)
    is_apart = all(opening.size_of(own & each.all) < opening.size_of(own) * _STRAY_SHARE for each in others)
    is_steady = len(rest) > 1 and first.size_of(first.shared_with(*rest)) > first.size * _MIN_SHARE
    leads = [each.lead_key for each in others if each.lead_key not in (0, opening.lead_key)]
    return is_apart and (is_steady or len(set(leads)) < len(leads))


def that_open_otherwise(opening: Opening, fixed: frozenset[int], others: Sequence[Opening]) -> list[Opening]:
    """Those with another first line. If that line has a value filled in, the next `fixed` one stands in for it."""
    others = [other for other in others if other.first_line != opening.first_line]
    if not others or opening.first_line in fixed:
        return others
    first_fixed = next(filter(fixed.__contains__, islice(_lines(opening), _OPENING_LINES)), None)
    return [other for other in others if first_fixed and not other.has(first_fixed)]


def template_in_another_frame(opening: Opening, candidate: Opening, members: Sequence[Opening]) -> frozenset[int]:
    """The opening's template, if the members that open otherwise are another job that quotes the same long block.

    Each such job puts a *frame* of its own round the block. A tenant's text, a filled-in value and an edit differ from
    one request to another too, but they leave its outline as it was.
    """
    others = that_open_otherwise(opening, candidate.all, members)
    kin = [member for member in members if member not in others]
    is_release = opening.turn.provenance.release not in {other.turn.provenance.release for other in others}
    if is_release or min(len(kin) + 1, len(others)) < _MIN_FRAMED_REQUESTS:
        return frozenset()
    # Several jobs may have met before any had a template, and then the busiest of them is compared.
    commonest = mode(other.first_line for other in others)
    rivals = [other for other in others if other.first_line == commonest]
    rival, *rest = rivals if len(rivals) >= _MIN_FRAMED_REQUESTS else others
    mine, theirs = opening.shared_with(*kin), rival.shared_with(*rest)
    frame, their_frame = mine - theirs, theirs - mine
    if not (frame and their_frame) or opening.size_of(frame) + rival.size_of(their_frame) < _GENERIC_TOKENS:
        return frozenset()  # text was only added or removed, or a line was reworded
    # A passage that was retrieved again turns up in other requests too, and lies now here and now there.
    if opening.first_line in frame and any(other.has(opening.first_line) for other in others):
        return frozenset()
    outlines = {_outlines(member, mine, theirs) for member in (opening, *kin)}
    their_outlines = {_outlines(member, theirs, mine) for member in (rival, *rest)}
    is_steady = len(outlines) == len(their_outlines) == 1
    return mine if is_steady and all(map(operator.ne, *outlines, *their_outlines)) else frozenset()


def _lines(opening: Opening) -> Iterator[int]:
    """The pieces after its tools, less blank lines and mere labels."""
    start = opening.starts[opening.turn.layout.tools_end]
    pieces = zip(opening.hashes[start:], opening.lengths[start:], strict=True)
    return (piece for piece, length in pieces if length >= MIN_KEY_CHARACTERS)


def _outlines(opening: Opening, template: frozenset[int], other_template: frozenset[int]) -> tuple[str, ...]:
    """The order of its frame (f), its payloads (p) and the longest block that both templates have (b), read two ways.

    A value or a document may stay the same for a few requests. So the second reading counts fixed text as a payload if
    it is very short or very long, or leads into a payload. Two jobs must differ in both readings.
    """

    def kind_of(piece: int) -> str:
        return "p" if piece not in template else "b" if piece in other_template else "f"

    runs = [(kind, opening.size_of(frozenset(run))) for kind, run in groupby(_lines(opening), kind_of)]
    block = max((size for kind, size in runs if kind == "b"), default=0)
    runs = [(kind, size) for kind, size in runs if kind != "b" or size == block]
    plain = "".join(kind for kind, _ in runs)
    wary = "".join(
        kind if kind == "b" or _MIN_PAYLOAD_TOKENS <= size < _MAX_BOILERPLATE_TOKENS else "p" for kind, size in runs
    )
    place = "setup: " if opening.size_of(template & other_template & opening.setup) >= block else "messages: "
    return tuple(place + "".join(kind for kind, _ in groupby(kinds)) for kinds in (plain, re.sub("f+p", "p", wary)))


def _template_of(recent: Sequence[Opening]) -> frozenset[int]:
    return _without_documents(recent[0], recent[1:], recent[0].shared_with(*recent[1:]))


def _without_documents(opening: Opening, others: Sequence[Opening], shared: frozenset[int]) -> frozenset[int]:
    """A message block that recurs whole is a document, beside real instructions or where nothing else is asked."""
    layout = opening.turn.layout
    is_all_there_is = opening.system_key != 0 and opening.outside_setup <= shared
    if (opening.size_of(opening.setup) <= _GENERIC_TOKENS and not is_all_there_is) or layout.run.reply_count():
        return shared
    theirs = {placed.block.digest for placed in others[0].blocks}
    documents = [at for at in range(layout.setup_end, layout.end) if opening.blocks[at].block.digest in theirs]
    return shared.difference(*(opening.hashes[opening.starts[at] : opening.starts[at + 1]] for at in documents))
