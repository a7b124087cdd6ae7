"""Brings an older store up to date with Alembic. Revisions are numbered in order, and never edited once released."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from breakwatch.core import threads

_lock = threads.new_lock()  # Alembic's `context` and `op` are global


def configuration() -> Config:
    config = Config()
    # Alembic's options expand "%".
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade(connection: sa.Connection) -> None:
    """The caller holds the store's write lock, so of several processes one migrates and the rest find it done."""
    config = configuration()
    config.attributes["connection"] = connection
    with _lock:
        command.upgrade(config, "head")
