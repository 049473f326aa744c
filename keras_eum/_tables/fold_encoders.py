"""The estimator's networks, each behind encoders that were fitted to its own training rows.

A vocabulary that a held-out row helped to choose would know that row better than any new one.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_eum._base.backend import on_host
from keras_eum._fit.plans import Split
from keras_eum._tables import encoding, frames
from keras_eum._tables.scaling import fitted_scaling
from keras_eum.data._lookup import lookup


def fitted_encoders(
    table: Any, kinds: frames.Kinds, splits: list[Split]
) -> list[encoding.Encoders]:
    """All give rows of one width, so that the networks can share a compiled step."""
    numbers = [kind for kind, _ in kinds.values() if kind in ("number", "code")]
    codes = [place for place, kind in enumerate(numbers) if kind == "code"]
    is_raw = isinstance(table, dict)
    has_gaps = is_raw or bool(np.isnan(table.data if sparse.issparse(table) else table).any())
    found: list[encoding.Encoders] = []
    for train, *_ in splits:
        rows = encoding.rows_of(table, train.rows)
        before = [frames.fitted_columns(rows, kinds)] if is_raw else []
        x = encoding.encoded(before, rows)
        found.append([*before, fitted_scaling(x, codes=codes, fill_gaps=has_gaps, exact=is_raw)])
    width = max(own[-1].width for own in found)
    return [[*own[:-1], own[-1].padded_to(width)] for own in found]


def encoded_splits(
    table: Any, encoders: list[encoding.Encoders], splits: list[Split]
) -> Iterator[Split]:
    """One encoding of the table is held at a time."""
    find = None
    for own, (train, held_out, apart) in zip(encoders, splits, strict=True):
        if own or find is None:
            with on_host():
                find = lookup("X", encoding.encoded(own, table), train.y.shape[0])
        train, held_out = replace(train, find=find), replace(held_out, find=find)
        yield Split(train, held_out, apart and replace(apart, find=find))


def own_network(model: Callable[[int, int], keras.Model], width: int, columns: int) -> keras.Model:
    network = model(width, columns)
    shape = tuple(network(keras.Input((width,))).shape)
    if shape[1:] != (columns,):
        raise ValueError(
            f"`model` must return {columns} output(s) for each row. Received: shape {shape}. "
            "Size its last layer by `n_outputs`."
        )
    return network
