"""What a dialect turns a provider's JSON into: parts of a prompt, each with a role and a kind."""

from dataclasses import dataclass
from typing import Final

MEDIA_PREFIX = "breakwatch-digest:"  # with a hash, it stands for the bytes of an image or a file


class Role:
    """One letter each, so that a prompt's roles are a string and are searched at C speed. The letters are stored."""

    TOOLS: Final = "t"
    SYSTEM: Final = "s"
    USER: Final = "u"
    ASSISTANT: Final = "a"


class Kind:
    """One letter each, as for `Role`."""

    TEXT: Final = "t"
    TOOL: Final = "d"
    DEFERRED_TOOL: Final = "l"
    CALL: Final = "c"
    RESULT: Final = "r"
    RESULT_WITH_IMAGE: Final = "R"
    THINKING: Final = "k"
    IMAGE: Final = "i"
    FILE: Final = "f"
    COMPACTION: Final = "z"
    BILLING: Final = "b"
    SETTING: Final = "e"
    FOLD: Final = "m"  # many messages that were not read
    OTHER: Final = "o"

    RESULTS: Final = RESULT + RESULT_WITH_IMAGE


@dataclass(slots=True)
class Part:
    """One unit of prompt, with its text: a tool, a piece of text, a tool call or its result, an image."""

    role: str
    kind: str
    text: str
    meta: str = ""  # the other fields that the provider renders, as canonical JSON
    path: str = ""  # from the tool or message that holds it
    name: str = ""
    identity: str = ""  # a call id or a signature: what survives when a client replays a reply
    marker: float | None = None  # the marker's lifetime in seconds; 0 for the provider's default
    hidden_tokens: int = 0  # what media or encrypted content adds

    @property
    def is_block(self) -> bool:
        """An empty part only carries a marker."""
        return bool(self.text or self.meta)
