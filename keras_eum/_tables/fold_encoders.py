"""The estimator's networks, each behind encoders that were fitted to its own training rows.

A vocabulary that a held-out row helped to choose would know that row better than any new one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_eum._base.backend import on_host
from keras_eum._fit.plans import Split
from keras_eum._tables import encoding, frames
from keras_eum._tables.scaling import fitted_scaling
from keras_eum._tables.unusable import are_gaps, columns_in
from keras_eum._tables.vocabularies import coded_columns, fitted_columns, targets_of
from keras_eum.data._lookup import lookup


def fitted_encoders(
    table: Any, kinds: frames.Kinds, splits: list[Split], unused: Sequence[Any] = ()
) -> list[encoding.Encoders]:
    """All give rows of one width, so that the networks can share a compiled step."""
    is_raw = isinstance(table, dict)
    numbers = [name for name, kind in kinds.items() if kind.name in ("number", "code")]
    codes = {place for place, name in enumerate(numbers) if kinds[name].name == "code"}
    tables = table, splits[0].held_out.x
    has_gaps = bool(is_raw or unused) or any(
        np.isnan(one.data if sparse.issparse(one) else one).any() for one in tables
    )
    complete = [key for key, values in columns_in(table).items() if not any(are_gaps(values))]
    complete = [key for key in complete if key not in unused]
    options: dict[str, Any] = {"fill_gaps": has_gaps, "exact": is_raw}
    options["complete"] = complete if has_gaps and not is_raw else []
    found: list[encoding.Encoders] = []
    for train, *_ in splits:
        rows, targets = encoding.rows_of(table, train.rows), targets_of(train.y[train.rows])
        before = [fitted_columns(rows, kinds, targets, complete)] if is_raw else []
        x = encoding.encoded(before, rows)
        own = codes.union(coded_columns(x, len(numbers) if is_raw else x.shape[1], targets))
        found.append([*before, fitted_scaling(x, codes=sorted(own), **options)])
    width = max(own[-1].width for own in found)
    return [[*own[:-1], own[-1].padded_to(width)] for own in found]


def encoded_splits(encoders: list[encoding.Encoders], splits: list[Split]) -> Iterator[Split]:
    """One encoding of the tables is held at a time."""
    finds: dict[int, Any] = {}
    for own, split in zip(encoders, splits, strict=True):
        finds = {} if own else finds
        for one in filter(None, split):
            if id(one.x) not in finds:
                with on_host():
                    finds[id(one.x)] = lookup("X", encoding.encoded(own, one.x), one.y.shape[0])
        yield Split._make(one and replace(one, find=finds[id(one.x)]) for one in split)


def own_network(model: Callable[[int, int], keras.Model], width: int, columns: int) -> keras.Model:
    network = model(width, columns)
    shape = tuple(network(keras.Input((width,))).shape)
    if shape[1:] != (columns,):
        raise ValueError(
            f"`model` must return {columns} output(s) for each row. Received: shape {shape}. "
            "Size its last layer by `n_outputs`."
        )
    return network
