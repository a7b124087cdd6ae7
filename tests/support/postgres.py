"""Scratch databases on the server that `scripts/with-postgres` starts, and servers that a test may crash."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

SERVER = os.environ.get("TEST_POSTGRES_URL")
_UNPRIVILEGED = {"user": "postgres"} if os.geteuid() == 0 else {}  # neither server runs as root


def admin(url=None):
    import psycopg

    return psycopg.connect(url or SERVER, autocommit=True)


@contextmanager
def scratch_database(encoding=None):
    name = f"scratch_{uuid.uuid4().hex}"
    with admin() as connection:
        options = f"TEMPLATE template0 LOCALE 'C' ENCODING '{encoding}'" if encoding else ""
        connection.execute(f"CREATE DATABASE {name} {options}")
        try:
            yield f"{SERVER.rpartition('/')[0]}/{name}"
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def scratch_role(url):
    """One that may log in, and has been granted nothing. Gives its name, and `url` for it."""
    name = f"role_{uuid.uuid4().hex}"
    with admin(url) as connection:
        connection.execute(f"CREATE ROLE {name} LOGIN")
        try:
            yield name, url.replace("//postgres@", f"//{name}@")
        finally:
            connection.execute(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(port):
    for _ in range(1200):
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.05)
    raise AssertionError(f"nothing listens on port {port}")


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory() as folder:
        if _UNPRIVILEGED:
            shutil.chown(folder, **_UNPRIVILEGED)
        yield Path(folder)


class OwnServer:
    """It writes its log out only when a commit waits for that, so a crash loses every commit that did not."""

    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self._port}/postgres"

    def run(self, program, *args):
        command = [Path(os.environ["TEST_POSTGRES_BIN"], program), "-D", self._folder / "data", *args]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self._folder, **_UNPRIVILEGED)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -c wal_writer_delay=10s"
        self.run("pg_ctl", "start", "-w", "-l", self._folder / "log", "-o", options)

    def log(self):
        return (self._folder / "log").read_text()

    def crash(self):
        self.run("pg_ctl", "stop", "-m", "immediate")


@contextmanager
def own_server():
    with _folder() as folder:
        server = OwnServer(folder)
        server.run("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-sync")
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextmanager
def pgbouncer(url):
    """In transaction mode, with one server connection for all of its clients. Gives its own URL."""
    target, port = urlsplit(url), free_port()
    with _folder() as folder:
        (folder / "users").write_text('"postgres" ""\n')
        (folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={target.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = {folder}/users\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        with subprocess.Popen(["pgbouncer", "-q", folder / "ini"], **_UNPRIVILEGED) as pooler:
            try:
                wait_for_port(port)
                yield url.replace(f":{target.port}", f":{port}")
            finally:
                pooler.kill()
