"""A naive prompt cache, written apart from breakwatch's model of one. A token is four characters."""

import json
from bisect import bisect_left
from typing import NamedTuple

MINIMUM = 1024
LOOKBACK = 20


class Usage(NamedTuple):
    input: int
    read: int
    write: int


def _listed(value):
    return [{"type": "text", "text": value}] if isinstance(value, str) else value or []


def blocks_of(body):
    """[text, lifetime of its marker or 0] in cache order."""
    parts = [*body.get("tools", []), *body.get("toolConfig", {}).get("tools", [])]
    parts += _listed(body.get("system") or body.get("instructions") or body.get("systemInstruction", {}).get("parts"))
    for message in _listed(body.get("messages") or body.get("input") or body.get("contents")):
        parts += _listed(message.get("content") or message.get("parts")) or [message]
    blocks = []
    for part in parts:
        marker = part.get("cache_control") or part.get("cachePoint")
        if "cachePoint" not in part:
            rest = {key: value for key, value in part.items() if key != "cache_control"}
            blocks.append([part["text"] + "\0" if "text" in part else json.dumps(rest), 0])
        if marker:
            blocks[-1][1] = 3600 if marker.get("ttl") == "1h" else 300
    if body.get("cache_control"):
        blocks[-1][1] = 300
    return blocks


def _common_length(one, other):
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[: at + 1] != other[: at + 1])


class Cache:
    def __init__(self):
        self._entries = {}  # (model, prefix) -> (last used, lifetime)

    def use(self, model, body, now=0):
        return (self.at_markers if "claude" in model else self._anywhere)(model, blocks_of(body), now)

    def _expire(self, now):
        self._entries = {key: entry for key, entry in self._entries.items() if now - entry[0] <= entry[1]}

    def at_markers(self, model, blocks, now):
        self._expire(now)
        prefixes = [""]
        for text, _ in blocks:
            prefixes.append(prefixes[-1] + text)
        marked = {at: life for at, (_, life) in enumerate(blocks, 1) if life and len(prefixes[at]) >= 4 * MINIMUM}
        reachable = {at for mark in marked for at in range(max(1, mark - LOOKBACK + 1), mark + 1)}
        hit = max((at for at in reachable if (model, prefixes[at]) in self._entries), default=0)
        if hit:
            self._entries[model, prefixes[hit]] = now, self._entries[model, prefixes[hit]][1]
        self._entries.update({(model, prefixes[at]): (now, life) for at, life in marked.items()})
        read = len(prefixes[hit]) // 4
        return Usage(len(prefixes[-1]) // 4 + 3, read, len(prefixes[max(marked, default=0)]) // 4 - read)

    def _anywhere(self, model, blocks, now):
        self._expire(now)
        prompt = "".join(text for text, _ in blocks)
        earlier = [old for name, old in self._entries if name == model]
        read = max((_common_length(prompt, old) for old in earlier), default=0) // 4 // 64 * 64
        self._entries[model, prompt] = now, 1800
        return Usage(len(prompt) // 4 + 3, read if read >= MINIMUM else 0, 0)
