"""Some servers keep their own answer in the cache, so a turn that replays it differently pays for it again."""

from itertools import pairwise

from breakwatch.core.verdict import Finding
from breakwatch.detector.diff import patterns
from breakwatch.detector.diff.changes import sections_at
from breakwatch.detector.hashes import key_of
from breakwatch.detector.judging import findings, thresholds
from breakwatch.detector.judging.misses import ancestors
from breakwatch.detector.judging.outcome import Facts, Outcome
from breakwatch.detector.lineage.parents import Parent
from breakwatch.detector.parse.shapes import shapes_of
from breakwatch.detector.parse.turn import Turn
from breakwatch.providers import Kind, Role


def lost_answer(facts: Facts, parent: Parent) -> Outcome | None:
    """For a turn that read its parent's prompt."""
    turn, layout, older = facts.turn, facts.turn.layout, parent.turn
    read, output = turn.measured_read, older.usage.output or 0
    if turn.rules.caching != "prefix" or not read or not older.cached_is_measured:
        return None
    after = layout.roles[parent.end :]
    end = parent.end + len(after) - len(after.lstrip(Role.ASSISTANT))
    replayed = turn.tokens_at(end) - turn.tokens_at(min(parent.end, end)) if after else 0
    reusable = min(turn.size, older.size + min(output, round(replayed * (1 + thresholds.PLACE_ERROR))))
    if read < older.size - turn.rules.rounding or reusable - read < thresholds.MIN_ANSWER_LOSS_TOKENS:
        return None
    is_new_question = layout.last_user_text >= parent.end
    if is_new_question and (output > replayed * 2 or any(each.kind == Kind.THINKING for each in older.reply.said)):
        return None  # chat templates drop earlier reasoning here, whatever the client sends
    if finding := _difference(facts, older, parent.end, end):
        return Outcome(reusable, read, [finding])
    if any(_has_read_answer(*pair) for pair in pairwise(ancestors(older, facts.history))):
        return Outcome(reusable, read, [findings.at_position("provider_miss", turn, parent.end + 1, case="answer")])
    return None


def _has_read_answer(child: Turn, parent: Turn) -> bool:
    output = parent.usage.output or 0
    least = max(thresholds.TEMPLATE_OPENING_TOKENS, output // 2)
    return parent.cached_is_measured and least <= (child.measured_read or 0) - parent.size <= output + least


def _difference(facts: Facts, older: Turn, start: int, end: int) -> Finding | None:
    layout = facts.turn.layout
    for position, said in zip(range(start, end), older.reply.said, strict=False):
        block = layout.placed(position).block
        if key_of(block.digest) == said.key:
            continue
        pattern = "removed"
        if block.kind == said.kind:
            sections = [each.section for each in sections_at(layout, position, facts.texts.sections)]
            texts = [each for each in sections if not each.is_meta]
            text = "".join(each.text or "" for each in texts)
            shapes = shapes_of(text) if text else texts[0].shapes if len(texts) == 1 else ()
            pattern = patterns.pattern_of_shapes(said.shapes, shapes)
        case = "reasoning" if said.kind == Kind.THINKING else "answer"
        section = f"the previous {case}"
        return findings.at_position(
            "history_changed", facts.turn, position + 1, pattern=pattern, section=section, case=case
        )
    return None
