"""Everything about a request, other than its prompt, that bears on the cache."""

import json
from typing import Any

import msgspec

from breakwatch.detector.blocks import key_of, storable, utf8

_MAX_SHOWN = 120


class Context(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Stored as it is, so fields may be added but not renamed. See `dialects.base.Options` for their meaning."""

    dialect: str
    url: str = ""
    host: str = ""
    model: str | None = None
    settings: dict[str, int] = {}  # hashes of the values that are not defaults
    shown: dict[str, str] = {}  # the values, if text is kept
    automatic_marker: float | None = None
    explicit_only: bool = False
    lifetime: float = 0
    continues: str | None = None
    conversation: str | None = None
    inherits_setup: bool = False
    keeps_thinking: bool = False
    named_cache: bool = False
    session: int = 0  # hash of the session id that the client sent
    agent: int = 0  # hash of a sub-agent's id


def setting_hash(name: str, value: Any) -> int:
    # A schema is rendered into the prompt in the order sent. Other settings are plain options.
    return key_of(utf8(json.dumps(value, sort_keys=name != "output format")))


def setting_text(value: Any) -> str:
    return storable((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_MAX_SHOWN])
