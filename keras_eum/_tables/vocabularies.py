"""Which values get a flag, chosen on one network's training rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from keras_eum._base.backend import tf
from keras_eum._base.warn import warn
from keras_eum._rows.arrays import dense
from keras_eum._tables import zones
from keras_eum._tables.frames import Kinds
from keras_eum._tables.layers.columns import Columns, folded, spaced, trimmed
from keras_eum._tables.layers.dates import minutes_of

_FEWEST_ROWS_OF_A_VALUE, _MOST_FLAGS_OF_A_COLUMN, _MOST_FLAGS = 3, 2000, 4000
# A column with up to this many values comes before all larger ones.
_FEW_VALUES = 50
# Whole numbers are codes if there are this many, and neighbours differ by so many standard errors.
_FEWEST_CODES, _CLEARLY = 30, 6.0
_MOST_TARGETS = 8


def targets_of(y: Any) -> np.ndarray:
    """0/1 columns for the commonest few classes or labels."""
    marks = sparse.csr_matrix(y) if y.ndim > 1 else sparse.eye(y.max() + 1, format="csr")[y]
    return dense(marks[:, np.argsort(-marks.getnnz(axis=0), kind="stable")[:_MOST_TARGETS]])


def jaggedness(values: np.ndarray, targets: np.ndarray, fewest: int = 2) -> float:
    """How far the labels' rates of neighbouring values differ beyond chance, in standard errors.

    A smooth effect gives about none. Nor does one that is under twice what chance gives.
    """
    _, places, rows = np.unique(values, return_inverse=True, return_counts=True)
    if (kept := rows >= _FEWEST_ROWS_OF_A_VALUE).sum() < fewest:
        return 0.0
    hits = np.stack([np.bincount(places, column)[kept] for column in targets.T])
    rows = rows[kept]
    pooled = (hits[:, 1:] + hits[:, :-1]) / (rows[1:] + rows[:-1])
    variance = pooled * (1 - pooled) * (1 / rows[1:] + 1 / rows[:-1])
    # Neighbours whose rows all have one label say nothing.
    pairs = np.maximum((variance > 0).sum(axis=1), fewest)
    # One step is no jaggedness, however steep.
    squares = np.minimum(np.diff(hits / rows) ** 2 / np.maximum(variance, 1e-12), 25).sum(1) / pairs
    return float(((squares > 2) * (squares - 1) * np.sqrt(pairs / 3)).max())


def coded_columns(x: Any, width: int, targets: np.ndarray) -> list[int]:
    """Those of the first `width` whose whole numbers are names, as the labels show."""
    x, found = x[:, :width].tocsc() if sparse.issparse(x) else x, []
    enough = np.diff(x.indptr) > x.shape[0] / 2 if sparse.issparse(x) else np.ones(width, bool)
    for j in np.flatnonzero(enough):
        known = ~np.isnan(values := dense(x[:, [j]]).ravel())
        is_whole = not (values[known] % 1).any()
        if is_whole and jaggedness(values[known], targets[known], _FEWEST_CODES) > _CLEARLY:
            found.append(int(j))
    return found


def fitted_columns(
    table: dict[str, np.ndarray], kinds: Kinds, targets: np.ndarray, complete: list[str]
) -> Columns:
    def named(*wanted: str) -> list[str]:
        return [name for name, kind in kinds.items() if kind.name in wanted]

    counts, words, spelled, worths = {}, {}, {}, {}
    for name in named("text"):
        exact = trimmed(table[name])
        values, exact = (
            np.array(list(map(bytes.decode, one.numpy())), object) for one in (folded(exact), exact)
        )
        if _is_free_text(name, own := Counter(values)):
            words[name] = _word_counts(own)
            continue
        counts[name], spelled[name] = own, _rival_spellings(values, exact)
        numbers = {value: number for number, value in enumerate(own)}
        worths[name] = jaggedness(np.array([numbers[one] for one in values]), targets)
    days = {name: minutes_of(name, table[name]).numpy() / 1440 for name in named("date")}
    layer = Columns(
        numbers=named("number", "code"),
        dates=[(name, *_span(one)) for name, one in days.items()],
        categories=commonest(counts, worths),
        words=commonest(words),
        spellings=commonest(spelled, worths),
        zones={name: kinds[name].zone and zones.offsets(kinds[name].zone) for name in days},
        complete=complete,
    )
    if not layer.width:
        raise ValueError(f"No column of `X` has a value that recurs: {list(kinds)}. Add others.")
    return layer


def commonest(
    counts: Mapping[Any, Counter[Any]], worths: Mapping[Any, float] | None = None
) -> list[tuple[Any, list[Any]]]:
    """Of each column. Where there are too many in all, the columns that are worth least lose."""
    listed = {
        key: [
            v for v, n in own.most_common(_MOST_FLAGS_OF_A_COLUMN) if n >= _FEWEST_ROWS_OF_A_VALUE
        ]
        for key, own in counts.items()
    }
    room, worth = _MOST_FLAGS, (worths or {}).get
    for key in sorted(
        listed, key=lambda k: (len(listed[k]) > _FEW_VALUES, -worth(k, 0), len(listed[k]))
    ):
        listed[key] = listed[key][:room]
        room -= len(listed[key])
    return [(key, values) for key, values in listed.items() if values]


def _span(days: np.ndarray) -> tuple[float, float]:
    return (0.0, 0.0) if np.isnan(days).all() else (np.nanmin(days), np.nanmax(days))


def _is_free_text(name: str, counts: Counter[str]) -> bool:
    given = {value: rows for value, rows in counts.items() if value}
    rare = [value for value, rows in given.items() if rows < _FEWEST_ROWS_OF_A_VALUE]
    if sum(map(given.__getitem__, rare)) <= sum(given.values()) / 2:
        return False
    has_words, some = sum(" " in value for value in rare) > len(rare) / 2, "".join(rare[:100])
    is_numeric = sum(map(str.isdigit, some)) >= sum(map(str.isalpha, some))
    if not has_words or (is_numeric and not _are_lists_of_codes(given)):
        warn(
            f"Column {name!r} of `X` is text whose values are mostly too rare to learn from, as "
            f"{rare[0]!r} is. Drop it if it holds ids, and convert it if it holds numbers or dates."
        )
    return has_words


def _are_lists_of_codes(texts: dict[str, int]) -> bool:
    """Such as "E11.9 I10", whose words recur and are no parts of a date or a size."""
    words = Counter(word for text in texts for word in text.split())
    others = (n for word, n in words.items() if n < _FEWEST_ROWS_OF_A_VALUE or word[0].isdigit())
    return sum(others) < words.total() / 3


def _rival_spellings(values: np.ndarray, exact: np.ndarray) -> Counter[str]:
    """Such as Bb beside bb, or 01 beside 001, which may be codes of their own."""
    pairs = Counter(zip(values, exact, strict=True))
    common = {pair: rows for pair, rows in pairs.items() if rows >= _FEWEST_ROWS_OF_A_VALUE}
    ways = Counter(value for value, _ in common)
    return Counter({own: rows for (value, own), rows in common.items() if ways[value] > 1})


def _word_counts(texts: Counter[str]) -> Counter[str]:
    rows = spaced(tf.constant(list(texts))).numpy()
    return Counter(word for row in rows for word in dict.fromkeys(row.decode().split()))
