"""Some servers keep their own answer in the cache, so a turn that replays it differently pays for it again."""

import math
from itertools import pairwise

from breakwatch.detector.cache.judge import thresholds
from breakwatch.detector.cache.judge.facts import Facts
from breakwatch.detector.cache.judge.faults import Faults, Offer
from breakwatch.detector.cache.judge.offers.figures import by_figures
from breakwatch.detector.prompts.diff import patterns
from breakwatch.detector.prompts.diff.changes import Change, sections_at
from breakwatch.detector.prompts.hashes import key_of
from breakwatch.detector.prompts.history import ancestors
from breakwatch.detector.prompts.lineage.parents import Parent
from breakwatch.detector.prompts.parse.sections import Sections
from breakwatch.detector.prompts.parse.shapes import shapes_of
from breakwatch.detector.prompts.parse.turn import Turn
from breakwatch.providers import Kind, Role, Said

_REASONING_RATIO = 2  # an answer that had this many times the tokens of its copy held reasoning too


def of_answer(facts: Facts, parent: Parent) -> Offer | None:
    """For a turn that read its parent's prompt, and stopped there."""
    turn, earlier, read = facts.turn, parent.turn, facts.turn.measured_read
    if turn.traits.caching != "prefix" or not read or not earlier.cached_is_measured:
        return None
    prompt = facts.prompt
    after = prompt.body.run.roles[parent.end :]
    end = min(prompt.body.end, parent.end + len(after) - len(after.lstrip(Role.ASSISTANT)))
    replayed = prompt.share_up_to(end) - prompt.share_up_to(min(parent.end, end))
    answer = min(earlier.usage.output or 0, round(replayed * (1 + thresholds.PLACE_ERROR)))
    reusable = min(turn.size, earlier.size + answer)
    if read < earlier.size - turn.traits.rounding or reusable - read < thresholds.MIN_ANSWER_LOSS_TOKENS:
        return None
    case, changes = changed_answer(earlier, turn, range(parent.end, end), facts.texts.sections)
    if case == "reasoning" and prompt.body.run.last_user_text >= parent.end and not turn.preserves_thinking:
        return None  # chat templates drop earlier reasoning here, whatever the client sends
    has_read_answers = any(_has_read_answer(*pair) for pair in pairwise(ancestors(earlier, facts.history)))
    make = Faults(facts)
    return by_figures(
        facts,
        earlier,
        reusable,
        list(map(make.of_change, changes)),
        reply_start=parent.end,
        least_miss=0 if has_read_answers else math.inf,
        otherwise=lambda: make.at(parent.end + 1, "provider_miss", case="answer").finding,
    )


def _has_read_answer(child: Turn, parent: Turn) -> bool:
    output = parent.usage.output or 0
    least = max(thresholds.TEMPLATE_OPENING_TOKENS, output // 2)
    return parent.cached_is_measured and least <= (child.measured_read or 0) - parent.size <= output + least


def changed_answer(earlier: Turn, turn: Turn, copy: range, sections: Sections) -> tuple[str, list[Change]]:
    """Whether it is the "answer" or its "reasoning" that is concerned, and the first change if one can be told."""
    layout, said = turn.layout, earlier.reply.said
    is_shorter = (earlier.usage.output or 0) > (
        turn.tokens_at(copy.stop) - turn.tokens_at(copy.start)
    ) * _REASONING_RATIO
    case = "reasoning" if is_shorter or any(each.kind == Kind.THINKING for each in said) else "answer"

    def change(pattern: str, position: int, what: str) -> list[Change]:
        path = layout.placed(position).path
        return [Change("history_changed", pattern, f"the previous {what}", "history", earlier.layout.end, 0, 0, path)]

    if case == "reasoning" and Kind.THINKING not in layout.kinds[copy.start : copy.stop]:
        return case, change("removed", copy.start, case) if said or turn.traits.provider == "self-hosted" else []
    for position, block in zip(copy, said, strict=False):
        if key_of(layout.block(position).digest) != block.key:
            what = "reasoning" if block.kind == Kind.THINKING else "answer"
            return case, change(_pattern_of(block, turn, position, sections), position, what)
    return case, []


def _pattern_of(said: Said, turn: Turn, position: int, sections: Sections) -> str:
    if turn.layout.kinds[position] != said.kind:
        return "removed"
    texts = [each.section for each in sections_at(turn.layout, position, sections) if not each.section.is_meta]
    text = "".join(each.text or "" for each in texts)
    shapes = shapes_of(text) if text else texts[0].shapes if len(texts) == 1 else ()
    return patterns.pattern_of_shapes(said.shapes, shapes)
