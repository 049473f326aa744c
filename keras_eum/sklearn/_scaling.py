"""Columns whose unit or origin would hide them from a float32 network."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from scipy import sparse

from keras_eum.layers._standardize import Standardize

# Spreads that Keras's normalization, or for sparse rows the first layer, copes with.
_DENSE_SPREADS, _SPARSE_SPREADS = (1e-5, 1e15), (1e-3, 1e4)
# A spread below this share of a column's size is lost in float32; below the next, in float64 too.
_BLURRED, _NOISE = 1e-4, 1e-14


def prepared(x: Any, *, rescale: bool) -> tuple[Any, Standardize | None, str]:
    """Float32 rows; the layer that makes them from raw ones, if needed; and its input dtype."""
    if sparse.issparse(x):
        spreads = abs(x).max(axis=0).toarray().ravel().astype("float64")
        centres, (least, most) = np.zeros_like(spreads), _SPARSE_SPREADS
    else:
        centres, spreads = x.mean(axis=0, dtype="float64"), x.std(axis=0, dtype="float64")
        least, most = _DENSE_SPREADS
    varies = (spreads > _NOISE * abs(centres)) & (
        True if sparse.issparse(x) else np.ptp(x, axis=0) > 0
    )
    blurred = varies & ((spreads < _BLURRED * abs(centres)) | (spreads < 1e-30) | (spreads > 1e30))
    delicate = blurred | (varies & ((spreads < least) | (spreads > most)))
    if not (rescale and delicate.any()):
        if blurred.any() and x.dtype == np.float64:
            warnings.warn(
                f"Column {blurred.argmax()} of `X` does not survive the float32 that `model` gets. "
                "Put a StandardScaler before the estimator.",
                stacklevel=4,
            )
        return x.astype("float32", copy=False), None, "float32"
    centres, factors = centres * delicate, 1 / np.where(delicate, spreads, 1)
    layer = Standardize(centres=centres.tolist(), factors=factors.tolist())
    rows = x @ sparse.diags(factors) if sparse.issparse(x) else (x - centres) * factors
    return rows.astype("float32"), layer, x.dtype.name if blurred.any() else "float32"
