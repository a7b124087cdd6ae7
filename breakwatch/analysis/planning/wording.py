"""Says a step of a plan: its title, its evidence, and its change as the provider's request spells it."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from breakwatch.analysis.planning.places import LAST
from breakwatch.analysis.plans import Marker
from breakwatch.analysis.replay.remedies import Remedy, padding_for
from breakwatch.analysis.replay.simulation import Bill
from breakwatch.analysis.replay.traffic import Job, Step
from breakwatch.core.causes import MAY_CHANGE_ANSWERS
from breakwatch.core.words import counted, lifetime_name, percent, span

# With an argument, and without.
_TITLES = {
    "hold": ("Hold {} still", "Hold the system text still"),
    "move_to_tail": ("Move what varies in {} to the newest message", ""),
    "send_last": ("Send {} last, after the last marker", ""),
    "sort_tools": ("Fix the tool order",) * 2,
    "keep_tools": ("Keep the tool list whole ({})", "Keep the tool list whole"),
    "reuse_prefix": ("Send side requests on their parent's prefix",) * 2,
    "keep_history": ("Replay {} as first sent", "Replay past messages as first sent"),
    "keep_setting": ("Keep {} the same", "Keep settings the same"),
    "hand_off": ("Hand the other model a brief, not the history",) * 2,
    "add_marker": ("Add a marker after {}", "Mark the shared part and the newest message"),
    "move_marker": ("Move the marker to after {}", ""),
    "move_fixed_first": ("Send the fixed text first, and what varies after it",) * 2,
    "mark_fixed": ("Mark the end of the fixed text",) * 2,
    "lifetime": ("Use a lifetime of {}", "Use the long lifetime where the cache expired"),
    "warm": ("Warm the cache before a fan-out",) * 2,
    "lengthen": ("Lengthen the fixed text by more than {} tokens", ""),
    "group": ("Send the requests that share a prefix together",) * 2,
    "pin_release": ("Keep each conversation on one release",) * 2,
}
# For the remedies whose fix is not a finding's own advice.
_FIXES = {
    "hold": "Read {0} once per conversation, and send each later version as a message.",
    "move_to_tail": "Move what varies in {0} into the newest user message, and leave it there on later turns.",
    "send_last": (
        "Take {0} out of the system text. Send it as the last block of the newest user message, after all that is "
        "cached, and leave it out of the history on later turns. " + MAY_CHANGE_ANSWERS
    ),
    "group": (
        "If this is a batch, sort its requests by their fixed text, and send those that share it one after another. "
        "Today each prefix expires before it comes round again."
    ),
    "pin_release": (
        "Conversations go back and forth between two releases whose prompts differ. Route a conversation to the "
        "release that it began on, or store its tools and system text with it."
    ),
}
_EXPLICIT_MODE = 'Send "prompt_cache_options": {"mode": "explicit"}, or the whole prompt is written at a premium.'


def title_of(remedy: Remedy) -> str:
    return _TITLES[remedy.name][remedy.argument is None].format(remedy.argument or "")


def fix_of(remedy: Remedy, job: Job, advice: str | None, *, is_one_shot: bool) -> str:
    """`advice` is that of a finding which calls for this very remedy."""
    if remedy.name == "lifetime":
        return _lifetime_fix(job, remedy.argument or "")
    if remedy.name == "lengthen":
        return _lengthen_fix(int(remedy.argument or 0), job.rules.minimum)
    fix = advice or _FIXES[remedy.name].format(remedy.argument or "the system text")
    marks_fixed_text = remedy.name in ("move_fixed_first", "mark_fixed")
    return f"{fix} {_EXPLICIT_MODE}" if marks_fixed_text and is_one_shot and job.rules.caching == "breakpoints" else fix


def _lengthen_fix(shortfall: int, minimum: int) -> str:
    return (
        f"The fixed text is about {shortfall:,} tokens short of this model's minimum of {minimum:,}, so none of it is "
        f"cached. Add at least {padding_for(shortfall, minimum):,} fixed tokens, such as another example, and confirm "
        "the count with the provider. Added text may change the answers, so check them."
    )


def _lifetime_fix(job: Job, ttl: str) -> str:
    if job.rules.caching == "prefix":
        return 'Send "prompt_cache_retention": "24h" in place of "in_memory". It costs no more.'
    if job.rules.caching == "breakpoints":
        return f'Send "prompt_cache_options": {{"ttl": "{ttl}"}}.'
    return f'Give every marker "ttl": "{ttl}".'


def markers_title(today: Sequence[Marker], planned: Sequence[Marker]) -> str:
    if not planned:
        return "Send no cache marker"
    if [each.at for each in today] == [each.at for each in planned]:
        changed = [new for old, new in zip(today, planned, strict=True) if old != new]
        return "Cache " + " and ".join(f"{_block(each.at)} for {each.ttl}" for each in changed or planned)
    if dropped := set(planned) < set(today) and [each for each in today if each not in planned]:
        return "Remove the marker on " + " and on ".join(_block(each.at) for each in dropped)
    return "Mark " + " and ".join(f"{_block(each.at)} for {each.ttl}" for each in planned)


def _block(at: str) -> str:
    return "the last block" if at == LAST else at


def markers_fix(job: Job, planned: Sequence[Marker], *, has_automatic_marker: bool) -> str:
    if job.rules.caching == "breakpoints":
        return _breakpoints_fix(job, planned)
    short = lifetime_name(job.rules.lifetime)

    def spelled(marker: Marker) -> str:
        ttl = "" if marker.ttl == short else f', "ttl": "{marker.ttl}"'
        if job.dialect == "bedrock":
            return f'{{"cachePoint": {{"type": "default"{ttl}}}}} after {_block(marker.at)}'
        return f'"cache_control": {{"type": "ephemeral"{ttl}}} on {_block(marker.at)}{_as_blocks(marker.at)}'

    name = job.rules.marker_name(job.dialect)
    automatic = ", the one at the top level of the request included" if has_automatic_marker else ""
    if not planned:
        return f"Remove every {name}{automatic}. Too little is read to pay for the writes."
    return f"Put {', and '.join(map(spelled, planned))}. Send no other {name}{automatic}."


def _as_blocks(path: str) -> str:
    return "" if path == LAST or path.endswith("]") else " (as a list of one text block)"


def _breakpoints_fix(job: Job, planned: Sequence[Marker]) -> str:
    short, sentences = lifetime_name(job.rules.lifetime), []
    last = next((each for each in planned if each.at == LAST), None)
    for marker in (each for each in planned if each is not last):
        ttl = "" if marker.ttl == (last.ttl if last else short) else f', "ttl": "{marker.ttl}"'
        where = f"{marker.at}{_as_blocks(marker.at)}"
        if marker.at == "instructions":
            where = "a leading developer message that holds the text of `instructions`, which takes none"
        sentences.append(f'Put "prompt_cache_breakpoint": {{"mode": "explicit"{ttl}}} on {where}.')
    if last is None:
        return " ".join([*sentences, _EXPLICIT_MODE, "Send no other breakpoint."])
    ttl = "" if last.ttl == short else f', "ttl": "{last.ttl}"'
    mode = f'Send "prompt_cache_options": {{"mode": "implicit"{ttl}}}, which marks the last block.'
    return " ".join([*sentences, mode, "Send no other breakpoint."])


def idle_evidence(steps: Sequence[Step], lifetime: float, *, by_prefix: bool) -> str:
    """The gaps that each kind of entry must outlast."""
    timed = [step for step in steps if step.request.time is not None]
    groups = {
        "requests": [after.at - before.at for before, after in pairwise(timed)],
        "a conversation's turns": [step.at - step.parent.at for step in timed if step.parent],
    }
    if by_prefix:
        groups["those with the same prefix"] = [step.at - step.sibling.at for step in timed if step.sibling]
    return " ".join(
        f"Idle between {what}: median {span(median(gaps))}, longest {span(max(gaps))}, and "
        f"{sum(gap > lifetime for gap in gaps):,} of {len(gaps):,} over {lifetime_name(lifetime)}."
        for what, gaps in groups.items()
        if gaps
    )


def replay_evidence(before: Bill, after: Bill, size: int, requests: int) -> str:
    changes = [
        f"{what} go from {percent(min(1, was / size))} to {percent(min(1, now / size))} of the input"
        for what, was, now in (
            ("reads", max(0, size - before.unread), max(0, size - after.unread)),
            ("writes", before.written, after.written),
        )
        if percent(was / size) != percent(now / size)
    ]
    return f"In a replay of {counted(requests, 'request')}, {', and '.join(changes) or 'as much is read and written'}."
