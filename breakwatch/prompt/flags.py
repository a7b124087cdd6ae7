"""A check for tests: which flags reach the static prefix."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from breakwatch.prompt import resolving
from breakwatch.prompt.sections import Prompt


def splitting_sections(build: Callable[..., Prompt], /, **flags: Iterable[Any]) -> dict[str, list[str]]:
    """Calls `build` with every combination of the flags' values, which are also the `state` of its sections.

    Gives each static section or listed tool that differs, with the flags that make it so. Empty means one prefix.
    """
    choices = [list(values) for values in flags.values()]
    if not choices or not all(choices):
        raise ValueError("give at least one flag, and at least one value for each")
    built = {}
    for picks in itertools.product(*(range(len(values)) for values in choices)):
        chosen = {flag: values[pick] for flag, values, pick in zip(flags, choices, picks, strict=True)}
        built[picks] = resolving.run(_static_prefix(build(**chosen)), chosen)
    splits: dict[str, set[str]] = {}
    for picks, prefix in built.items():
        for at, flag in enumerate(flags):
            other = built[(*picks[:at], 0, *picks[at + 1 :])]
            differing = [name for name in {**prefix, **other} if prefix.get(name) != other.get(name)]
            orders = [name for name in prefix if name in other], [name for name in other if name in prefix]
            for name in differing + [name for name, was in zip(*orders, strict=True) if name != was]:
                splits.setdefault(name, set()).add(flag)
    return {name: [flag for flag in flags if flag in causes] for name, causes in sorted(splits.items())}


def _static_prefix(prompt: Prompt) -> resolving.Steps[dict[str, str]]:
    sections = [section for section in prompt._sections if section.zone == "shared"]
    texts = yield [section.content for section in sections]
    return {
        **{f"tools > {name}": repr(tool._definition()) for name, tool in prompt._tools._listed.items()},
        **{f"system > {section.name}": text for section, text in zip(sections, texts, strict=True) if text},
    }
