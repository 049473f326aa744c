"""The database: decisions and labels are committed together with the state that counts them."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from itertools import count, repeat
from typing import Any

import numpy as np
import sqlalchemy as sa

from keras_eum._service import bulk, schema
from keras_eum._service.refusal import Refusal
from keras_eum._service.schema import decisions, labels, models, stream

# Seconds to wait for the lock, and after which PostgreSQL takes it from a replica that has hung.
_PATIENCE, _LONGEST_TURN = 30, 60
_SET_UP_LOCK = int.from_bytes(b"eum")

_READ = sa.select(stream)
_LOCK, _WRITE = _READ.with_for_update(), sa.update(stream)


class Reading:
    def __init__(self, connection: sa.Connection, row: Any) -> None:
        self._connection = connection
        self.model, self.period, self.last = row.model, row.period, row.last
        self.uncounted, self.settled = row.uncounted, row.settled
        self.state = np.frombuffer(row.state, "<f8")

    def decisions(self, ids: Sequence[str]) -> dict[str, Any]:
        return {row.id: row for row in bulk.rows_with(self._connection, decisions.c.id, ids)}

    def labels(self, rows: Sequence[Any]) -> Sequence[Any]:
        """Of those decisions, the oldest first."""
        return bulk.rows_with(self._connection, labels.c.decision, [row.number for row in rows])

    def models(self) -> dict[str, Any]:
        return {row.model: row for row in self._connection.execute(sa.select(models))}


class Turn(Reading):
    """No other call runs beside it, in any replica. What it sets is stored when it ends."""

    def __init__(self, connection: sa.Connection, row: Any) -> None:
        super().__init__(connection, row)
        self.now, self._row = time.time(), row

    def append(self, table: sa.Table, **columns: list[Any] | None) -> None:
        """A column without values is null."""
        own = count(self.last + 1), repeat(self._row.last + 1), repeat(self.now)
        others = (columns[one.name] or repeat(None) for one in list(table.c)[len(own) :])
        rows = list(zip(*own, *others, strict=False))
        bulk.insert(self._connection, table, rows)
        self.last += len(rows)

    def add_model(self, **columns: Any) -> None:
        self._connection.execute(sa.insert(models), {"since": self.now, **columns})

    def oldest(self, after: int, age: float, most: int) -> list[Any]:
        """The decisions that follow the number `after`, up to the first that is too young."""
        query = sa.select(decisions).where(decisions.c.number > after).order_by("number")
        rows = self._connection.execute(query.limit(most)).all()
        young = (i for i, row in enumerate(rows) if row.at > self.now - age)
        return list(rows[: next(young, most)])

    def delete_up_to(self, number: int) -> None:
        self._connection.execute(sa.delete(labels).where(labels.c.decision <= number))
        self._connection.execute(sa.delete(decisions).where(decisions.c.number <= number))

    def store(self) -> None:
        names = ("model", "period", "last", "uncounted", "settled")
        now = {name: getattr(self, name) for name in names}
        now["state"] = self.state.astype("<f8", copy=False).tobytes()
        if changed := {name: one for name, one in now.items() if one != getattr(self._row, name)}:
            self._connection.execute(_WRITE, changed)


class Ledger:
    """As one model uses it: once another has taken over, every call is refused."""

    def __init__(self, url: str) -> None:
        self._engine = _engine(sa.make_url(url))
        self._is_sqlite = self._engine.dialect.name == "sqlite"
        self._queue = threading.Lock()  # SQLite would have threads poll for their turn
        self._member: tuple[str, str] | None = None

    def __str__(self) -> str:
        return str(self._engine.url.set(query={}))  # without a password

    @contextmanager
    def joining(self) -> Iterator[Turn]:
        """The first turn, which makes the tables. A new stream has no model yet."""
        with self._transaction() as connection:
            if not self._is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SET_UP_LOCK)))
            stream.create(connection, checkfirst=True)
            version = connection.scalar(sa.select(stream.c.version))
            if version is None:
                schema.metadata.create_all(connection)
                texts = {"model": "", "period": "", "state": b""}
                numbers = {"version": schema.VERSION, "last": 0, "uncounted": 0, "settled": 0}
                connection.execute(sa.insert(stream), texts | numbers)
            elif version != schema.VERSION:
                raise ValueError(
                    f"--database has version {version} of the schema, but this release reads "
                    f"{schema.VERSION}. Upgrade keras-eum."
                )
            yield (turn := Turn(connection, connection.execute(_LOCK).one()))
            turn.store()
        self._member = turn.model, turn.period

    @contextmanager
    def turn(self) -> Iterator[Turn]:
        with self._transaction() as connection:
            yield (turn := Turn(connection, self._own(connection.execute(_LOCK).one())))
            turn.store()

    @contextmanager
    def reading(self) -> Iterator[Reading]:
        with self._engine.connect() as connection:
            yield Reading(connection, self._own(connection.execute(_READ).one()))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        if not self._queue.acquire(timeout=_PATIENCE):
            raise Refusal("The ledger is busy. Try again.", HTTPStatus.SERVICE_UNAVAILABLE)
        try:
            with self._engine.begin() as connection:
                if self._is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
        finally:
            self._queue.release()

    def _own(self, row: Any) -> Any:
        if (row.model, row.period) != self._member:
            message = "Another export, or another --period, has taken over. Call a newer replica."
            raise Refusal(message, HTTPStatus.SERVICE_UNAVAILABLE)
        return row


def _engine(url: sa.URL) -> sa.Engine:
    kind = url.get_backend_name()
    if kind == "sqlite" and url.database not in (None, "", ":memory:"):
        engine = sa.create_engine(url, hide_parameters=True, connect_args={"timeout": _PATIENCE})
        settings = ["PRAGMA journal_mode = WAL", "PRAGMA synchronous = FULL"]
        # Random ids touch a page each, which is then read and copied less often.
        settings += ["PRAGMA cache_size = -32000", "PRAGMA wal_autocheckpoint = 16000"]
    elif kind in ("postgresql", "postgres"):
        engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            hide_parameters=True,
            pool_pre_ping=True,
            client_encoding="utf8",
            isolation_level="READ COMMITTED",
            connect_args={"connect_timeout": _PATIENCE, "tcp_user_timeout": 1000 * _PATIENCE},
        )
        settings = [f"SET lock_timeout = '{_PATIENCE}s'"]
        settings += [f"SET idle_in_transaction_session_timeout = '{_LONGEST_TURN}s'"]
        # A plan from when the ledger was small would read all of it.
        settings += ["SET plan_cache_mode = force_custom_plan"]
    else:
        raise ValueError(
            f"--database must be an SQLite file or PostgreSQL. Received: {url}. Pass "
            "sqlite:///decisions.sqlite or postgresql://user@host/name."
        )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        for setting in settings:
            connection.execute(setting)
        connection.commit()

    return engine
