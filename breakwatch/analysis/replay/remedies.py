"""Each remedy, as a change to the requests that were sent, and which remedy a finding calls for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from breakwatch.analysis.column import merge_orders
from breakwatch.analysis.replay.traffic import FixedText, Job, Mark, Request, Setup, Step, place_after, takes_markers
from breakwatch.core.advice import advice_for
from breakwatch.core.verdict import Finding, place_of
from breakwatch.core.words import lifetime_name
from breakwatch.detector import PlacedSection, Run, estimate_tokens
from breakwatch.providers import Role, seconds

_TAKE_NO_SECTION = ("keep_tools", "add_marker", "lifetime", "warm", "move_fixed_first", "mark_fixed")
_REMINDER_TOKENS = 12  # what wraps a line that is moved into a message
_MAX_MARKERS = 4
_PADDING_MARGIN = 0.02
# A request that shares this much more with its sibling has other fixed text, such as a document.
_FIXED_SIZE_ERROR = 0.1


class Remedy(NamedTuple):
    name: str
    argument: str | None = None  # a section, a setting, a lifetime or a number of tokens

    @property
    def section(self) -> str | None:
        return None if self.name in ("lifetime", "lengthen") else self.argument

    @classmethod
    def of_lifetime(cls, lifetime: float) -> "Remedy":
        return cls("lifetime", lifetime_name(lifetime))


Requests = dict[Step, Request]


def mended(steps: Sequence[Step], remedies: Iterable[Remedy]) -> Requests:
    """The requests with every remedy applied."""
    requests = {step: step.request for step in steps}
    for name, argument in sorted(remedies, key=lambda each: (list(REMEDIES).index(each.name), str(each))):
        REMEDIES[name](requests, argument)
    return requests


@lru_cache(1024)
def _remedy_name(cause: str, pattern: str | None, section: str | None, is_opening: bool) -> str | None:
    return advice_for(cause, pattern, section, between={} if is_opening else None).remedy


def remedy_for(finding: Finding, *, is_opening: bool) -> Remedy | None:
    """The table of causes names it. Most take the finding's section."""
    name = _remedy_name(finding.cause, finding.pattern, finding.section, is_opening)
    if name is None:
        return None
    if name == "hold" and finding.cause == "system_changed" and finding.pattern in ("reordered", "moved"):
        return Remedy(name, "system")  # no one section is at fault
    if name == "keep_history":
        return Remedy(name, place_of(finding))
    return Remedy(name, None if name in _TAKE_NO_SECTION else finding.section)


def remedies_for(step: Step) -> dict[Remedy, int]:
    """Each with the tokens that its finding was charged."""
    found = ((remedy_for(each, is_opening=step.is_opening), each) for each in step.findings)
    return {remedy: finding.lost for remedy, finding in found if remedy}


def alternatives_to(remedy: Remedy) -> list[Remedy]:
    """Other ways to mend a section of the system text that changes."""
    is_section = remedy.name in ("hold", "move_to_tail") and (remedy.argument or "").startswith("system")
    return [remedy._replace(name="send_last")] if is_section else []


def _calls_for(step: Step, name: str, argument: str | None) -> bool:
    return any(remedy.name == name and argument in (None, remedy.argument) for remedy in remedies_for(step))


def _gather_fixed(name: str, requests: Requests, _: str | None) -> None:
    """The fixed text of each workload that calls for it comes first, as one marked block."""
    fixed: dict[Step, FixedText] = {}
    for number, step in enumerate(requests):
        earlier = step.sibling and fixed.get(step.sibling)
        if step.is_opening and _calls_for(step, name, None):
            is_same_text = earlier and step.reusable <= earlier.tokens * (1 + _FIXED_SIZE_ERROR)
            fixed[step] = FixedText(earlier.identity if earlier and is_same_text else number, step.reusable)
            for sibling in _evidence_for(step) if not is_same_text else ():
                fixed[sibling] = fixed[step]  # it had the same text, before there was enough evidence to say so
        elif step.is_opening and earlier:
            fixed[step] = earlier
    parents = {step.parent for step in requests}
    for step, request in requests.items():
        if text := (requests[step.parent].fixed if step.parent else fixed.get(step)):
            is_one_shot = step.parent is None and step not in parents and takes_markers(step.rules)
            # Nobody would read a one-shot's payload. A marker in the setup is kept for its lifetime alone.
            marks = tuple(mark for mark in request.marks if mark.after or not is_one_shot)
            requests[step] = request._replace(fixed=text, marks=marks)


def _evidence_for(step: Step) -> list[Step]:
    """The two requests before it that made its text count as fixed."""
    earlier = [step.sibling, step.sibling and step.sibling.sibling]
    return [each for each in earlier if each and each.job is step.job]


def _hold(requests: Requests, section: str | None, *, across_conversations: bool = False) -> None:
    """The section stays as the conversation first had it, and each later version is sent in a message."""
    sent, held = dict(requests), cache(partial(_held, section or "system", across_conversations))
    for step, request in sent.items():
        if basis := step.parent or (step.sibling if across_conversations else None):
            setup = held(request.setup, requests[basis].setup)
            extra = requests[basis].extra - sent[basis].extra if step.parent else 0
            now, was = request.setup.by_name.get(section or ""), sent[basis].setup.by_name.get(section or "")
            if now and (was is None or was.section.trimmed != now.section.trimmed):
                extra += _reminder_tokens(was, now, whole=not across_conversations)
            requests[step] = request._replace(setup=setup, extra=request.extra + extra)


def _send_last(requests: Requests, section: str | None) -> None:
    """The section leaves the setup, and is sent after all that is cached. Later turns do not repeat it."""
    without = cache(lambda setup: Setup([each for each in setup.sections if each.name != section]))
    for step, request in requests.items():
        if found := request.setup.by_name.get(section or ""):
            tokens = request.after_markers + _REMINDER_TOKENS + found.section.estimate
            marks = tuple(mark._replace(after="system") if mark.after == section else mark for mark in request.marks)
            requests[step] = request._replace(setup=without(request.setup), marks=marks, after_markers=tokens)


def _pin_release(requests: Requests, _: str | None) -> None:
    began_on: dict[Step, str | None] = {}
    for step, request in requests.items():
        began_on[step] = began_on.get(step.parent, step.release) if step.parent else step.release
        if step.parent in requests and step.parent and began_on[step] != step.release:
            requests[step] = request._replace(setup=requests[step.parent].setup, scopes=requests[step.parent].scopes)


def padding_for(shortfall: int, minimum: int) -> int:
    """A little more than is missing, since each request's count is an estimate."""
    return shortfall + round(minimum * _PADDING_MARGIN)


def _lengthen(requests: Requests, tokens: str | None) -> None:
    for step, request in requests.items():
        requests[step] = request._replace(padding=padding_for(int(tokens or 0), step.rules.minimum))


def _group(requests: Requests, _: str | None) -> None:
    """Each run of a batch keeps its sending times, and its requests take them in the order of their prefixes."""
    runs: list[list[Step]] = []
    for step in requests:
        if not runs or step.at - runs[-1][-1].at > step.rules.lifetime:
            runs.append([])
        runs[-1].append(step)

    def prefix_of(step: Step) -> tuple[int, bytes, bytes]:
        request = requests[step]
        return request.fixed.identity if request.fixed else 0, request.setup.run.digests, request.messages.digests

    for run in runs:
        for step, time in zip(sorted(run, key=prefix_of), [requests[each].time for each in run], strict=True):
            requests[step] = requests[step]._replace(time=time)


def _reminder_tokens(was: PlacedSection | None, now: PlacedSection, *, whole: bool) -> int:
    """What it costs to send a section's new version in a message: all of it, or the lines that the old one lacks."""
    old, new = was and was.section.text, now.section
    if whole:
        return _REMINDER_TOKENS + new.estimate
    if old is None or new.text is None:
        return _REMINDER_TOKENS + min(new.estimate, 2 * _REMINDER_TOKENS)
    return _REMINDER_TOKENS + estimate_tokens("\n".join(set(new.text.splitlines()) - set(old.splitlines())))


def _held(section: str, only_if_in_both: bool, setup: Setup, basis: Setup) -> Setup:
    if section == "system":
        held = _in_cache_order(setup, setup.tools, basis.system)
    elif only_if_in_both and not (section in setup.by_name and section in basis.by_name):
        return setup
    else:
        names = [name for name in setup.by_name if name != section or section in basis.by_name]
        names = merge_orders(names, [name for name in basis.by_name if name == section or name in setup.by_name])
        held = Setup([_kept(setup.by_name.get(name), basis.by_name.get(name), name == section) for name in names])
    return basis if held.run.digests == basis.run.digests else held


def _kept(now: PlacedSection | None, was: PlacedSection | None, is_held: bool) -> PlacedSection:
    """A neighbour's trailing blanks shift when the held section comes or goes."""
    kept = was if was and (now is None or is_held or was.section.trimmed == now.section.trimmed) else now
    assert kept is not None
    return kept


def _in_cache_order(like: Setup, tools: Sequence[PlacedSection], system: Sequence[PlacedSection]) -> Setup:
    is_system_first = like.run.roles[:1] == Role.SYSTEM and like.tools
    return Setup([*system, *tools] if is_system_first else [*tools, *system])


def _sort_tools(requests: Requests, _: str | None) -> None:
    in_order = cache(
        lambda setup: _in_cache_order(setup, sorted(setup.tools, key=lambda tool: tool.name), setup.system)
    )
    for step, request in requests.items():
        requests[step] = request._replace(setup=in_order(request.setup))


def _keep_tools(requests: Requests, section: str | None) -> None:
    """Every request of the agent carries the tools that came and went."""
    orders: dict[Job, list[str]] = defaultdict(list)
    kept: dict[Job, dict[str, PlacedSection]] = defaultdict(dict)
    for step in requests:
        if (basis := step.parent or step.sibling) and _calls_for(step, "keep_tools", section):
            old, new = ({tool.name: tool for tool in requests[each].setup.tools} for each in (basis, step))
            orders[step.job] = merge_orders(orders[step.job], merge_orders(list(new), list(old)))
            kept[step.job].update({name: {**old, **new}[name] for name in old.keys() ^ new.keys()})

    @cache
    def whole(job: Job, setup: Setup) -> Setup:
        tools = {**kept[job], **{tool.name: tool for tool in setup.tools}}
        names = merge_orders([tool.name for tool in setup.tools], [name for name in orders[job] if name in tools])
        return _in_cache_order(setup, [tools[name] for name in names], setup.system)

    for step, request in requests.items():
        if step.job in kept:
            requests[step] = request._replace(setup=whole(step.job, request.setup))


def _reuse_prefix(requests: Requests, _: str | None) -> None:
    for step, request in requests.items():
        if step.parent and _calls_for(step, "reuse_prefix", None):
            parent = requests[step.parent]
            requests[step] = request._replace(
                setup=parent.setup, scopes=parent.scopes, marks=parent.marks, extra=parent.extra
            )


def _keep_history(requests: Requests, section: str | None) -> None:
    """Past messages are replayed as first sent, so what was cleared or dropped goes on being paid for."""
    changed: set[Step] = set()
    for step, request in requests.items():
        is_rewrite = any(finding.cause == "history_changed" for finding in step.findings)
        if step.parent and (_calls_for(step, "keep_history", section) or (step.parent in changed and not is_rewrite)):
            fresh = request.messages.between(len(request.messages) - step.fresh)
            requests[step] = request._replace(messages=Run.joined([requests[step.parent].messages, fresh]))
            changed.add(step)


def _keep_setting(requests: Requests, section: str | None) -> None:
    sent = dict(requests)
    shared: dict[str, tuple[int, ...]] = {}
    for step in sent:
        if step.is_opening and _calls_for(step, "keep_setting", section):
            shared.setdefault(step.job.workload, sent[step].scopes)
    for step, request in sent.items():
        if step.is_opening and step.job.workload in shared:
            requests[step] = request._replace(scopes=shared[step.job.workload])
        elif step.parent and (request.scopes == sent[step.parent].scopes or _calls_for(step, "keep_setting", section)):
            requests[step] = request._replace(scopes=requests[step.parent].scopes)


def _hand_off(requests: Requests, _: str | None) -> None:
    """Another model is sent only the messages from the user's latest request on."""
    starts: dict[Step, int] = {}
    for step, request in requests.items():
        messages, is_switch = request.messages, _calls_for(step, "hand_off", None)
        if is_switch and step.parent not in starts:
            starts[step] = max(0, messages.roles.rfind(Role.ASSISTANT) + 1)
        elif step.parent in starts and not is_switch:
            starts[step] = min(starts[step.parent], len(messages.roles))
        if step in starts:
            requests[step] = request._replace(messages=messages.between(starts[step]), extra=0)


def usual_marks(step: Step, request: Request, lifetime: float, tail_lifetime: float | None) -> tuple[Mark, ...]:
    """After the static text and the system text; and before what is new, or the opening question; and on the tail."""
    setup, roles = request.setup, request.messages.roles
    marks = [Mark(place_after(setup.sections[setup.static_end - 1]), 0, lifetime)] if setup.static_end else []
    marks.append(Mark("system", 0, lifetime))
    if tail_lifetime is not None:
        before_question = roles.rfind(Role.ASSISTANT) + 1 or len(roles) - 1
        shared = len(roles) - step.fresh if step.parent else before_question
        marks += [Mark(None, len(roles) - at, tail_lifetime) for at in (shared, len(roles)) if at > 0]
    return tuple(marks)


def _marked(requests: Requests) -> Iterator[tuple[Step, Request]]:
    return ((step, request) for step, request in requests.items() if takes_markers(step.rules))


def _add_marker(requests: Requests, section: str | None, *, moves: bool = False) -> None:
    jobs = {step.job for step in requests if _calls_for(step, "add_marker", None)}
    for step, request in _marked(requests):
        lifetime = max([mark.lifetime for mark in request.marks], default=step.rules.lifetime)
        if section is None and (step.job in jobs or not jobs):
            requests[step] = request._replace(marks=usual_marks(step, request, lifetime, lifetime))
        elif section in ("tools", "system") or section in request.setup.by_name:
            others = [mark for mark in request.marks if not moves or mark.after is None][1 - _MAX_MARKERS :]
            requests[step] = request._replace(marks=(Mark(section, 0, lifetime), *others))


def _lifetime(requests: Requests, length: str | None) -> None:
    """With no length, the long one, for the jobs whose cache expired. None gets more than its provider offers."""
    jobs = {step.job for step in requests if _calls_for(step, "lifetime", None)}
    for step, request in requests.items():
        if length or step.job in jobs or not jobs:
            lifetime = min(seconds(length) or step.job.long_lifetime, step.job.long_lifetime)
            requests[step] = request._replace(marks=tuple(mark._replace(lifetime=lifetime) for mark in request.marks))


def _warm(requests: Requests, _: str | None) -> None:
    for step, request in requests.items():
        requests[step] = request._replace(is_warmed=True)


# In the order in which they are applied together.
REMEDIES: dict[str, Callable[[Requests, str | None], None]] = {
    "keep_tools": _keep_tools,
    "sort_tools": _sort_tools,
    "pin_release": _pin_release,
    "send_last": _send_last,
    "hold": _hold,
    "move_to_tail": partial(_hold, across_conversations=True),
    "keep_history": _keep_history,
    "keep_setting": _keep_setting,
    "reuse_prefix": _reuse_prefix,
    "hand_off": _hand_off,
    "add_marker": _add_marker,
    "move_marker": partial(_add_marker, moves=True),
    "move_fixed_first": partial(_gather_fixed, "move_fixed_first"),
    "mark_fixed": partial(_gather_fixed, "mark_fixed"),
    "lengthen": _lengthen,
    "group": _group,
    "lifetime": _lifetime,
    "warm": _warm,
}
