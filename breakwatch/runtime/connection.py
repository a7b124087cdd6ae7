"""The host's end of one connection to a sidecar: what it has sent, what it has asked, and what it hears back."""

import itertools
import math
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from breakwatch.core import threads
from breakwatch.core.guard import guarded
from breakwatch.core.settings import Settings
from breakwatch.runtime import protocol
from breakwatch.runtime.launch import current_user
from breakwatch.runtime.listeners import Listeners
from breakwatch.runtime.sockets import Descriptor, Message, MessageReceiver, MessageSender, Socket
from breakwatch.sources.live import Call

_POLL_SECONDS = 0.05


class Ended(NamedTuple):
    """What the host keeps of a call until a sidecar has stored it, or has been told that it was dropped."""

    settings: Settings
    time: float
    folder: str | None
    if_lost: str = "the sidecar ended"  # the reason that its gap would give


@dataclass
class Answer:
    given: threads.Event = field(default_factory=threads.Event)
    value: Any = None  # None until it is given, and if the sidecar ends first


class Connection:
    """The link's lock must be held to send through it. A thread of its own reads what the sidecar sends."""

    def __init__(
        self,
        socket: Socket,
        spill: Descriptor | None,
        listeners: Listeners,
        *,
        on_loss: Callable[[], None],
        on_end: Callable[["Connection"], None],
    ) -> None:
        self._socket, self._spill, self._listeners = socket, spill, listeners
        self._on_loss, self._on_end = on_loss, on_end
        self.sender, self._receiver = MessageSender(socket, spill), MessageReceiver(socket)
        self.user = current_user()
        self.unstored: dict[int, Ended] = {}
        self.heard_at = -math.inf
        self._numbers = itertools.count()
        self._questions: dict[int, Answer] = {}
        self._last_settings: tuple[Settings | None, str] = None, ""  # with their text
        self._has_thread = False
        with suppress(RuntimeError):  # the interpreter is shutting down, so whoever waits for an answer must listen
            threads.start(self._listen)
            self._has_thread = True

    @property
    def has_heard(self) -> bool:
        """A sidecar first speaks when it has loaded its libraries."""
        return self.heard_at > -math.inf

    def text_of(self, settings: Settings) -> str:
        """A program that changes its settings may have loaded other variables too, so those are sent again."""
        last = self._last_settings
        if settings is not last[0]:
            self.sender.send("environment", [protocol.environment(exports=settings.run_export)])
            last = self._last_settings = settings, protocol.settings_text(settings)
        return last[1]

    def begin(self, call: Call, refusal: str | None) -> int:
        """Sends the call's request, unless there is a reason not to, and gives its number."""
        number, has_telemetry = next(self._numbers), self._listeners.signals is not None
        values = number, self.text_of(call.settings), has_telemetry, protocol.opening_of(call, refusal)
        self.sender.send("begin", values, b"" if refusal else call.body)
        return number

    def end(self, number: int, call: Call, ended: Ended) -> None:
        self.unstored[number] = ended
        self.sender.send("end", [number, protocol.ending_of(call)], b"".join(call.chunks))

    def report_drop(self, ended: Ended) -> None:
        self.unstored[number := next(self._numbers)] = ended
        self.sender.send("dropped", [number, self.text_of(ended.settings), ended.time, ended.folder, ended.if_lost])

    def ask(self, question: str, *arguments: object, body: bytes = b"") -> Answer:
        self._questions[number := next(self._numbers)] = answer = Answer()
        self.sender.send(question, [number, *arguments], body)
        return answer

    def wait_for(self, answer: Answer, deadline: Callable[[], float], *, blocks: bool = False) -> Any:
        """The answer's value, or None if the deadline passes. With `blocks`, no greenlet runs meanwhile."""
        wait = answer.given.block if blocks else answer.given.wait
        while True:
            self.sender.advance()
            pause = min(_POLL_SECONDS, max(0, deadline() - time.monotonic()))
            if not self._has_thread:
                self._hear(pause)
            if wait(pause if self._has_thread else 0) or time.monotonic() >= deadline():
                return answer.value

    def _listen(self) -> None:
        while not self._receiver.has_ended:
            self._hear(None)

    def _hear(self, timeout: float | None) -> None:
        for message in self._receiver.receive(timeout):
            self.heard_at = time.monotonic()
            with guarded:
                self._handle(message)
        if self._receiver.has_ended:
            if self._socket.fileno() < 0:  # the host has closed it, and the sidecar is alive to store what it was sent
                self.unstored.clear()
            with guarded:
                self._on_end(self)
            while self._questions:
                self._questions.popitem()[1].given.set()

    def _handle(self, message: Message) -> None:
        match message:
            case ("released", [numbers, is_lost], _):
                if is_lost:
                    self._on_loss()
                for number in numbers:
                    del self.unstored[number]
            case ("break", [number], verdict):
                self._listeners.call_back(self.unstored[number].settings.on_break, pickle.loads(verdict))
            case ("event", _, event):
                self._listeners.emit(pickle.loads(event))
            case ("gap", [kind], _):
                self._listeners.emit_gap(kind)
            case ("warning", [text], _):
                self._listeners.warn(text)
            case ("answer", [number], value):
                answer = self._questions.pop(number)
                answer.value = pickle.loads(value)
                answer.given.set()

    def close(self) -> None:
        self._socket.close()
        if self._spill:
            self._spill.close()
