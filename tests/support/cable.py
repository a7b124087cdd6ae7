"""A TCP relay on loopback that can be unplugged or frozen, adds delay, and counts round trips."""

import socket
import threading
import time
from contextlib import suppress


class Cable:
    def __init__(self, port, round_trip_seconds=0):
        self._listener, self._port, self._ends = socket.create_server(("127.0.0.1", 0)), port, []
        self.port, self._is_plugged, self._delay = self._listener.getsockname()[1], True, round_trip_seconds
        self.round_trips = 0
        self.is_frozen, self._thawed, self._freeze_at = threading.Event(), threading.Event(), None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.thaw()
        self.plug(False)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def plug(self, is_plugged):
        self._is_plugged = is_plugged
        while self._ends:
            with suppress(OSError), self._ends.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def freeze(self, after_bytes):
        """Passes on so many more of the client's bytes, and then nothing in either direction."""
        self.is_frozen.clear()
        self._thawed.clear()
        self._freeze_at = after_bytes

    def thaw(self):
        self._freeze_at = None
        self._thawed.set()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self._is_plugged:
                    near.close()
                    continue
                self._ends += (ends := (near, socket.create_connection(("127.0.0.1", self._port))))
                was_answered = [True]
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._ask, args=(*ends, was_answered), daemon=True).start()
                threading.Thread(target=self._answer, args=(*ends, was_answered), daemon=True).start()

    def _ask(self, near, far, was_answered):
        with suppress(OSError):
            while data := near.recv(65536):
                if was_answered[0]:
                    was_answered[0] = False
                    self.round_trips += 1
                    time.sleep(self._delay)
                if (room := self._freeze_at) is not None:
                    self._freeze_at = room - len(data)
                    if room <= len(data):
                        self.is_frozen.set()
                        far.sendall(data[:room])
                        self._thawed.wait()
                        data = data[room:]
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)

    def _answer(self, near, far, was_answered):
        with suppress(OSError):
            while data := far.recv(65536):
                if self.is_frozen.is_set():
                    self._thawed.wait()
                was_answered[0] = True
                near.sendall(data)
            near.shutdown(socket.SHUT_RDWR)
