"""The layers before the networks, run on the host and a part of the rows at a time."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_eum._base.backend import tf, to_numpy
from keras_eum._rows.arrays import dense
from keras_eum._tables.layers.columns import Columns
from keras_eum._tables.layers.standardize import Standardize
from keras_eum._tables.layers.trees import Trees

_PART_ENTRIES = 2**22
_WIDEST_DENSE_TABLE = 256
_MEMBERS = "keras_eum_members"

Encoders = list[Columns | Standardize]  # of one network, in their order


def rows_of(table: Any, rows: np.ndarray) -> Any:
    if isinstance(table, dict):
        return {name: values[rows] for name, values in table.items()}
    return table[rows]


def encoded(encoders: Encoders, table: Any, *, as_sparse: bool = False) -> Any:
    """Their outputs for all rows, which are sparse if the inputs are, or have many flags."""
    if not encoders:
        return table
    is_wide = isinstance(encoders[0], Columns) and encoders[0].width > _WIDEST_DENSE_TABLE
    parts = (_through(encoders, part) for part in parts_of(table, encoders[-1].width))
    if as_sparse or is_wide or sparse.issparse(table):
        return sparse.vstack([sparse.csr_matrix(part) for part in parts], format="csr")
    return np.concatenate(list(parts))


def outputs_of(network: keras.Model, table: Any) -> np.ndarray:
    """Other backends than TensorFlow could pass on neither text nor float64."""
    kinds = (
        sorted((one for one in network.layers if isinstance(one, kind)), key=lambda one: one.name)
        for kind in (Columns, Standardize)
    )
    each = [list(own) for own in zip(*filter(None, kinds), strict=True)]
    if not each:
        network = _members_of(network) if isinstance(network.output, dict) else network
        parts = parts_of(table, table.shape[1])
        return np.concatenate([to_numpy(network(part, training=False)) for part in parts])
    members, found = _members_of(network), []
    widths = [
        each[0][-1].width * len(each),
        *(one.width for one in members.layers if isinstance(one, Trees)),
    ]
    for part in parts_of(table, max(widths)):
        inputs = [_through(encoders, part) for encoders in each]
        found.append(to_numpy(members(inputs if len(each) > 1 else inputs[0], training=False)))
    return np.concatenate(found)


def behind(each: Sequence[Encoders], members: keras.Model, table: Any) -> keras.Model:
    """One network from the raw rows. `members` has an input for each list of encoders."""
    if isinstance(table, dict):
        inputs = {name: _column_input(name, values) for name, values in table.items()}
    else:
        is_exact = any(own and own[0].dtype == "float64" for own in each)
        dtype = "float64" if is_exact else "float32"
        inputs = keras.Input((table.shape[1],), dtype=dtype, name="features")
    # No layer may have a column's name.
    members.name, rows = _MEMBERS, [inputs] * len(each)
    for number, encoders in enumerate(each):
        for layer in encoders:
            layer.name = f"keras_eum_{type(layer).__name__.lower()}_{number:03}"
            rows[number] = layer(rows[number])
    return _network(inputs, members(rows if len(rows) > 1 else rows[0]))


def giving(network: keras.Model, names: list[str], columns: list[str] | None) -> keras.Model:
    """The same network, with those columns of its input beside its scores."""
    inputs, outputs = network.input, network.output
    scores = outputs["probabilities"] if isinstance(outputs, dict) else outputs
    if not names:
        return network if scores is outputs else _network(inputs, scores)
    return _network(inputs, {"probabilities": scores, **context_in(inputs, names, columns)})


def context_in(table: Any, names: list[str], columns: list[str] | None) -> dict[str, Any]:
    if isinstance(table, dict):
        return {name: table[name] for name in names}
    return {name: table[:, (columns or []).index(name)] for name in names}


def _members_of(network: keras.Model) -> keras.Model:
    return next((one for one in network.layers if one.name == _MEMBERS), network.layers[-1])


def _network(inputs: Any, outputs: Any) -> keras.Model:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")  # for a slash
        return keras.Model(inputs, outputs, name="network")


def _column_input(name: str, values: np.ndarray) -> Any:
    dtype = "string" if values.dtype == object else "float64"
    return keras.Input((), dtype=dtype, name=name.replace("/", "_slash_") or None)


def _through(encoders: Encoders, rows: Any) -> np.ndarray:
    for layer in encoders:
        if isinstance(layer, Standardize):
            rows = layer.on_host(rows)
        else:
            rows = layer.call({name: tf.constant(values) for name, values in rows.items()}).numpy()
    return rows


def parts_of(table: Any, width: int) -> Iterator[Any]:
    size = max(1, _PART_ENTRIES // max(width, 256))
    if isinstance(table, dict):
        for start in range(0, len(next(iter(table.values()))), size):
            yield {name: values[start : start + size] for name, values in table.items()}
    else:
        yield from (dense(table[start : start + size]) for start in range(0, table.shape[0], size))
