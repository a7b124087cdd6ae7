"""How a writer changes a PostgreSQL store beside others, in few round trips and holding no lock between them.

It reads from a snapshot, and keeps its writes back. `publish` sends them as one message, from BEGIN to COMMIT. The
server starts on a message only when it has all of it, so a host that freezes at any point holds up nobody.
A message with several statements can have no bound parameters, so the driver quotes each value.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from psycopg import sql as quoting
from psycopg.adapt import Transformer
from psycopg.pq import TransactionStatus

from breakwatch.storage.channel import Channel, Lock, Parameters, Rows, Sql

STORE_LOCK = 0x627265616B  # "break". Writers share it. A migration and a step of pruning take it alone
# Local to the transaction, so that they hold behind a connection pooler.
SETTINGS = "SET LOCAL search_path = breakwatch; SET LOCAL lock_timeout = '2s'"
# A writer's every lookup has an index, but a young table has no statistics to say so.
_PLANNING = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"
IDLE_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = '30s'"

_LOCK_CLASS = 0x62726B00  # "brk", and then the kind
_BEGIN_READING = f"BEGIN ISOLATION LEVEL REPEATABLE READ; {SETTINGS}; {_PLANNING}; {IDLE_LIMIT}"
_BEGIN_WRITING = f"BEGIN ISOLATION LEVEL READ COMMITTED; {SETTINGS}; {_PLANNING}"
_CLAIM_SLOT = (
    "SELECT set_config('breakwatch.slot', slot::text, true) FROM (SELECT generate_series(0, 100000) AS slot) AS slots "
    f"WHERE pg_try_advisory_xact_lock({_LOCK_CLASS + Lock.SLOT}, slot) LIMIT 1"
)
_REFUSE = "RAISE serialization_failure USING MESSAGE = 'another writer changed what this one had read'"


class PostgresChannel(Channel):
    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        self._driver: Any = connection.connection.driver_connection
        self._transformer = Transformer(self._driver)
        self._answers: dict[str, Rows] = {}
        self._unsent: list[str] = []
        self._is_alone = False

    def begin_change(self, expected: Iterable[Sql], *, alone: bool) -> None:
        self._answers, self._unsent, self._is_alone = {}, [], alone
        self._send(self._opening(), expected)

    def resume(self) -> None:
        """For a read through SQLAlchemy after `publish`."""
        if opening := self._opening():
            self._send(opening, ())

    def expect(self, questions: Iterable[Sql]) -> None:
        """Fetches their answers in one round trip. Each is kept until it is asked for."""
        self._send(self._opening(), questions)

    def rows(self, sql: Sql) -> Rows:
        if (text := self._filled(*sql)) not in self._answers:
            self.expect([sql])
        return self._answers.pop(text)

    def write(self, sql: Sql) -> None:
        self._unsent.append(self._filled(*sql))

    def insert(self, text: str, rows: Sequence[Parameters]) -> None:
        """As one statement, which the server plans once."""
        head, _, rest = text.partition(" VALUES ")
        values, *on_conflict = rest.partition(" ON CONFLICT")
        filled = ",".join(self._filled(values, row) for row in rows)
        self._unsent.append("".join([head, " VALUES ", filled, *on_conflict]))

    def claim_slot(self) -> None:
        """Takes the first set of running totals that no other writer is adding to."""
        self._unsent.append(_CLAIM_SLOT)

    def lock(self, kind: Lock, keys: Collection[int]) -> None:
        if numbers := sorted({key % 2**31 for key in keys}):
            lock = f"pg_advisory_xact_lock({_LOCK_CLASS + kind}, key)"
            self._unsent.append(f"SELECT count({lock}) FROM unnest(ARRAY{numbers}) AS key")

    def require(self, condition: Sql) -> None:
        """Unless it still holds, `publish` stores nothing and fails. Its values must be numbers."""
        self._unsent.append(f"DO $$BEGIN IF NOT ({self._filled(*condition)}) THEN {_REFUSE}; END IF; END$$")

    def publish(self, expected: Iterable[Sql] = ()) -> None:
        """Commits the writes, and in the same round trip answers `expected` from the store as it is afterwards."""
        writes, self._unsent, self._answers = self._unsent, [], {}
        if not writes:
            return
        store_lock = f"SELECT pg_advisory_xact_lock{'' if self._is_alone else '_shared'}({STORE_LOCK})"
        ending = [] if self._driver.info.transaction_status == TransactionStatus.IDLE else ["ROLLBACK"]
        # What follows the COMMIT is a transaction that ends with the message.
        self._send([*ending, _BEGIN_WRITING, store_lock, *writes, "COMMIT", SETTINGS, _PLANNING], expected)

    def _opening(self) -> list[str]:
        status = self._driver.info.transaction_status
        if status == TransactionStatus.INTRANS:
            return []
        return ["ROLLBACK", _BEGIN_READING] if status == TransactionStatus.INERROR else [_BEGIN_READING]

    def _send(self, statements: list[str], questions: Iterable[Sql]) -> None:
        texts, cursor = list(dict.fromkeys(self._filled(*each) for each in questions)), self._cursor
        if not statements and not texts:
            return
        cursor.execute(";\n".join([*statements, *texts]))
        results = [cursor.fetchall() if cursor.pgresult.nfields else []]
        while cursor.nextset():
            results.append(cursor.fetchall() if cursor.pgresult.nfields else [])
        self._answers.update(zip(reversed(texts), reversed(results), strict=False))

    def _filled(self, text: str, parameters: Parameters) -> str:
        return text % {name: self._quoted(value) for name, value in parameters.items()}

    def _quoted(self, value: object) -> str:
        return "NULL" if value is None else quoting.quote(value, self._transformer)
