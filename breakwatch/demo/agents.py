"""The same agent twice: as such agents are often first written, and rebuilt on `breakwatch.prompt`."""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import Any

from breakwatch import prompt
from breakwatch.demo import workplace as given
from breakwatch.demo.provider import Provider
from breakwatch.demo.workplace import Workplace

Json = dict[str, Any]
_MARKER = {"cache_control": {"type": "ephemeral"}}


class Agent(ABC):
    def __init__(self, provider: Provider, workplace: Workplace) -> None:
        self._provider, self.workplace = provider, workplace

    def ask(self, question: str) -> None:
        self.add("user", {"type": "text", "text": question})
        while True:
            reply = self.send(self.request())
            self.add("assistant", reply)
            if reply["type"] != "tool_use":
                return
            result = given.read_file(reply["input"]["path"])
            self.add("user", {"type": "tool_result", "tool_use_id": reply["id"], "content": result})

    def send(self, request: Json) -> Json:
        block = self._provider.answer({**request, "max_tokens": 1024}, output_tokens=120, wait=17)
        self.workplace.now = datetime.fromtimestamp(self._provider.now)
        return block

    @abstractmethod
    def add(self, role: str, block: Json) -> None: ...

    @abstractmethod
    def request(self) -> Json: ...

    @abstractmethod
    def notice_rules(self) -> None: ...

    @abstractmethod
    def plan(self, is_on: bool) -> None: ...

    @abstractmethod
    def connect(self, tool: Json) -> None: ...

    @abstractmethod
    def compact(self) -> None: ...

    @abstractmethod
    def delegate(self, task: str) -> None: ...


class FirstAgent(Agent):
    """It sets its markers correctly, and still loses its cache in six ways."""

    def __init__(self, provider: Provider, workplace: Workplace) -> None:
        super().__init__(provider, workplace)
        self.model, self.tools, self.rules = given.MODEL, list(given.TOOLS), workplace.rules
        self.is_planning = False
        self.messages: list[Json] = []

    def add(self, role: str, block: Json) -> None:
        self.messages.append({"role": role, "content": [block]})

    def system(self) -> str:
        sections = {
            "Role": given.ROLE,
            "Environment": self.workplace.environment(),
            "Method": given.METHOD,
            "Safety": given.SAFETY,
            "Project rules": self.rules,
        }
        return "\n\n".join(f"## {name}\n{text}" for name, text in sections.items())

    def request(self) -> Json:
        *earlier, last = self.messages
        *blocks, tail = last["content"]
        return {
            "model": self.model,
            "tools": [tool for tool in self.tools if not self.is_planning or tool["name"] in given.READ_ONLY],
            "system": [{"type": "text", "text": self.system(), **_MARKER}],
            "messages": [*earlier, {**last, "content": [*blocks, {**tail, **_MARKER}]}],
        }

    def notice_rules(self) -> None:
        self.rules = self.workplace.rules

    def plan(self, is_on: bool) -> None:
        self.is_planning = is_on

    def connect(self, tool: Json) -> None:
        self.tools.append(tool)

    def summary_request(self) -> Json:
        return {**self.request(), "tools": []}

    def compact(self) -> None:
        self.add("user", {"type": "text", "text": given.SUMMARY_REQUEST})
        summary = self.send(self.summary_request())
        self.messages = [{"role": "user", "content": [summary]}]

    def delegate(self, task: str) -> None:
        self.model = given.CHEAPER_MODEL
        self.ask(task)
        self.model = given.MODEL


def _tool(tool: Json) -> prompt.Tool:
    return prompt.Tool(tool["name"], tool["description"], tool["input_schema"])


_PROMPT = prompt.Prompt(
    prompt.static("Role", f"## Role\n{given.ROLE}"),
    prompt.static("Method", f"## Method\n{given.METHOD}"),
    prompt.static("Safety", f"## Safety\n{given.SAFETY}"),
    prompt.dynamic("Project rules", lambda workplace: f"## Project rules\n{workplace.rules}", scope="project"),
    prompt.dynamic("Environment", lambda workplace: f"## Environment\n{workplace.environment()}"),
    tools=prompt.ToolSet(
        *map(_tool, given.TOOLS), modes=[prompt.Mode("plan", given.PLANNING, allows=given.READ_ONLY)], late=True
    ),
)


class RebuiltAgent(Agent):
    def __init__(self, provider: Provider, workplace: Workplace) -> None:
        super().__init__(provider, workplace)
        self._conversation = prompt.Conversation(_PROMPT, model=given.MODEL, state=workplace)

    def add(self, role: str, block: Json) -> None:
        self._conversation.add({"role": role, "content": [block]})

    def request(self) -> Json:
        if self.workplace.shows_seconds:
            self._conversation.remind(self.workplace.clock())
        return self._conversation.request()

    def notice_rules(self) -> None:
        self._conversation.update("Project rules", self.workplace.rules)

    def plan(self, is_on: bool) -> None:
        self._conversation.set_mode("plan" if is_on else None)

    def connect(self, tool: Json) -> None:
        self._conversation.add_tools(_tool(tool))

    def compact(self) -> None:
        summary = self.send(self._conversation.fork(given.SUMMARY_REQUEST))
        self._conversation.clear()
        self.add("user", summary)

    def delegate(self, task: str) -> None:
        answer = self.send(self._conversation.handoff(task, model=given.CHEAPER_MODEL).request())
        self._conversation.add(task)
        self.add("assistant", answer)
