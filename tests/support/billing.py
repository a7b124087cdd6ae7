"""Traffic that can be sent again with other markers, and its bill from the tests' own cache and list prices."""

import json
from datetime import timedelta
from itertools import product
from typing import NamedTuple

from tests.support import replies
from tests.support.cache import Cache
from tests.support.chat import MODELS, Chat, prose
from tests.support.log import START

SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43200}
_WRITE = {"5m": 1.25, "30m": 1.25, "1h": 2, "12h": 2.5}  # multiples of the input price
_READ = 0.1
SONNET_USD = 3e-6


def text(seed, tokens):
    return prose(seed, tokens + 10)[: 4 * tokens - 2] + "."


class Call(NamedTuple):
    at: float
    system: tuple  # a text for each block
    messages: tuple  # texts, the user's first
    tools: tuple = ()  # descriptions
    release: str | None = None

    def tool_list(self):
        schema = {"type": "object"}
        return [{"name": f"tool_{n}", "description": each, "input_schema": schema} for n, each in enumerate(self.tools)]


def one_shots(system, gaps, *, tools=(), tokens=300, start=0):
    calls, now = [], start
    for gap in gaps:
        now += gap
        calls.append(Call(now, tuple(system), (text(("question", now), tokens),), tuple(tools)))
    return calls


def conversation(system, gaps, *, tokens=200, start=0):
    calls, now, messages = [], start, ()
    for gap in gaps:
        now += gap
        messages += (text(("question", start, now), tokens),)
        calls.append(Call(now, tuple(system), messages))
        messages += (text(("answer", start, now), 50),)
    return calls


def markers_of(step):
    return {each["at"]: each["ttl"] for each in step["markers"]}


class Endpoint(NamedTuple):
    """Markers are given as {path: lifetime}. On OpenAI, no marker on "last" means explicit mode."""

    dialect: str = "anthropic"
    model: str | None = None

    @property
    def _model(self):
        return self.model or MODELS[self.dialect]

    def _paths(self, call):
        """Of every block."""
        key = "input" if self.dialect == "responses" else "messages"
        is_openai = self.dialect in ("chat", "responses")  # their system text is the first message
        system = f"{key}[0].content" if is_openai else "system"
        return [
            *(f"tools[{number}]" for number in range(len(call.tools))),
            *(f"{system}[{number}]" for number in range(len(call.system))),
            *(f"{key}[{number + is_openai}].content[0]" for number in range(len(call.messages))),
        ]

    def _lifetimes(self, call, markers):
        """For each block. A path may leave out the index of an only block, and one that matches none is an error."""
        paths = self._paths(call)
        ttls = [None] * len(paths)
        for at, ttl in markers.items():
            ttls[-1 if at == "last" else paths.index(at if at.endswith("]") else f"{at}[0]")] = ttl
        return ttls

    def _served(self, calls, markers):
        """Each call in the order of time, with its usage and the tokens written for each lifetime."""
        cache = Cache()
        for call in sorted(calls, key=lambda each: each.at):
            texts = [*map(json.dumps, call.tool_list()), *(each + "\0" for each in (*call.system, *call.messages))]
            ttls = self._lifetimes(call, markers)
            blocks = [(each, SECONDS.get(ttl, 0)) for each, ttl in zip(texts, ttls, strict=True)]
            usage = cache.at_markers(self._model, blocks, call.at)
            written, done = dict.fromkeys(SECONDS, 0), usage.read
            for count, ttl in enumerate(ttls, 1):
                end = sum(map(len, texts[:count])) // 4
                if ttl and usage.write and end > done and end >= 1024:
                    written[ttl], done = written[ttl] + end - done, end
            yield call, usage, written

    def bill(self, calls, markers):
        """In uncached tokens."""
        return sum(
            usage.input - usage.read - usage.write + usage.read * _READ + sum(_WRITE[t] * n for t, n in written.items())
            for _, usage, written in self._served(calls, markers)
        )

    def cheapest(self, calls):
        """Claude's bill with the best of all the sets of markers that it allows."""
        paths, bills = [*self._paths(calls[0]._replace(messages=())), "last"], []
        for ttls in product((None, "5m", "1h"), repeat=len(paths)):
            markers = {at: ttl for at, ttl in zip(paths, ttls, strict=True) if ttl}
            if len(markers) <= 4 and list(markers.values()) == sorted(markers.values()):  # "1h" sorts before "5m"
                bills.append(self.bill(calls, markers))
        return min(bills)

    def log(self, calls, markers, tags=None):
        url, lines = Chat(model=self.model).url(self.dialect), []
        for call, usage, written in self._served(calls, markers):
            reply = replies.whole(self.dialect, f"{call.at}", self._model, "Done.", usage)
            counts = reply["usage"]
            if self.dialect == "anthropic":
                counts["cache_creation"] = {f"ephemeral_{ttl}_input_tokens": written[ttl] for ttl in ("5m", "1h")}
            elif self.dialect != "converse":
                details = counts.get("input_tokens_details") or counts["prompt_tokens_details"]
                details["cache_write_tokens"] = usage.write
            time = (START + timedelta(seconds=call.at)).isoformat()
            line = {"time": time, "first_byte": 0.5, "duration": 1, "url": url, "response": reply}
            line["request"] = self._body(call, self._lifetimes(call, markers))
            lines.append(line | {"breakwatch": {"release": call.release}, "tags": tags or {}})
        return "".join(json.dumps(line) + "\n" for line in lines)

    def _body(self, call, ttls):
        tool_ttls, text_ttls = ttls[: len(call.tools)], ttls[len(call.tools) :]
        is_openai = self.dialect in ("chat", "responses")
        if is_openai:
            *text_ttls, last = text_ttls
            text_ttls.append(None)
        blocks = [self._blocks(*each) for each in zip((*call.system, *call.messages), text_ttls, strict=True)]
        system = [block for each in blocks[: len(call.system)] for block in each]
        messages = [
            {"role": "assistant" if number % 2 else "user", "content": each}
            for number, each in enumerate(blocks[len(call.system) :])
        ]
        if self.dialect == "converse":
            return {"system": system, "messages": messages}
        if is_openai:
            options = {"prompt_cache_options": {"ttl": last} if last else {"mode": "explicit"}}
            key = "input" if self.dialect == "responses" else "messages"
            body = {"model": self._model, key: [{"role": "developer", "content": system}, *messages]}
            return body if last == "30m" else body | options
        tools = [tool | _cache_control(ttl) for tool, ttl in zip(call.tool_list(), tool_ttls, strict=True)]
        return {"model": self._model, "max_tokens": 100, "tools": tools, "system": system, "messages": messages}

    def _blocks(self, said, ttl):
        if self.dialect == "converse":
            return [{"text": said}, *([{"cachePoint": {"type": "default", **_long(ttl)}}] if ttl else [])]
        if self.dialect == "anthropic":
            return [{"type": "text", "text": said, **_cache_control(ttl)}]
        marker = {"prompt_cache_breakpoint": {"mode": "explicit", **_long(ttl)}} if ttl else {}
        return [{"type": "input_text" if self.dialect == "responses" else "text", "text": said, **marker}]


def _long(ttl):
    return {"ttl": ttl} if ttl in ("1h", "12h") else {}


def _cache_control(ttl):
    return {"cache_control": {"type": "ephemeral", **_long(ttl)}} if ttl else {}
