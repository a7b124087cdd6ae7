"""Brings an older store up to date with Alembic. Revisions are numbered in order, and never edited once released."""

import os

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory

from breakwatch.core import threads

_lock = threads.new_lock()  # Alembic's `context` and `op` are global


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


def _unlock_in_child() -> None:
    global _lock
    _lock = threads.new_lock()


# Finding the scripts imports parts of `importlib.resources`, which must not be left to the worker's thread.
ScriptDirectory.from_config(configuration())

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
