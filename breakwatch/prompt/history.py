"""A conversation's messages, which only ever grow."""

from collections.abc import Sequence
from typing import Any

from breakwatch.core import plain
from breakwatch.prompt import wire
from breakwatch.prompt.markers import Place
from breakwatch.prompt.wire import Json
from breakwatch.providers import MARKER_KEYS

Position = tuple[int, int]  # a message, and a block in it


def reminder(text: str) -> str:
    return f"<system-reminder>\n{text}\n</system-reminder>"


class History:
    def __init__(self, api: wire.Anthropic) -> None:
        self.messages: list[Json] = []
        self._api = api
        self.built = 0  # messages that have been in a request
        self.tails: list[Position] = []  # where the last two requests that differed had their last marker

    def add(self, given: Any) -> None:
        """Text becomes a block at once, so that a marker can come and go with no other change."""
        message = {"role": "user", "content": given} if isinstance(given, str) else plain.copy_of(given)
        if not isinstance(message, dict):
            raise TypeError(f"a message is text, a mapping or an SDK object, not {type(given).__name__}")
        if message.get("role") == "assistant" and "stop_reason" in message:  # a whole Anthropic response
            message = {"role": "assistant", "content": message["content"]}
        if key := self._api.content_key(message):
            content = message.get(key)
            if isinstance(content, str) and content:
                message[key] = [self._api.text(content)]
            elif isinstance(content, list):
                blocks = ({name: block[name] for name in block if name not in MARKER_KEYS} for block in content)
                message[key] = [block for block in blocks if block]
        self.messages.append(message)

    def open_with(self, texts: Sequence[str]) -> None:
        """Puts `texts` at the start of the first user message, unless a request has been built."""
        if texts and not self.built:
            blocks = [self._api.text(text) for text in texts]
            if self._is_from_user(self.messages[0]):
                self.messages[0]["content"][:0] = blocks
            else:
                self.messages.insert(0, {"role": "user", "content": blocks})

    def append_text(self, messages: list[Json], texts: Sequence[str]) -> None:
        """To the newest of `messages` where that keeps the cache, and otherwise as one more."""
        blocks = [self._api.text(text) for text in texts]
        if self._is_from_user(messages[-1]) and (self._api.extends_messages or len(messages) > self.built):
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": "user", "content": blocks})

    def _is_from_user(self, message: Json) -> bool:
        return message.get("role") == "user" and isinstance(message.get("content"), list)

    def snapshot(self) -> tuple[list[Json], list[Place], int]:
        """A copy to send; in it, the tail and the previous tail; and how many blocks lie between the two."""
        self.built = len(self.messages)
        if (tail := self._last_markable()) and tail not in self.tails:
            self.tails = [tail, *self.tails[:1]]
        messages = plain.copy_of(self.messages)
        places = [(self._blocks(messages[message]), block) for message, block in self.tails]
        if len(places) < 2:
            return messages, places, 0
        (last, last_block), (previous, previous_block) = self.tails
        return messages, places, sum(map(_size, messages[previous:last])) + last_block - previous_block

    def _blocks(self, message: Json) -> list[Json]:
        blocks = message.get(self._api.content_key(message) or "")
        return blocks if isinstance(blocks, list) else []

    def _last_markable(self) -> Position | None:
        for at in reversed(range(len(self.messages))):
            for index, block in reversed(list(enumerate(self._blocks(self.messages[at])))):
                if self._api.can_mark(block):
                    return at, index
        return None


def _size(message: Json) -> int:
    return max(1, sum(len(member) for member in message.values() if isinstance(member, list)))
