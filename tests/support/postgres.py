"""Scratch databases on the server that `scripts/with-postgres` starts."""

import os
import uuid
from contextlib import contextmanager

SERVER = os.environ.get("TEST_POSTGRES_URL")


@contextmanager
def scratch_database():
    import psycopg

    name = f"scratch_{uuid.uuid4().hex}"
    with psycopg.connect(SERVER, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield f"{SERVER.rpartition('/')[0]}/{name}"
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
