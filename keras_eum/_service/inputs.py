"""From a request's JSON to ids and arrays. Nothing is rounded or wrapped to fit."""

import base64
import re
from http import HTTPStatus
from types import NoneType
from typing import Any

import numpy as np

from keras_eum._export.model_inputs import allowed
from keras_eum._service.export import Arrays
from keras_eum._service.refusal import Refusal, shown

MOST_ROWS, LONGEST_ID = 10_000, 200
_ID = re.compile(rf"[^\x00-\x1f\x7f]{{1,{LONGEST_ID}}}")
# For each kind of dtype: what JSON may hold, and its name.
_TAKEN: dict[str, tuple[set[type], str]] = {
    "f": ({float, int, bool, NoneType}, "numbers, or null for a gap"),
    "i": ({float, int, bool}, "whole numbers"),
    "u": ({float, int, bool}, "whole numbers"),
    "b": ({float, int, bool}, "true or false"),
    "O": ({str, dict, NoneType}, 'texts, null for a gap, or {"b64": ...} for bytes'),
}


def fields(body: Any, *names: str) -> list[Any]:
    if not isinstance(body, dict) or body.keys() != set(names):
        received = list(body) if isinstance(body, dict) else body
        raise Refusal(f"The body must have the keys {list(names)}. Received: {shown(received)}.")
    return [body[name] for name in names]


def rows_of(name: str, values: Any, count: int | None = None) -> list[Any]:
    if not isinstance(values, list):
        raise Refusal(f"`{name}` must be a list of rows. Received: {shown(values)}.")
    if len(values) > MOST_ROWS:
        message = f"`{name}` has {len(values):,} rows. Send at most {MOST_ROWS:,} in one call."
        raise Refusal(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    if count not in (None, len(values)):
        raise Refusal(f"`{name}` has {len(values):,} rows, but the call has {count:,}.")
    return values


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def read_ids(values: Any) -> list[str]:
    """A whole number stands for its digits."""
    ids = [str(one) if type(one) is int else one for one in rows_of("ids", values)]
    for one in ids:
        if not (isinstance(one, str) and is_id(one)):
            raise Refusal(
                f"`ids` must be whole numbers of 64 bits, or texts of 1 to {LONGEST_ID} characters "
                f"without control characters. Received: {shown(one)}."
            )
    return ids


def read_inputs(given: Any, specs: dict[str, Any], count: int | None = None) -> Arrays:
    """A table's columns may have their own names, or those that the export gave them."""
    if not isinstance(given, dict):
        raise Refusal(f"`inputs` must map {sorted(specs)} to lists. Received: {shown(given)}.")
    names = {name if name in specs else allowed(name): name for name in given}
    unknown = [name for own, name in names.items() if own not in specs]
    missing = sorted(specs.keys() - names)
    if missing or unknown or len(names) < len(given):
        problems = [f"lacks {missing}"] * bool(missing) + [f"has {shown(unknown)}"] * bool(unknown)
        problem = " and ".join(problems) or "has a name twice"
        raise Refusal(f"`inputs` {problem}. Send exactly {sorted(specs)}.")
    arrays = {}
    for own, name in names.items():
        count = len(rows := rows_of(name, given[name], count))
        arrays[own] = _array(name, rows, specs[own])
    return arrays


def blank(spec: Any, rows: int) -> np.ndarray:
    """Zeros that fit."""
    return np.zeros([rows, *(size or 1 for size in spec.shape[1:])], spec.dtype.as_numpy_dtype)


def _array(name: str, rows: list[Any], spec: Any) -> np.ndarray:
    if not rows:  # JSON cannot show their width
        return blank(spec, 0)
    dtype = np.dtype(spec.dtype.as_numpy_dtype)
    types, wanted = _TAKEN["f" if spec.dtype.is_floating else dtype.kind]

    def refusal(value: Any) -> Refusal:
        return Refusal(f"`{name}` must hold {wanted}, as {dtype}. Received: {shown(value)}.")

    values = np.array(rows, object)  # in which a long text pads no others
    flat = values.ravel().tolist()
    if list in (found := set(map(type, flat))):
        raise Refusal(f"The rows of `{name}` differ in shape. Send one shape in each call.")
    if not found <= types:
        raise refusal(next(one for one in flat if type(one) not in types))
    shape = _fitting_shape(name, values.shape, spec.shape)
    if dtype.kind == "O":
        return np.array([_text(name, one) for one in flat], object).reshape(shape)
    if spec.dtype.is_floating:
        with np.errstate(over="ignore"):
            array = np.array(flat, "float64").astype(dtype)
        is_wrong = np.isinf(array)
    else:
        lowest, highest = (0, 1) if dtype.kind == "b" else (spec.dtype.min, spec.dtype.max)
        # As objects, large whole numbers keep all their digits.
        array = values.ravel()
        is_wrong = (array < lowest) | (array > highest) | (array % 1 != 0)
    if is_wrong.any():
        raise refusal(flat[is_wrong.argmax()])
    return array.astype(dtype, copy=False).reshape(shape)


def _fitting_shape(name: str, shape: tuple[int, ...], wanted: Any) -> tuple[int, ...]:
    """A last axis of one, as of a column or a grey image, may be left out or added."""
    for one in (shape, (*shape, 1), shape[:-1] if shape[-1] == 1 else shape):
        if wanted.is_compatible_with(one):
            return one
    raise Refusal(f"`{name}` must have shape {wanted}, with the rows first. Received: {shape}.")


def _text(name: str, value: Any) -> str | bytes:
    if not isinstance(value, dict):
        return value or ""
    try:
        return base64.b64decode(value["b64"], validate=True)
    except (KeyError, TypeError, ValueError):
        message = f'Bytes in `{name}` must be {{"b64": their Base64}}. Received: {shown(value)}.'
        raise Refusal(message) from None
