"""One conversation: whatever is done to it between two calls of `clear`, each request extends the one before."""

from collections.abc import Mapping
from typing import Any, Literal

from breakwatch.core.exchange import SectionLabel
from breakwatch.detector import estimate_tokens, label_key
from breakwatch.prompt import resolving, saving
from breakwatch.prompt.history import History, reminder
from breakwatch.prompt.markers import marking_for
from breakwatch.prompt.sections import Content, Prompt
from breakwatch.prompt.system import Betas, Built, System
from breakwatch.prompt.tools import Tool, Toolbox, ToolCall
from breakwatch.providers import MEDIA_TOKENS
from breakwatch.runtime.intake import intake

Api = Literal["anthropic", "bedrock", "openai-chat", "openai-responses"]

_MIN_MEDIA_CHARACTERS = 2000


class Conversation:
    """docs/fixes.md explains each argument. Conversations share nothing but their `Prompt`."""

    def __init__(
        self,
        prompt: Prompt,
        *,
        model: str,
        api: Api = "anthropic",
        state: object = None,
        override: Prompt | Content = None,
        coordinator: Prompt | Content = None,
        agent: Prompt | Content = None,
        custom: Prompt | Content = None,
        append: Content = None,
        betas: Betas = (),
        markers: bool | None = None,
        long_lived: Literal["shared", "project", "conversation"] | None = None,
        send_scope: bool = False,
    ) -> None:
        candidates = {"override": override, "coordinator": coordinator, "agent": agent, "custom": custom}
        betas = betas if callable(betas) or isinstance(betas, str) else sorted(betas)
        self._options: dict[str, Any] = {**candidates, "append": append, "betas": betas, "model": model, "api": api}
        self._options |= {"markers": markers, "long_lived": long_lived, "send_scope": send_scope}
        self._prompt, self._model, self._api, self._state = prompt, model, api, state
        self._marking = marking_for(api, model, markers, long_lived, send_scope)
        self._system = System(prompt, candidates, append, betas)
        self._toolbox = Toolbox(prompt._tools)
        self._history = History(self._marking.api)
        self._pending: list[str] = []
        self._updates: dict[str, str | None] = {}

    @property
    def mode(self) -> str | None:
        return self._toolbox.mode.name if self._toolbox.mode else None

    def add(self, *messages: Any) -> None:
        """Appends copies of messages in the API's own form. Text is a user message."""
        for message in messages:
            self._history.add(message)

    def remind(self, text: str) -> None:
        """Adds a `<system-reminder>` to the newest message of the next request, where it then stays."""
        self._pending.append(reminder(text))

    def update(self, section: str, text: str | None) -> None:
        """Tells the model a section's new text by a reminder, unless that is the text it has. None withdraws it."""
        built = {each.section.name: each.text for each in self._system.latest or ()}
        if self._updates.get(section, built.get(section)) != text:
            self._updates[section] = text
            self.remind(f"{section} no longer applies." if text is None else f"{section} is now:\n{text}")

    def set_mode(self, name: str | None) -> None:
        """Starts a mode, or with None ends it. The tool list stays as it is."""
        if name != self.mode:
            self._toolbox.switch(name)
            self.remind(self._toolbox.mode_notice())

    def add_tools(self, *tools: Tool) -> None:
        """Makes more tools findable by the search tool. The tool list stays as it is."""
        self._toolbox.add(tools)
        self.remind(self._toolbox.late_notice())

    def route(self, name: str, arguments: Mapping[str, Any] | str) -> ToolCall | str:
        """For a call that the model made: the tool for you to run, or the text to send back as its result."""
        return self._toolbox.route(name, arguments)

    def clear(self) -> None:
        """Forgets the messages and every held value, after a reset or a summary. The mode and added tools stay."""
        self._system, self._history = self._system.afresh(), History(self._marking.api)
        self._pending, self._updates = [], {}
        if self._toolbox.late:
            self.remind(self._toolbox.late_notice())
        if self._toolbox.mode:
            self.remind(self._toolbox.mode_notice())

    def request(self) -> dict[str, Any]:
        """The keyword arguments for the SDK's call. They are yours to change."""
        return resolving.run(self._next_request(), self._state)

    async def request_async(self) -> dict[str, Any]:
        """`request`, for use inside an event loop. Async sections are resolved concurrently."""
        return await resolving.run_async(self._next_request(), self._state)

    def _next_request(self) -> resolving.Steps[dict[str, Any]]:
        while True:
            if not self._history.messages:
                raise ValueError("add a message first")
            system = self._system
            yield from system.build()
            if system is self._system:  # not cleared while it waited
                self._history.append_text(self._history.messages, self._pending)
                self._pending = []
                return self._assemble(system.latest or [])

    def fork(self, instruction: str) -> dict[str, Any]:
        """A side request, such as for a summary: the same prefix, then `instruction`. No message is added here."""
        if self._system.latest is None:
            raise ValueError("a fork reuses the prefix of a request, so build one first")
        return self._assemble(self._system.latest, instruction)

    def room_left(self, context_window: int, *, reserve: int = 20_000) -> int:
        """Estimated tokens until only `reserve` is left for a fork's instruction and reply. At 0, summarise."""
        definitions = [tool._definition() for tool in self._toolbox.tools._listed.values()]
        texts = [each.text for each in self._system.latest or ()]
        return max(0, context_window - reserve - _estimate([definitions, texts, self._history.messages, self._pending]))

    def handoff(
        self, brief: str, *, model: str, prompt: Prompt | None = None, api: Api | None = None
    ) -> "Conversation":
        """A fresh conversation with another model, which is told only `brief`. This one is left as it is."""
        other = Conversation(prompt or self._prompt, model=model, api=api or self._api, state=self._state)
        other.add(brief)
        if prompt is None:
            other.set_mode(self.mode)  # a read-only agent must not write by way of another
        return other

    def save(self) -> dict[str, Any]:
        """As plain JSON, for `restore`. It holds the conversation's text, and no function and no `state`."""
        code = [name for name, value in self._options.items() if callable(value) or isinstance(value, Prompt)]
        saved = saving.Saved(
            version=1,
            options={name: value for name, value in self._options.items() if name not in code},
            code=code,
            system=self._system.saved(),
            messages=saving.as_text(self._history.messages),
            built=self._history.built,
            tails=self._history.tails,
            pending=self._pending,
            updates=self._updates,
            mode=self.mode,
            late_tools=saving.as_text([tool._definition() for tool in self._toolbox.late.values()]),
        )
        return saving.as_json(saved)

    @classmethod
    def restore(cls, prompt: Prompt, saved: Mapping[str, Any], /, **options: Any) -> "Conversation":
        """Goes on where `save` left off, in any process. `options` are arguments that are not data, such as `state`."""
        old = saving.checked(saved)
        conversation = cls(prompt, **{**old.options, **saving.held_for_code(old, options), **options})
        if old.system:
            conversation._system.restore(old.system)
        history, toolbox = conversation._history, conversation._toolbox
        history.messages, history.built, history.tails = saving.from_text(old.messages), old.built, old.tails
        conversation._pending, conversation._updates = old.pending, old.updates
        toolbox.switch(old.mode)
        toolbox.late = {name: Tool(name, *rest) for name, *rest in saving.from_text(old.late_tools)}
        return conversation

    def _assemble(self, built: list[Built], instruction: str | None = None) -> dict[str, Any]:
        api, history = self._marking.api, self._history
        history.open_with([reminder(f"{of.name}:\n{text}") for of, text in built if of.zone == "context"])
        built = [each for each in built if each.section.zone != "context"]
        for section, text in built:
            intake.labels.add(label_key(text), SectionLabel(section.name, section.zone != "shared", section.reason))
        tools = [api.tool(*tool._definition()) for tool in self._toolbox.tools._listed.values()]
        system = [api.text(each.text) for each in built]
        messages, tails, gap = history.snapshot()
        has_markers = self._marking.apply(tools, system, [each.section.zone for each in built], tails, gap)
        if instruction is not None:
            history.append_text(messages, [instruction])
        extras = api.extras(self._system.betas, has_markers=has_markers, sends_scope=self._marking.sends_scope)
        return {**api.request(self._model, tools, system, messages), **extras}


def _estimate(value: Any) -> int:
    if isinstance(value, dict):
        return len(value) + _estimate(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_estimate, value))
    is_base64 = isinstance(value, str) and len(value) > _MIN_MEDIA_CHARACTERS and value.isascii() and " " not in value
    return MEDIA_TOKENS if is_base64 or isinstance(value, bytes) else estimate_tokens(str(value))
