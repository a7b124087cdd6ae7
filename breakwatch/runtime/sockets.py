"""The socket between a host and its sidecar. It carries whole messages, and sending one never waits.

What the kernel does not take at once is a backlog, which a thread sends on. The host also copies its backlog to a file
in memory that both sides hold. So however the host ends, the sidecar can read all that was sent.
"""

import _socket  # the C class, which gevent and eventlet leave alone
import json
import os
import struct
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from breakwatch.core import threads

NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)
_SIZES = struct.Struct("<II")  # of a message's JSON, and of its body
_SPILL_START = struct.Struct("<Q")  # heads the spill file: how many bytes of the stream come before the file's own
_KERNEL_BUFFER_BYTES = 4 * 2**20
_JOINED_BYTES = 2**16  # a smaller body is copied, which costs less than a second call to the kernel
_READ_BYTES = 2**18
_RECHECK_SECONDS = 1
_encode = json.JSONEncoder(default=str).encode  # a mock can stand where a name should be


class Message(NamedTuple):
    kind: str
    values: list[Any]
    body: bytes


class Descriptor:
    """A file descriptor that the host may close, as a daemon does, and then open again as a file of its own."""

    def __init__(self, number: int) -> None:
        self.number, self._identity = number, _identity_of(number)

    @property
    def is_ours(self) -> bool:
        return self.number >= 0 and _identity_of(self.number) == self._identity

    def close(self) -> None:
        number, is_ours, self.number = self.number, self.is_ours, -1
        if is_ours:
            os.close(number)


def _identity_of(number: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(number)
    except OSError:  # it is closed, or it is a socket on Windows
        return None
    return status.st_dev, status.st_ino


class Socket(_socket.socket):
    """Never blocks, and never touches a descriptor that has become the host's."""

    _descriptor = Descriptor(-1)  # for one whose making a signal has cut short

    def __init__(self, descriptor: int) -> None:
        super().__init__(fileno=descriptor)
        self.setblocking(False)
        self._descriptor = Descriptor(descriptor)

    def checked(self) -> "Socket":
        if not self._descriptor.is_ours:
            self.detach()  # so that whatever is tried next fails
        return self

    def close(self) -> None:
        _socket.socket.close(self.checked())

    __del__ = close


def socket_pair() -> tuple[Socket, Socket]:
    if sys.platform == "win32":
        from socket import socketpair
    else:
        from _socket import socketpair
    first, second = socketpair()
    return Socket(first.detach()), Socket(second.detach())


class MessageSender:
    """Any thread may send, and so may a finaliser or a signal handler in the middle of another send."""

    def __init__(self, socket: Socket, spill: Descriptor | None = None) -> None:
        with suppress(OSError):  # Linux grants what it can, and other systems refuse too much
            socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _KERNEL_BUFFER_BYTES)
        self._socket, self._spill = socket, spill
        self._lock = threads.new_reentrant_lock()
        self._new: deque[bytes] = deque()
        self._backlog: deque[memoryview] = deque()
        self._sent_bytes = 0
        self._is_sending = self._has_thread = False
        self._wake: threads.SimpleQueue[None] = threads.SimpleQueue()
        self.held_bytes = 0  # all that has joined the backlog since it was last empty
        self.is_open = True

    def send(self, kind: str, values: Sequence[object] = (), body: bytes = b"") -> None:
        """`values` go as JSON. Nothing is sent, or raised, once the other side has gone."""
        head = _encode([kind, *values]).encode()
        parts = _SIZES.pack(len(head), len(body)) + head, body
        self._new.extend([b"".join(parts)] if len(body) < _JOINED_BYTES else parts)
        self.advance()

    def advance(self) -> None:
        """Gives the kernel as much as it takes."""
        with self._lock:
            if self._is_sending:
                return
            try:
                self._is_sending = True
                self._send_backlog()
                self._send_new()
            except BaseException as error:  # after a Ctrl-C too, nobody knows how much of a message went
                self.shut()
                if not isinstance(error, OSError):
                    raise
            finally:
                self._is_sending = False

    def shut(self) -> None:
        """Ends the stream. The other side still reads what was sent or spilled."""
        with self._lock, suppress(OSError):
            self.is_open = False
            self._new.clear()
            self._backlog.clear()
            self._wake.put(None)
            self._socket.checked().shutdown(_socket.SHUT_WR)

    def _send_backlog(self) -> None:
        while self._backlog:
            self._backlog[0] = self._rest_after_sending(self._backlog[0])
            if self._backlog[0]:
                return
            self._backlog.popleft()
        if self.held_bytes and self.is_open:
            self.held_bytes = 0
            if self._spill and self._spill.is_ours:
                os.ftruncate(self._spill.number, 0)

    def _send_new(self) -> None:
        while self._new:
            part = memoryview(self._new.popleft())
            if not self._backlog:
                part = self._rest_after_sending(part)
            if part:
                self._hold(part)

    def _rest_after_sending(self, part: memoryview) -> memoryview:
        try:
            count = self._socket.checked().send(part, NO_SIGPIPE)
        except BlockingIOError:
            return part
        self._sent_bytes += count
        return part[count:]

    def _hold(self, part: memoryview) -> None:
        if not self._backlog:
            self._write_spill(_SPILL_START.pack(self._sent_bytes), 0)
            self._wake.put(None)
        self._write_spill(part, _SPILL_START.size + self.held_bytes)
        self._backlog.append(part)
        self.held_bytes += len(part)
        if not self._has_thread:
            with suppress(RuntimeError):  # the interpreter is shutting down, and whoever waits calls `advance`
                threads.start(self._keep_sending)
                self._has_thread = True

    def _write_spill(self, data: bytes | memoryview, offset: int) -> None:
        if spill := self._spill:
            self._spill = None  # a spill with a hole in it would be misread, so a write that fails is the last
            with suppress(OSError):  # the host has a limit on the size of files
                if spill.is_ours and os.pwrite(spill.number, data, offset) == len(data):
                    self._spill = spill
                    return
            with suppress(OSError):
                if spill.is_ours:
                    os.ftruncate(spill.number, 0)

    def _keep_sending(self) -> None:
        while self.is_open:
            if self._backlog:
                threads.wait_for(self._socket.fileno(), _RECHECK_SECONDS, to_write=True)
                self.advance()
            else:
                self._wake.get()


class MessageReceiver:
    """For one thread at a time."""

    def __init__(self, socket: Socket, spill: Descriptor | None = None) -> None:
        self._socket, self._spill = socket, spill
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._unread = bytearray()
        self._received_bytes = 0
        self.has_ended = False
        self.has_caught_up = True  # the last read took all that had been sent, up to the end of a message

    @property
    def was_cut_short(self) -> bool:
        return self.has_ended and bool(self._unread)

    def receive(self, timeout: float | None = None) -> list[Message]:
        """Waits for bytes, and gives the messages that they complete. A message that was cut short is never given."""
        threads.wait_for(self._socket.fileno(), timeout)
        try:
            count = self._socket.checked().recv_into(self._scratch)
        except BlockingIOError:
            return []
        except OSError:
            count = 0
        self._received_bytes += count
        self._unread += self._scratch[:count] if count else self._spilled()
        self.has_ended = not count
        messages = self._whole_messages()
        self.has_caught_up = count < len(self._scratch) and not self._unread
        return messages

    def _spilled(self) -> bytes:
        """The end of the stream, which the sender never got through the socket."""
        if self._spill is None or len(head := os.pread(self._spill.number, _SPILL_START.size, 0)) < _SPILL_START.size:
            return b""
        [start] = _SPILL_START.unpack(head)
        size = os.fstat(self._spill.number).st_size
        return os.pread(self._spill.number, size, _SPILL_START.size + self._received_bytes - start)

    def _whole_messages(self) -> list[Message]:
        messages, start = [], 0
        with memoryview(self._unread) as unread:
            while (head_at := start + _SIZES.size) <= len(unread):
                head_size, body_size = _SIZES.unpack_from(unread, start)
                if (end := head_at + head_size + body_size) > len(unread):
                    break
                kind, *values = json.loads(bytes(unread[head_at : head_at + head_size]))
                messages.append(Message(kind, values, bytes(unread[end - body_size : end])))
                start = end
        del self._unread[:start]
        return messages
