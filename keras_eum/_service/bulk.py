"""Statements for many rows. With a parameter for each value, they would take most of a call."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from keras_eum._service.records import as_text

_LISTED = sa.bindparam("listed", type_=sa.Text)  # as JSON


def rows_with(connection: sa.Connection, column: sa.Column, values: Sequence[Any]) -> list[Any]:
    """In the order of their numbers."""
    query = _select(connection.dialect.name, column)
    return sorted(connection.execute(query, {"listed": as_text(values)}), key=lambda r: r.number)


def insert(connection: sa.Connection, table: sa.Table, rows: list[tuple[Any, ...]]) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(_insert_each(table), rows)
    else:
        connection.execute(_insert_listed(table), {"listed": as_text(rows)})


@cache
def _select(dialect: str, column: sa.Column) -> Any:
    if dialect == "sqlite":
        value: Any = sa.func.json_each(_LISTED).table_valued("value").c.value
    else:
        value = sa.cast(sa.func.json_array_elements_text(sa.cast(_LISTED, sa.JSON)), column.type)
    return sa.select(column.table).where(column.in_(sa.select(value)))


@cache
def _insert_each(table: sa.Table) -> str:
    return str(sa.insert(table).compile(dialect=sqlite.dialect()))


@cache
def _insert_listed(table: sa.Table) -> Any:
    rows = sa.func.jsonb_array_elements(sa.cast(_LISTED, postgresql.JSONB))
    row = rows.table_valued(sa.column("value", sa.JSON)).c.value
    fields = (sa.cast(row[place].as_string(), one.type) for place, one in enumerate(table.c))
    return sa.insert(table).from_select(list(table.c), sa.select(*fields))
