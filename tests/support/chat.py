"""One conversation, written as a request in each dialect."""

import copy
import json
import random
from dataclasses import dataclass, field

MARK = {"type": "ephemeral"}
POINT = {"cachePoint": {"type": "default"}}
CLAUDE = "claude-sonnet-4-6"
MODELS = {
    "anthropic": CLAUDE,
    "chat": "gpt-4.1",
    "responses": "gpt-4.1",
    "converse": "us.anthropic.claude-sonnet-4-6",
    "invoke": "us.anthropic.claude-sonnet-4-6",
    "vertex": CLAUDE,
    "azure": "gpt-4.1",
    "gemini": "gemini-2.5-flash",
}
DIALECTS = list(MODELS)
_BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model/{}"
_URLS = {
    "anthropic": "https://api.anthropic.com/v1/messages",
    "chat": "https://api.openai.com/v1/chat/completions",
    "responses": "https://api.openai.com/v1/responses",
    "converse": _BEDROCK + "/converse",
    "invoke": _BEDROCK + "/invoke",
    "vertex": "https://us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5"
    "/publishers/anthropic/models/{}:rawPredict",
    "azure": "https://example.openai.azure.com/openai/deployments/{}/chat/completions",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/models/{}:generateContent",
}
_WORDS = "check order refund ticket note record reply policy account team store parcel price limit review".split()
_WORDS += ["the", "a", "of", "to"]


def prose(seed, words=400):
    pick = random.Random(str(seed)).choices
    return "\n".join(" ".join(pick(_WORDS, k=10)).capitalize() + "." for _ in range(words // 10))


@dataclass
class Chat:
    sections: dict = field(default_factory=lambda: {name: prose(name) for name in ("Role", "Rules", "Environment")})
    tools: dict = field(default_factory=lambda: {name: prose(name, 60) for name in ("read", "search", "write")})
    messages: list = field(default_factory=list)  # texts, the user's first
    model: str | None = None
    marked: bool = True
    extra: dict = field(default_factory=dict)

    def ask(self, text=None):
        self.messages.append(text or prose((len(self.messages), self.messages[:1]), 150))
        return self

    def copy(self):
        return copy.deepcopy(self)

    @property
    def system(self):
        return "\n\n".join(f"## {name}\n{text}" for name, text in self.sections.items())

    def url(self, dialect):
        return _URLS[dialect].format(self.model or MODELS[dialect])

    def body(self, dialect="anthropic"):
        shape = {"invoke": "hosted", "vertex": "hosted", "azure": "chat"}.get(dialect, dialect)
        return {**getattr(self, f"_{shape}")(self.model or MODELS[dialect]), **self.extra}

    def _turns(self, assistant="assistant"):
        return [(assistant if index % 2 else "user", text) for index, text in enumerate(self.messages)]

    def _functions(self, schema_key):
        schema = {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}}
        return [
            {"name": name, "description": text, schema_key: json.loads(json.dumps(schema))}
            for name, text in self.tools.items()
        ]

    def _anthropic(self, model):
        system = [{"type": "text", "text": self.system}]
        messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in self._turns()]
        if self.marked:
            system[-1]["cache_control"] = messages[-1]["content"][-1]["cache_control"] = MARK
        tools = self._functions("input_schema")
        return {"model": model, "max_tokens": 100, "tools": tools, "system": system, "messages": messages}

    def _hosted(self, model):
        body = self._anthropic(model)
        del body["model"]
        return {**body, "anthropic_version": "bedrock-2023-05-31"}

    def _chat(self, model):
        messages = [{"role": role, "content": text} for role, text in [("system", self.system), *self._turns()]]
        tools = [{"type": "function", "function": each} for each in self._functions("parameters")]
        return {"model": model, "tools": tools, "messages": messages}

    def _responses(self, model):
        tools = [{"type": "function", **each} for each in self._functions("parameters")]
        items = [{"role": role, "content": text} for role, text in self._turns()]
        return {"model": model, "tools": tools, "instructions": self.system, "input": items}

    def _converse(self, model):
        messages = [{"role": role, "content": [{"text": text}]} for role, text in self._turns()]
        messages[-1]["content"] += [POINT] * self.marked
        tools = [
            {"toolSpec": {**each, "inputSchema": {"json": each["inputSchema"]}}}
            for each in self._functions("inputSchema")
        ]
        system = [{"text": self.system}, *[POINT] * self.marked]
        return {"toolConfig": {"tools": tools}, "system": system, "messages": messages}

    def _gemini(self, model):
        return {
            "tools": [{"functionDeclarations": self._functions("parameters")}],
            "systemInstruction": {"parts": [{"text": self.system}]},
            "contents": [{"role": role, "parts": [{"text": text}]} for role, text in self._turns("model")],
        }
