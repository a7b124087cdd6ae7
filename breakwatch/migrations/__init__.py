"""Brings an older store up to date with Alembic. Revisions are numbered in order, and never edited once released."""

import threading

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

_lock = threading.Lock()  # Alembic's `context` and `op` are global


def configuration() -> Config:
    config = Config()
    config.set_main_option("script_location", "breakwatch:migrations")
    return config


def upgrade(connection: sa.Connection) -> None:
    """The caller holds the store's write lock, so of several processes one migrates and the rest find it done."""
    config = configuration()
    config.attributes["connection"] = connection
    with _lock:
        command.upgrade(config, "head")
