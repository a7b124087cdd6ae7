"""What is kept only to save time: a report's plans and its fit, for a day, and which files `scan` has read."""

import os
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import sqlalchemy as sa

from breakwatch.core.words import utf8
from breakwatch.detector import key_of
from breakwatch.providers.rules import Destination, Fitted, Traits
from breakwatch.storage.engines.database import Database
from breakwatch.storage.engines.statements import insert_or_replace_in
from breakwatch.storage.format import schema

_KEPT_SECONDS = 86400
_SET_PLANS = insert_or_replace_in(schema.plans)
_SET_SCANNED = insert_or_replace_in(schema.scanned)
_plan = schema.plans.c


def kept_plans(database: Database, name: str) -> bytes | None:
    with database.transaction() as connection:
        data: bytes | None = connection.scalar(sa.select(_plan.data).where(_plan.name == key_of(utf8(name))))
    return data


def keep_plans(database: Database, name: str, data: bytes) -> None:
    with database.change():
        database.execute(schema.plans.delete().where(_plan.made_at < time.time() - _KEPT_SECONDS))
        database.insert(_SET_PLANS, [{"name": key_of(utf8(name)), "made_at": time.time(), "data": data}])


_KeptFit = list[tuple[Destination, dict[str, Any], float]]  # each with the time at which it was made


def _kept_fit(database: Database, rules: str) -> _KeptFit:
    """A fit that is damaged, or that another release kept in another form, is made again by the next report."""
    try:
        kept = msgspec.json.decode(kept_plans(database, f"fit {rules}") or b"[]", type=_KeptFit)
        msgspec.convert([fields for _, fields, _ in kept], list[Traits])
    except msgspec.DecodeError:
        return []
    return [row for row in kept if row[2] > time.time() - _KEPT_SECONDS]


def kept_fit(database: Database, rules: str) -> Fitted:
    """`rules` stands for the user's own, which the fit started from."""
    return {destination: fields for destination, fields, _ in _kept_fit(database, rules)}


def keep_fit(database: Database, rules: str, fitted: Fitted) -> None:
    """What is kept of any other endpoint stays. A store is not written to for endpoints that obey their rules."""
    old, now = _kept_fit(database, rules), time.time()
    new = [row for row in old if row[0] not in fitted]
    new += [(destination, dict(fields), now) for destination, fields in fitted.items() if fields]
    if new != old:
        keep_plans(database, f"fit {rules}", msgspec.json.encode(new))


def _hashed(text: str) -> int:
    """Paths are kept as hashes only."""
    return key_of(os.fsencode(text))


def not_scanned(database: Database, versions: Mapping[str, str]) -> list[str]:
    """Those of the paths that have not been read in this version."""
    with database.transaction() as connection:
        known = {(file, version) for file, version in connection.execute(sa.select(schema.scanned))}
    return [path for path, version in versions.items() if (_hashed(path), _hashed(version)) not in known]


def note_scanned(database: Database, versions: Mapping[str, str]) -> None:
    with database.change():
        rows = [{"file": _hashed(path), "version": _hashed(version)} for path, version in versions.items()]
        database.insert(_SET_SCANNED, rows)
