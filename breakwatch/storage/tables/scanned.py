"""Which files `scan` has read, so that it need not open them again. Paths are kept as hashes only."""

import os
from collections.abc import Mapping

import sqlalchemy as sa

from breakwatch.detector import key_of
from breakwatch.storage.engines.database import Database
from breakwatch.storage.engines.statements import insert_or_replace_in
from breakwatch.storage.format import schema

_SET = insert_or_replace_in(schema.scanned)


def _hashed(text: str) -> int:
    return key_of(os.fsencode(text))


def not_scanned(database: Database, versions: Mapping[str, str]) -> list[str]:
    """Those of the paths that have not been read in this version."""
    with database.transaction() as connection:
        known = {(file, version) for file, version in connection.execute(sa.select(schema.scanned))}
    return [path for path, version in versions.items() if (_hashed(path), _hashed(version)) not in known]


def note_scanned(database: Database, versions: Mapping[str, str]) -> None:
    with database.change():
        database.insert(_SET, [{"file": _hashed(path), "version": _hashed(versions[path])} for path in versions])
