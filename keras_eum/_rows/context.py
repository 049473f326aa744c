"""Each row's named weights, such as its amount or its group."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_eum._base.assertions import require, require_rows
from keras_eum._base.backend import Tensor, after, dtype_of, is_array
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
    rows = ops.reshape(outputs, (-1, 1))
    columns, valid = {}, True
    for name in names_in(views):
        # As an export takes them, so that every path decides alike.
        values = ops.cast(as_like(name, context[name], outputs), "float32")
        values = _as_column(name, values, outputs)
        check = checks.weights(name, values)._replace(remedy=_REMEDY)
        valid &= require(*check) if is_array(values) else require_rows(*check)
        columns[name] = ops.cast(values, dtype_of(outputs))
    ones = ops.ones_like(rows)
    products = [math.prod((columns[name] for name in view), start=ones) for view in views]
    return ops.concatenate(products, axis=-1), valid


def _as_column(name: str, values: Tensor, outputs: Tensor) -> Tensor:
    def leading(shape: Any) -> tuple[Any, ...]:
        return tuple(shape)[: -1 if len(shape) > 1 and shape[-1] == 1 else None]

    found, wanted = leading(values.shape), leading(outputs.shape)
    pairs = zip(found, wanted, strict=False)
    if len(found) != len(wanted) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(
            f"`{name}` has shape {tuple(values.shape)}, which does not fit rows of shape "
            f"{tuple(outputs.shape)}. Pass one value for each row."
        )
    if None in (*found, *wanted):
        size, problem = ops.size(values), f"The length of `{name}` does not fit the rows"
        fits = require(size == ops.size(outputs), size, problem, "Pass one value for each row.")
        values = after([fits], values)
    return ops.reshape(values, (-1, 1))
