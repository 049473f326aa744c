"""`keras.ops`, except that NumPy arrays stay arrays and float64 stays float64.

One formula then serves a training graph and a search in NumPy. On JAX and PyTorch, `keras.ops`
alone would round float64 to float32.
"""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_eum._base.backend import dtype_of, is_array

_NUMPY: dict[str, Callable[..., Any]] = {
    "cast": np.asarray,
    "divide_no_nan": lambda a, b: np.where(b == 0, 0, a / np.where(b == 0, 1, b)),
    "relu": partial(np.maximum, 0),
    "sigmoid": special.expit,
    "softmax": special.softmax,
    "stop_gradient": lambda values: values,
}
# Those that Keras rounds, under their names in `jax.numpy` and `torch`.
_ROUNDED = {"max": "amax", "min": "amin"} | {
    name: name
    for name in (
        *("abs", "concatenate", "cumsum", "exp", "log", "maximum", "mean", "minimum"),
        *("reciprocal", "sqrt", "square", "stack", "sum", "where"),
    )
}


class _Ops:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return _dispatcher(name)


@cache
def _dispatcher(name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        leaves = (v for one in arguments for v in (one if isinstance(one, list | tuple) else [one]))
        values = [leaf for leaf in leaves if hasattr(leaf, "dtype")]
        if values and all(map(is_array, values)):
            return (_NUMPY.get(name) or getattr(np, name))(*arguments, **options)
        library = {"jax": "jax.numpy", "torch": "torch"}.get(keras.backend.backend())
        if library and name in _ROUNDED and "float64" in map(dtype_of, values):
            return getattr(importlib.import_module(library), _ROUNDED[name])(*arguments, **options)
        return getattr(keras.ops, name)(*arguments, **options)

    return call


def constant(values: np.ndarray, like: Any) -> Any:
    """`values` in the form and dtype of `like`."""
    if is_array(like):
        return values.astype(like.dtype)
    return keras.ops.convert_to_tensor(values.astype(dtype_of(like)), dtype_of(like))


ops: Any = _Ops()
