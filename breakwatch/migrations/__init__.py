"""Brings an older store up to date with Alembic. Revisions are numbered in order, and never edited once released."""

import os
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from breakwatch.core import threads

_lock = threads.new_lock()  # Alembic's `context` and `op` are global


def configuration() -> Config:
    config = Config()
    # Given a package's name, Alembic would import on the worker's thread to find it. Its options expand "%".
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade(connection: sa.Connection) -> None:
    """The caller holds the store's write lock, so of several processes one migrates and the rest find it done."""
    config = configuration()
    config.attributes["connection"] = connection
    with _lock:
        command.upgrade(config, "head")


def _unlock_in_child() -> None:
    global _lock
    _lock = threads.new_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
