"""How a writer changes a PostgreSQL store beside others, in few round trips and holding no lock between them.

It reads from a snapshot, and keeps its writes back until `publish`. Two rules shape what is then sent:

- No value is in a statement's text, because the server logs the text of every statement that fails.
- A host that freezes, or loses its network, at any byte holds up no other writer.

A pipeline of bound statements keeps only the first rule. The server runs each as it arrives, so it would hold the
locks of the first while it waited for the rest. Even a lone statement is committed only when the Sync after it arrives.

So the writes are one DO block, which locks, writes and commits without reading from the network. A DO block takes no
parameters, and can commit only if it begins its own transaction. Its values are therefore bound just before it, into a
setting of the session, which the block empties as its first act. Both are in one pipeline with one Sync, which makes
one round trip, and keeps a pooler from giving the session to another client in between.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from psycopg.pq import TransactionStatus

from breakwatch.storage.engines.channel import Channel, Lock, Parameters, Rows, Sql

_SUB = "\x1a"  # ASCII's control character for this purpose
_DOUBTFUL = re.compile(f"[{_SUB}\x80-\U0010ffff]")
_ESCAPE = re.compile(f"{_SUB}((?:10|[0-9a-f])?[0-9a-f]{{1,4}});")
STORE_LOCK = 0x627265616B  # "break". Writers share it. A migration and a step of pruning take it alone
# Local to the transaction, so that they hold behind a connection pooler.
SETTINGS = "set_config('search_path', 'breakwatch', true), set_config('lock_timeout', '2s', true)"
IDLE_LIMIT = "set_config('idle_in_transaction_session_timeout', '30s', true)"
# A writer's every lookup has an index, but a young table has no statistics to say so.
_WRITER_SETTINGS = f"{SETTINGS}, set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)"

_LOCK_CLASS = 0x62726B00  # "brk", and then the kind
_BEGIN_READING: list[Sql] = [
    ("BEGIN ISOLATION LEVEL REPEATABLE READ", {}),
    (f"SELECT {_WRITER_SETTINGS}, {IDLE_LIMIT}", {}),
]
_CLAIM_SLOT = (
    "PERFORM set_config('breakwatch.slot', slot::text, true) FROM (SELECT generate_series(0, 100000) AS slot) AS slots "
    f"WHERE pg_try_advisory_xact_lock({_LOCK_CLASS + Lock.SLOT}, slot) LIMIT 1"
)
_REFUSE = "RAISE serialization_failure USING MESSAGE = 'another writer changed what this one had read'"
_HAND_OVER = "SELECT set_config('breakwatch.values', %(values)s, false) IS NULL"  # or the values would be sent back
# An error about a row is raised anew, because the server would log the value in its message or the row in its DETAIL.
_BLOCK = """DO $$DECLARE handed_over text := current_setting('breakwatch.values'); BEGIN
PERFORM set_config('breakwatch.values', '', false);
COMMIT;
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
BEGIN
  DECLARE bound text[] := ARRAY(SELECT json_array_elements_text(handed_over::json)); {variables}
  BEGIN PERFORM {settings}; PERFORM {store_lock};
{writes};
  END;
EXCEPTION
  WHEN integrity_constraint_violation OR program_limit_exceeded THEN RAISE USING ERRCODE = SQLSTATE, MESSAGE = SQLERRM;
  WHEN data_exception THEN RAISE USING ERRCODE = SQLSTATE, MESSAGE = 'a value does not fit its column: ' || SQLSTATE;
END;
COMMIT;
END$$"""

_PARAMETER = re.compile(r"%\((\w+)\)s")
_INSERT = re.compile(r"(INSERT INTO (\S+) .*?) VALUES \((.*?)\)( ON CONFLICT .*)?", re.DOTALL)
_TYPES = {bool: "boolean", int: "bigint", float: "float8", bytes: "bytea", str: "text", list: "bigint[]"}


def escape(text: str, codec: str) -> str:
    """Keeps any Unicode text in a database whose encoding is not UTF-8.

    A character that the encoding lacks is stored as SUB, its code point in hexadecimal, and a semicolon. So is SUB
    itself. Every other character is stored as it is, so other clients can read it.
    """
    return text if codec == "utf-8" else _DOUBTFUL.sub(lambda found: _as_stored(found[0], codec), text)


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)


@lru_cache(maxsize=4096)
def _as_stored(character: str, codec: str) -> str:
    # Some codecs take a character and give back another: EUC-JP turns a yen sign into a backslash.
    survives = character.encode(codec, "replace").decode(codec, "replace") == character
    return character if survives and character != _SUB else f"{_SUB}{ord(character):x};"


class PostgresChannel(Channel):
    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        driver: Any = connection.connection.driver_connection
        self._driver: psycopg.Connection[Any] = driver
        self._codec = self._driver.info.encoding
        self._answers: dict[str, Rows] = {}
        self._unsent = _Block(self._codec)
        self._is_alone = False

    def begin_change(self, expected: Iterable[Sql], *, alone: bool) -> None:
        self._answers, self._unsent, self._is_alone = {}, _Block(self._codec), alone
        self._send(self._opening(), expected)

    def resume(self) -> None:
        """For a read through SQLAlchemy after `publish`."""
        if opening := self._opening():
            self._send(opening, ())

    def expect(self, questions: Iterable[Sql]) -> None:
        """Fetches their answers in one round trip. Each is kept until it is asked for."""
        self._send(self._opening(), questions)

    def rows(self, sql: Sql) -> Rows:
        if (key := _key_of(sql)) not in self._answers:
            self.expect([sql])
        return self._answers.pop(key)

    def write(self, sql: Sql) -> None:
        self._unsent.writes.append(self._unsent.bind(*sql))

    def insert(self, text: str, names: tuple[str, ...], rows: Rows) -> None:
        """As one statement with one value, however many rows there are."""
        before, after = _as_insert_from_json(text)
        self._unsent.writes.append(before + self._unsent.bind_rows(names, rows) + after)

    def claim_slot(self) -> None:
        """Takes the first set of running totals that no other writer is adding to."""
        self._unsent.writes.append(_CLAIM_SLOT)

    def lock(self, kind: Lock, keys: Collection[int]) -> None:
        if numbers := sorted({key % 2**31 for key in keys}):
            lock = f"pg_advisory_xact_lock({_LOCK_CLASS + kind}, key::integer)"
            self.write((f"PERFORM {lock} FROM unnest(%(keys)s) AS key", {"keys": numbers}))

    def require(self, condition: Sql) -> None:
        """Unless it still holds, `publish` stores nothing and fails."""
        self._unsent.writes.append(f"IF NOT ({self._unsent.bind(*condition)}) THEN {_REFUSE}; END IF")

    def publish(self, expected: Iterable[Sql] = ()) -> None:
        """Commits the writes, and in the same round trip answers `expected` from the store as it is afterwards."""
        block, self._unsent, self._answers = self._unsent, _Block(self._codec), {}
        if not block.writes:
            return
        statements: list[Sql] = [
            *self._opening(),
            (_HAND_OVER, {"values": block.values()}),
            ("COMMIT", {}),
            (block.text(alone=self._is_alone), {}),
            (f"SELECT {_WRITER_SETTINGS}", {}),  # for the questions, whose transaction ends with the pipeline
        ]
        self._send(statements, expected)

    def _opening(self) -> list[Sql]:
        status = self._driver.info.transaction_status
        if status == TransactionStatus.INTRANS:
            return []
        return [("ROLLBACK", {}), *_BEGIN_READING] if status == TransactionStatus.INERROR else _BEGIN_READING

    def _send(self, statements: list[Sql], questions: Iterable[Sql]) -> None:
        asked = {_key_of(each): each for each in questions}
        if not statements and not asked:
            return
        failure, cursors = None, []
        try:
            with self._driver.pipeline():
                try:
                    for text, parameters in statements:
                        self._driver.execute(text, parameters or None)
                    for text, parameters in asked.values():
                        values = {name: _array(v) if isinstance(v, list) else v for name, v in parameters.items()}
                        cursors.append(self._driver.execute(text, values))
                except psycopg.Error as error:  # if it left the block, psycopg would log a warning in the host's log
                    failure = error
        except psycopg.Error as error:
            failure = failure or error
        if failure:
            raise failure
        self._answers.update(zip(asked, (cursor.fetchall() for cursor in cursors), strict=True))


class _Block:
    """Writes in PL/pgSQL, with a variable in the place of each value."""

    def __init__(self, codec: str) -> None:
        self.writes: list[str] = []
        self._codec = codec
        self._variables: list[str] = []
        self._values: list[object] = []

    def bind(self, text: str, parameters: Parameters) -> str:
        return text % {name: self._variable_for(value) for name, value in parameters.items()}

    def bind_rows(self, names: Sequence[str], rows: Rows) -> str:
        return self._declare("json", [dict(zip(names, map(self._in_json, row), strict=True)) for row in rows])

    def text(self, *, alone: bool) -> str:
        return _BLOCK.format(
            variables=" ".join(self._variables),
            settings=_WRITER_SETTINGS,
            store_lock=f"pg_advisory_xact_lock{'' if alone else '_shared'}({STORE_LOCK})",
            writes=";\n".join(self.writes),
        )

    def values(self) -> str:
        return json.dumps(self._values, ensure_ascii=False, separators=(",", ":"))

    def _variable_for(self, value: object) -> str:
        if value is None:
            return "NULL"  # a variable would need a type
        kind = next(kind for each, kind in _TYPES.items() if isinstance(value, each))
        return self._declare(kind, self._in_json(value))

    def _declare(self, kind: str, value: object) -> str:
        self._values.append(value)
        number = len(self._values)
        self._variables.append(f"bound_{number} {kind} := bound[{number}];")
        return f"bound_{number}"

    def _in_json(self, value: object) -> object:
        """In a form that the input function of its column's type reads."""
        if isinstance(value, str):
            return escape(value, self._codec)
        if isinstance(value, bytes):
            return "\\x" + value.hex()
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        return _array(value) if isinstance(value, list) else value


def _array(keys: Iterable[int]) -> str:
    return "{" + ",".join(map(str, keys)) + "}"


def _key_of(question: Sql) -> str:
    text, parameters = question
    return text + repr(sorted(parameters.items()))


@lru_cache(maxsize=64)
def _as_insert_from_json(text: str) -> tuple[str, str]:
    """The statement before and after its rows. Each parameter must be named after its column."""
    found = _INSERT.fullmatch(text)
    assert found, "not an insert of one row"
    head, table, values, on_conflict = found.groups("")
    columns = _PARAMETER.sub(r'given."\1"', values)
    before = f"{head} SELECT {columns} FROM json_populate_recordset(NULL::{table}, "
    return before, f") AS given{on_conflict}"


def agree_on_encoding(driver: psycopg.Connection[Any]) -> None:
    """Text travels in the database's own encoding, so the server has nothing to convert and nothing to refuse."""
    stored = driver.info.parameter_status("server_encoding")
    wanted = "UTF8" if stored == "SQL_ASCII" else stored  # SQL_ASCII keeps whatever bytes it is given
    if driver.info.parameter_status("client_encoding") != wanted:
        driver.execute("SELECT set_config('client_encoding', %s, false)", [wanted])
    if (codec := driver.info.encoding) == "utf-8":
        return

    class Escaping(Dumper):
        def dump(self, obj: str) -> bytes:
            return escape(obj, codec).encode(codec)

    class Unescaping(Loader):
        def load(self, data: Buffer) -> str:
            return unescape(str(data, codec))

    driver.adapters.register_dumper(str, Escaping)
    for kind in ("text", "varchar"):
        driver.adapters.register_loader(kind, Unescaping)
