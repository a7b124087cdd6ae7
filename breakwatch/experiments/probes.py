"""Requests of filler text, designed so that the fit can learn an endpoint's traits from their figures or their waits.

They form a ladder of prompt sizes, each with its own text. On every rung:

* a conversation goes on for two more turns, which shows whether a prefix of that size and a marker in the messages
  are read;
* a new conversation has the same system text, which shows the same for a marker on that text;
* on the upper rungs, another has a changed tool, and reads the system text only if that comes first. The lower rungs
  have no tool, since a provider adds hundreds of tokens of its own to a prompt that has one.
"""

import random
from collections.abc import Iterator

from breakwatch.detector import LARGEST_MINIMUM
from breakwatch.experiments.spending import Outgoing
from breakwatch.experiments.target import Target, Unsendable, new_run_id
from breakwatch.providers import calling, writing

_RUNGS = 400, 800, 1400, 2800  # tokens. Each lies between two of the minimums that providers have
_SYSTEM_SHARE, _FIRST_WITH_TOOL = 0.6, 2800
# Each is one token to the usual tokenizers, and four characters with its blank.
_WORDS = (
    "air arm art bag bed box bus car cat cup day dog egg eye fox hat ice key leg map oil pen sea sky sun tea".split()
)


def probes_for(target: Target, model: str, dialect: str) -> list[Outgoing]:
    """The smallest first, so that a server with a short context still answers some. Raises `Unsendable`."""
    if api := calling.unsupported_api(dialect):
        raise Unsendable(f"verify cannot call {api}")
    traits, run_id = target.traits_of(model, dialect), new_run_id()
    is_marked = traits.caching in ("markers", "breakpoints") or dialect == "anthropic"
    marker = writing.marker_for(traits, dialect, None) if is_marked and dialect != "gemini" else None
    # On the top rung, even the system text must be long enough to be cached.
    top = round(max(LARGEST_MINIMUM, traits.minimum) * 1.1 / _SYSTEM_SHARE)
    requests = []
    for size in (*_RUNGS, top):
        for tool, texts in _rung(size):
            marked = [(text, marker if at in (0, len(texts) - 1) else None) for at, text in enumerate(texts)]
            request = writing.made_up_request(dialect, tool, marked)
            requests.append(target.outgoing(request, dialect, model, run_id, None, {}))
    return requests


def _rung(size: int) -> Iterator[tuple[str | None, list[str]]]:
    """For each request its tool's description, and its texts: the system's, the user's, and so on.

    The fit believes nothing that only one request shows, so an upper rung asks each question twice.
    """
    chance = random.Random(size)

    def filler(tokens: float) -> str:
        return " ".join(chance.choices(_WORDS, k=round(tokens))) + "."

    is_upper = size >= _FIRST_WITH_TOOL
    tool, texts = filler(8) if is_upper else None, [filler(size * _SYSTEM_SHARE), filler(size * (1 - _SYSTEM_SHARE))]
    for _ in range(3):
        yield tool, texts
        texts = [*texts, filler(4), filler(8)]
    for other_tool in [tool, tool, filler(8), filler(8)] if is_upper else [tool]:
        yield other_tool, [texts[0], filler(8)]
