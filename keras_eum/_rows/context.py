"""Each row's named weights, such as its amount or its group."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from keras_eum._base.assertions import require, require_rows
from keras_eum._base.backend import Tensor, after, dtype_of, is_array, is_concrete, to_numpy
from keras_eum._base.frames import columns_of, is_frame, is_pandas
from keras_eum._base.ops import ops
from keras_eum._rows import checks
from keras_eum._rows.arrays import as_like

# The names whose product weighs a row. The first view of any goal is the plain one, `()`.
View = tuple[str, ...]
# A request or an export has entries of its own by these names.
_TAKEN = ("decisions", "indices", "labels", "logits", "mask", "probabilities", "receipt", "state")
_REMEDY = "Fill in what is missing. A weight of zero leaves a row out of the weighted counts."


def check_name(name: Any) -> str:
    if not isinstance(name, str) or not name or name.lower() in (*_TAKEN, "y_true"):
        raise ValueError(
            f"`by` must name an entry of `context`, and not be y_true or {_TAKEN}. Received: "
            f"by={name!r:.60}. Pass a name such as 'amount', and its values in `context`."
        )
    return name


def names_in(views: Iterable[View]) -> list[str]:
    return sorted({name for view in views for name in view})


def picked(argument: str, given: Any, names: Sequence[str]) -> dict[str, Any]:
    """The entries that are needed, of a dict or a DataFrame."""
    if not names:
        if given is not None:
            raise ValueError(
                f"`{argument}` was given, but the utility reads none. Drop it, or use "
                "`utilities.Weighted(utility, by=name)`."
            )
        return {}
    if is_frame(given) and not is_pandas(given):
        given = {name: one.to_numpy() for name, one in columns_of(given, argument).items()}
    keys = list(given.keys()) if isinstance(given, Mapping) or hasattr(given, "columns") else None
    if missing := [name for name in names if name not in (keys or ()) or given[name] is None]:
        received = f"a {type(given).__name__}" if keys is None else f"the keys {keys}"
        raise ValueError(
            f"`{argument}` lacks {missing}. Received: {None if given is None else received}. Pass "
            f"a dict with the keys {list(names)}, and one value for each row in each."
        )
    return {name: given[name] for name in names}


def read_weights(context: Mapping[str, Any], views: Sequence[View], outputs: Tensor) -> Any:
    """For one column of `outputs`: a weight for each row and view, and which rows are valid."""
    if not (names := names_in(views)):
        return ops.ones_like(ops.reshape(outputs, (-1, 1))), True
    return weights_of(as_table(context, names, outputs), views, dtype_of(outputs))


def weights_of(table: Tensor, views: Sequence[View], dtype: str) -> Any:
    """As `read_weights`, from a column for each name."""
    names = names_in(views)
    check = checks.weights("`, `".join(names), table)._replace(remedy=_REMEDY)
    if is_array(table) or is_concrete(table):  # then the message can name the one at fault
        for name, column in zip(
            names, (table if is_array(table) else to_numpy(table)).T, strict=True
        ):
            require(*checks.weights(name, column)._replace(remedy=_REMEDY))
    valid = True if is_array(table) else require_rows(*check)
    table = ops.cast(ops.concatenate([table, ops.ones_like(table[:, :1])], axis=-1), dtype)
    # A view with fewer names is filled up with the column of ones.
    factors = zip_longest(
        *([names.index(name) for name in view] for view in views), fillvalue=len(names)
    )
    return math.prod(ops.take(table, np.array(places), axis=1) for places in factors), valid


def as_table(context: Mapping[str, Any], names: Sequence[str], outputs: Tensor) -> Tensor:
    """A column for each name, in float32 as an export takes them, so all paths decide alike."""

    def leading(shape: Any) -> tuple[Any, ...]:
        return tuple(shape)[: -1 if len(shape) > 1 and shape[-1] == 1 else None]

    columns, wanted, is_static = [], leading(outputs.shape), True
    for name in names:
        values = ops.cast(as_like(name, context[name], outputs), "float32")
        found = leading(values.shape)
        pairs = zip(found, wanted, strict=False)
        if len(found) != len(wanted) or any(None not in two and two[0] != two[1] for two in pairs):
            raise ValueError(
                f"`{name}` has shape {tuple(values.shape)}, which does not fit rows of shape "
                f"{tuple(outputs.shape)}. Pass one value for each row."
            )
        is_static &= None not in (*found, *wanted)
        columns.append(ops.reshape(values, (-1, 1)))
    if not is_static:
        sizes = ops.stack([ops.size(one) for one in columns])
        problem = f"The length of `{'`, `'.join(names)}` does not fit the rows"
        fits = require(sizes == ops.size(outputs), sizes, problem, "Pass one value for each row.")
        columns = after([fits], columns)
    return ops.concatenate(columns, axis=-1)
