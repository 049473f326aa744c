"""Fits the `Standardize` layer to a table, dense or sparse."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from keras_eum._rows.arrays import dense
from keras_eum._tables.frames import commonest
from keras_eum._tables.layers.standardize import Standardize

# A spread below this share of a column's size is lost in float32; below the next, in float64 too.
_BLURRED, _NOISE = 1e-4, 1e-14
# The middle 90% of a normal distribution, in standard deviations.
_MIDDLE = 3.3
_FEWEST_BAG_COLUMNS, _FULLEST_BAG = 200, 0.15


def fitted_scaling(
    x: Any, *, codes: Sequence[int] = (), fill_gaps: bool = False, exact: bool = False
) -> Standardize:
    """`codes` are the columns whose numbers name categories. `exact` asks for float64."""
    centres, spreads, full, signed, has_gap = _statistics(x)
    varies = spreads > _NOISE * abs(centres)
    in_bag = varies & (full < 0.5) & ~signed
    is_bag = in_bag.sum() >= _FEWEST_BAG_COLUMNS and full[in_bag].mean() < _FULLEST_BAG
    counts = {j: Counter(dense(x[:, [j]]).ravel().tolist()) for j in codes}
    levels = [(j, value) for j, values in commonest(counts) for value in values]
    return Standardize(
        centres=centres.tolist(),
        factors=(varies / np.where(varies, spreads, 1)).tolist(),
        bag=np.flatnonzero(in_bag & is_bag).tolist(),
        levels=levels,
        gaps=np.flatnonzero(has_gap).tolist() if fill_gaps or has_gap.any() else None,
        dtype="float64" if exact or _blurred(centres, spreads).any() else "float32",
    )


def _blurred(centres: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    delicate = (spreads < _BLURRED * abs(centres)) | (spreads < 1e-30) | (spreads > 1e30)
    return delicate & (spreads > _NOISE * abs(centres))


def _statistics(x: Any) -> tuple[np.ndarray, ...]:
    """For each column: centre, spread, share of nonzero rows, any negative, and any gap.

    A column that is mostly zero keeps its zeros, and its other values get a size of about 1.
    """
    x = x.tocsc() if sparse.issparse(x) else x
    found = np.zeros((5, x.shape[1]))
    for j in range(x.shape[1]):
        stored = x.data[x.indptr[j] : x.indptr[j + 1]] if sparse.issparse(x) else x[:, j]
        values = stored[stored != 0].astype("float64")
        gaps = np.isnan(values)
        zeros, values = x.shape[0] - len(values), values[~gaps]
        centre, spread = 0.0, abs(values).mean() if values.size else 0.0
        if len(values) > zeros:
            centre, spread = _centre_and_spread(np.append(values, np.zeros(zeros)))
        found[:, j] = centre, spread, 1 - zeros / x.shape[0], (values < 0).any(), gaps.any()
    return *found[:3], *found[3:].astype(bool)


def _centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    low, centre, high = np.quantile(values, [0.05, 0.5, 0.95], method="nearest")
    others = abs(values - centre)[values != centre]
    if high - low > _NOISE * abs(centre) and np.ptp(others) > 0:
        return centre, (high - low) / _MIDDLE
    return centre, others.mean() if others.size else 0.0
