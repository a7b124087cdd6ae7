"""Edits to a template: the order of its text, its length, and its examples."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, groupby, pairwise

from msgspec.structs import replace

from breakwatch.core.verdict import Finding, Terms
from breakwatch.detector.cache.edits.edit import Edit, Stage, audiences
from breakwatch.detector.cache.edits.markers import MarkFixed, takes_markers
from breakwatch.detector.cache.edits.sections import what_varies
from breakwatch.detector.prompts.drafting import marker_words
from breakwatch.detector.prompts.parse.tokens import estimate_tokens
from breakwatch.detector.prompts.prompt import Prompt, Segment, Segments, Start, Tier, Traffic
from breakwatch.providers import Kind, Role

_MIN_RUN_TOKENS = 96  # less, such as a closing instruction, is not worth taking from its place
_MIN_MOVED_UP_TOKENS = 256  # in all, for a reordering to be worth its risk
_MIN_CONVERSATIONS = 3  # fewer do not show what is fixed
_LENGTHENED_FROM = 2 / 3  # of the minimum
_PADDING_MARGIN = 1.25  # our counts are estimates
_MIN_DRAWN = 3  # examples in a request
_MIN_DRAWN_SHARE = 0.25  # of the conversations, for each example of a pool. Rarer text may be one user's own
_PADDING = "This line only makes the prompt long enough to be cached.\n"

_Ranked = list[tuple[Tier, Segment]]


def _ranked(segments: Sequence[Segment], worst: Tier = Tier.FIXED) -> _Ranked:
    """Each with the tier that it is sorted by. A short run stays behind whatever it follows."""
    ranked: _Ranked = []
    for tier, group in groupby(segments, lambda segment: segment.tier):
        run = list(group)
        is_short = sum(segment.estimate for segment in run) < _MIN_RUN_TOKENS
        worst = max(tier, worst) if is_short else tier
        ranked += [(worst, segment) for segment in run]
    return ranked


def _in_order(prompt: Prompt, ranked: _Ranked, role: str) -> Segments:
    """As one item. Where the cache needs markers, each tier is a block of its own."""
    segments, last = list[Segment](), None
    for tier, segment in sorted(ranked, key=lambda pair: pair[0]):
        starts = Start.BLOCK if segments else Start.ITEM
        if segments and segments[-1].kind == segment.kind == Kind.TEXT:
            is_prefix = prompt.traits.caching == "prefix"
            if segment.starts != Start.BLOCK if is_prefix else (not segment.starts and tier == last):
                starts = Start.NOTHING
        segments.append(segment.placed(starts, role))
        last = tier
    return tuple(segments)


def _question(prompt: Prompt) -> range:
    """Where the last user message lies among the messages, if it is all text and media."""
    messages = prompt.body.messages
    start = max(
        (at for at, part in enumerate(messages) if (part.starts, part.role) == (Start.ITEM, Role.USER)), default=0
    )
    end = next((at for at in range(start + 1, len(messages)) if messages[at].starts == Start.ITEM), len(messages))
    return range(start, end)


class MoveFixedFirst(Edit):
    """Text only ever moves later, so nothing that a user wrote can get the authority of the system text."""

    name, stage, changes = "move_fixed_first", Stage.ORDER, "order"
    purpose = "Put [instructions] ahead of what changes with each request"
    undoes = "out_of_order", "system_changed: template"
    spells_markers = True

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        openings = [prompt for prompt in traffic.values() if prompt.parent not in traffic]
        moved = sum(cls._reordered(prompt, _question(prompt)) is not prompt for prompt in openings)
        return [cls()] if moved >= _MIN_CONVERSATIONS else []

    def apply(self, traffic: Traffic) -> None:
        questions: dict[int | None, range] = {}
        moved = {}
        for number, prompt in traffic.items():
            questions[number] = questions.get(prompt.parent) or _question(prompt)
            if (reordered := self._reordered(prompt, questions[number])) is not prompt:
                moved[number] = reordered
        MarkFixed().apply(marked := traffic | moved)
        traffic.update({number: marked[number] for number in moved})

    @staticmethod
    def _reordered(prompt: Prompt, question: range) -> Prompt:
        messages = prompt.body.messages
        before, asked, after = (
            messages[: question.start],
            messages[question.start : question.stop],
            messages[question.stop :],
        )
        is_plain = bool(asked) and asked[0].starts == Start.ITEM and (not after or after[0].starts == Start.ITEM)
        if not is_plain or any(part.role != Role.USER or part.kind in Kind.RESULTS for part in asked):
            before, asked, after = (), (), messages
        late_tools = prompt.body.tools if prompt.traits.system_first else []
        if _tokens_behind(_ranked([*prompt.body.system, *late_tools, *before, *asked])) < _MIN_MOVED_UP_TOKENS:
            return prompt
        system, own = _ranked(prompt.body.system), _ranked(asked)
        following = *_ranked(late_tools, Tier.OWN), *_ranked(before, Tier.OWN)[:1], *_ranked(asked, Tier.OWN)
        tiers = [tier for tier, _ in following]
        most_shared = Tier.FIXED if _is_mostly_fixed(before) else min([*tiers, Tier.OWN])  # after the system text
        kept = [pair for pair in system if pair[0] <= most_shared]
        lowered = [pair for pair in system if pair[0] > most_shared]
        setup = prompt.body.setup
        if lowered or _tokens_behind(kept):
            setup = prompt.in_cache_order(prompt.body.tools, _in_order(prompt, kept, Role.SYSTEM))
        if lowered or _tokens_behind(own):
            messages = (*before, *_in_order(prompt, [*lowered, *own], Role.USER), *after)
        is_same = setup is prompt.body.setup and messages is prompt.body.messages
        return prompt if is_same else prompt.with_segments(setup, messages)

    @property
    def title(self) -> str:
        return "Send the fixed text first, and what varies after it"

    def terms(self, prompt: Prompt) -> Terms:
        return MarkFixed().terms(prompt) if takes_markers(prompt) else {}

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        marker = f" {MarkFixed().words(terms)}" if "marker" in terms else ""
        return (
            f"Put the fixed text first, and move {what_varies(pattern)} after all of it.{marker} "
            "Reordering a prompt may change its answers, so check them."
        )

    def step_words(self, before: Prompt, after: Prompt, pattern: str | None) -> str:
        tiers = {segment.tier for segment in after.body.segments}
        names = {Tier.TENANT: "then the tenant's text, ", Tier.SHARED: "then the text that several requests share, "}
        between = "".join(name for tier, name in names.items() if tier in tiers)
        sentences = [f"Send the fixed text first, {between}and then what varies."]
        if len(after.body.setup) < len(before.body.setup):
            sentences.append("That takes some of the system text into the user's message.")
        if after.body.end - len(after.body.inside_blocks) > before.body.end - len(before.body.inside_blocks):
            sentences.append("Split the text into a block for each of those parts.")
        return " ".join([*sentences, marker_words(before, after) if takes_markers(after) else ""]).strip()


def _tokens_behind(ranked: _Ranked) -> int:
    """Those that come after text which is shared less."""
    worst = accumulate((tier for tier, _ in ranked), max)
    return sum(segment.estimate for (tier, segment), before in zip(ranked, worst, strict=True) if tier < before)


def _is_mostly_fixed(examples: Segments) -> bool:
    fixed = sum(segment.estimate for segment in examples if segment.tier == Tier.FIXED)
    return fixed >= _MIN_RUN_TOKENS and examples[0].tier == Tier.FIXED


class MoveInstructions(Edit):
    name, stage, changes = "move_instructions", Stage.SETUP, "order"
    purpose = "Send [instructions] in a form that can be cached"
    undoes = ("no_marker: instructions",)

    def apply(self, traffic: Traffic) -> None:
        for number, prompt in traffic.items():
            if prompt.uncached:
                origins = (part.origin and part.origin._replace(field="input") for part in prompt.uncached)
                moved = [replace(part, origin=next(origins), tier=Tier.FIXED) for part in prompt.uncached]
                setup = prompt.in_cache_order(prompt.body.tools, [*moved, *prompt.body.system])
                traffic[number] = prompt.with_segments(setup).but(uncached=())

    @property
    def title(self) -> str:
        return "Send the instructions as a developer message"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return "This model does not cache `instructions`. Send the text as a leading developer message."


class Lengthen(Edit):
    name, stage, changes, takes = "lengthen", Stage.SHARING, "content", "TOKENS"
    purpose = "Make [instructions] long enough to be cached"

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        openings = [prompt for prompt in traffic.values() if prompt.parent not in traffic]
        if len(openings) < _MIN_CONVERSATIONS:
            return []
        sizes = sorted(prompt.tokens_at(prompt.body.end_of(Tier.FIXED)) for prompt in openings)
        fixed, minimum = sizes[len(sizes) // 10], openings[-1].traits.minimum
        tokens = round((minimum - fixed) * _PADDING_MARGIN + minimum * 0.02)
        return [cls(str(tokens))] if minimum * _LENGTHENED_FROM <= fixed < minimum else []

    def apply(self, traffic: Traffic) -> None:
        """The padding is filler, which the user is to replace with something of use."""
        first = next(iter(traffic.values()))
        estimate = round(int(self.argument or 0) * max(1, first.sizing.estimates[-1] / (first.sizing.size or 1)))
        text = _PADDING * (estimate // estimate_tokens(_PADDING) + 1)
        for number, prompt in traffic.items():
            segments, start = list(prompt.body.segments), prompt.body.setup_end
            end = prompt.body.end_of(Tier.FIXED)
            end = next((at for at in range(end, 0, -1) if segments[at - 1].kind == Kind.TEXT), 0)
            if end:
                padding = Segment.made_up(text, segments[end - 1].role, Start.NOTHING, estimate)
                segments.insert(end, replace(padding, tier=Tier.FIXED))
                start += end <= start
                traffic[number] = prompt.with_segments(segments[:start], segments[start:])

    def mends(self, finding: Finding) -> bool:
        return finding.cause == "below_minimum"

    @property
    def title(self) -> str:
        return f"Lengthen the fixed text by {int(self.argument or 0):,} tokens"

    def terms(self, prompt: Prompt) -> Terms:
        return {"minimum": f"{prompt.traits.minimum:,}"}

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return (
            f"The fixed text is short of this model's minimum of {terms['minimum']} tokens, so none of it is "
            f"cached. Add at least {int(self.argument or 0):,} fixed tokens, such as another example, and confirm "
            "the count with the provider."
        )


class SameExamples(Edit):
    """For a section that draws a few examples at random from a small pool."""

    name, stage, changes, takes = "same_examples", Stage.SETUP, "content", "SECTION"
    purpose = "Send the same examples in all of [prompts]"

    @classmethod
    def found_in(cls, traffic: Traffic) -> Iterable[Edit]:
        openings = [prompt for prompt in traffic.values() if prompt.parent not in traffic]
        names = {part.name for prompt in openings for part in prompt.body.system if part.tier == Tier.OWN}
        return [cls(name) for name in sorted(names) if cls(name)._pool(openings)]

    def _is_drawn(self, segment: Segment) -> bool:
        return (segment.name, segment.tier, segment.role) == (self.argument, Tier.OWN, Role.SYSTEM)

    def _draw(self, prompt: Prompt) -> list[Segment]:
        return list(filter(self._is_drawn, prompt.body.setup))

    def _pool(self, prompts: Sequence[Prompt]) -> dict[int, Segment]:
        """By their trimmed hashes. Text that is switched on and off keeps its order, and may contradict itself."""
        draws = list(map(self._draw, prompts))
        counts = Counter(part.trimmed for draw in draws for part in draw)
        least = max(_MIN_CONVERSATIONS, len(draws) * _MIN_DRAWN_SHARE)
        pool = {part.trimmed: part for draw in draws for part in draw if counts[part.trimmed] >= least}
        drawn = [[part.trimmed for part in draw if part.trimmed in pool] for draw in draws]
        pairs = {pair for draw in drawn for pair in pairwise(draw)}
        is_shuffled = any((second, first) in pairs for first, second in pairs)
        return pool if is_shuffled and min(map(len, drawn)) >= _MIN_DRAWN else {}

    def apply(self, traffic: Traffic) -> None:
        audience = audiences(traffic, lambda prompt: [part.trimmed for part in self._draw(prompt)])
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for number in traffic:
            groups[audience[number]].append(number)
        tier = Tier.TENANT if len(groups) > 1 else Tier.FIXED
        for numbers in groups.values():
            pool = self._pool([traffic[number] for number in numbers])
            for number in numbers if pool else ():
                setup = traffic[number].body.setup
                taken = [at for at, part in enumerate(setup) if self._is_drawn(part) and part.trimmed in pool]
                starts = [setup[taken[0]].starts, *[Start.NOTHING] * len(pool)]
                whole = [replace(part, tier=tier).placed(starts[at]) for at, part in enumerate(pool.values())]
                after = [part for at, part in enumerate(setup) if at > taken[0] and at not in taken]
                parts = [*setup[: taken[0]], *whole, *after]
                gist = hash(tuple(part.trimmed for part in parts if part.name == self.argument))  # of the new section
                parts = [replace(part, gist=gist) if part.name == self.argument else part for part in parts]
                traffic[number] = traffic[number].with_segments(parts)

    @property
    def title(self) -> str:
        return f"Send the whole pool of {self.argument}, in one order"

    def words(self, terms: Terms, pattern: str | None = None) -> str:
        return (
            "Each request draws some passages from a small pool, and shuffles them. Send all of the pool, in one "
            "order: reading it from the cache costs less than paying for a part of it each time."
        )
