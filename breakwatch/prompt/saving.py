"""A conversation as plain JSON. Later releases must read it, so `version` rises with any change of meaning."""

import base64
import json
from collections.abc import Collection
from typing import Any, Literal

import msgspec

_BYTES = "$breakwatch.bytes"


class SavedSystem(msgspec.Struct):
    winner: str | None  # which argument replaced the default prompt
    is_prompt: bool  # or else it was text
    texts: dict[str, str | None]  # by zone and name
    betas: list[str]


class Saved(msgspec.Struct):
    """Messages and tools are JSON within a string: a `jsonb` column would reorder their keys, and lose the cache."""

    version: Literal[1]
    options: dict[str, Any]  # the arguments that were plain data
    code: list[str]  # the names of those that were functions or prompts
    system: SavedSystem | None
    messages: str
    built: int
    tails: list[tuple[int, int]]
    pending: list[str]
    updates: dict[str, str | None]
    mode: str | None
    late_tools: str


def as_json(saved: Saved) -> dict[str, Any]:
    state: dict[str, Any] = json.loads(json.dumps(msgspec.to_builtins(saved)))
    return state


def checked(given: object) -> Saved:
    try:
        return msgspec.convert(given, Saved)
    except msgspec.ValidationError as error:
        raise ValueError(f"this is not what Conversation.save() gave, or a later release saved it: {error}") from None


def held_for_code(saved: Saved, given: Collection[str]) -> dict[str, Any]:
    """What each function that is not given again had returned."""
    missing = [name for name in saved.code if name not in given]
    if saved.system is None:
        if missing:
            raise ValueError(f"this conversation has no request yet, so give restore() its `{missing[0]}` again")
        return {}
    texts = saved.system.texts
    held = {"betas": saved.system.betas, "append": texts.get("conversation append")}
    return {name: held.get(name, texts.get(f"project {name}")) for name in missing}


def as_text(value: Any) -> str:
    return json.dumps(value, default=lambda data: {_BYTES: base64.b64encode(data).decode()})


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=lambda each: base64.b64decode(each[_BYTES]) if _BYTES in each else each)
