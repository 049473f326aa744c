"""The ledger's tables. They are stored data: a change needs a new version, and a migration."""

import sqlalchemy as sa

VERSION = 1
metadata = sa.MetaData()
# SQLite stores rows by their key only if its type is spelled INTEGER.
_Number = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _required(name: str, kind: sa.types.TypeEngine | type[sa.types.TypeEngine]) -> sa.Column:
    return sa.Column(name, kind, nullable=False)


def _event() -> list[sa.Column]:
    """Decisions and labels are numbered together, in the order in which they were counted."""
    return [
        sa.Column("number", _Number, primary_key=True, autoincrement=False),
        _required("call", _Number),  # the first number of its transaction
        _required("at", sa.Double),  # seconds since 1970
    ]


# Its one row is the lock that replicas take turns on.
stream = sa.Table(
    "eum_stream",
    metadata,
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    _required("model", sa.Text),
    _required("period", sa.Text),
    _required("last", _Number),  # the last number given out
    _required("uncounted", _Number),  # decisions up to this one are not in the state
    _required("settled", _Number),  # those up to this one have a label
    _required("state", sa.LargeBinary),  # little-endian float64
)
models = sa.Table(
    "eum_models",
    metadata,
    sa.Column("model", sa.Text, primary_key=True),
    _required("since", sa.Double),
    _required("name", sa.Text),
    _required("kind", sa.Text),
    _required("config", sa.Text),  # JSON, as are `record`, `threshold`, `inputs` and `label`
)
decisions = sa.Table(
    "eum_decisions",
    metadata,
    *_event(),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    _required("model", sa.Text),
    _required("record", sa.Text),
    sa.Column("threshold", sa.Text),
    sa.Column("inputs", sa.Text),
)
# A correction is a further row.
labels = sa.Table(
    "eum_labels",
    metadata,
    *_event(),
    sa.Column("decision", _Number, nullable=False, index=True),
    _required("label", sa.Text),
    _required("is_settled", sa.Boolean),
)
