"""A TCP relay on loopback that can be unplugged."""

import socket
import threading
from contextlib import suppress


class Cable:
    def __init__(self, port):
        self._listener, self._port, self._ends = socket.create_server(("127.0.0.1", 0)), port, []
        self.port, self._is_plugged = self._listener.getsockname()[1], True

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.plug(False)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def plug(self, is_plugged):
        self._is_plugged = is_plugged
        while self._ends:
            with suppress(OSError), self._ends.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self._is_plugged:
                    near.close()
                    continue
                self._ends += (ends := (near, socket.create_connection(("127.0.0.1", self._port))))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    @staticmethod
    def _copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
