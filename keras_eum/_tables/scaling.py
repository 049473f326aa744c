"""Fits the `Standardize` layer to a table, dense or sparse."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from keras_eum._rows.arrays import dense
from keras_eum._tables.layers.standardize import Standardize
from keras_eum._tables.vocabularies import commonest

# A spread below this share of a column's size is lost in float32; below the next, in float64 too.
_BLURRED, _NOISE = 1e-4, 1e-14
# The middle 90% of a normal distribution, in standard deviations.
_MIDDLE = 3.3
# A marker, such as 999999, has this share of the rows, and lies so many ranges beyond the rest.
_MARKED_SHARE, _MARKER_DISTANCE, _MOST_MARKERS = 0.01, 10.0, 3
_FEWEST_BAG_COLUMNS, _FULLEST_BAG = 200, 0.15


def fitted_scaling(
    x: Any,
    *,
    codes: Sequence[int] = (),
    complete: Sequence[int] = (),
    fill_gaps: bool = False,
    exact: bool = False,
) -> Standardize:
    """`codes` are the columns whose numbers name categories. `exact` asks for float64."""
    (centres, spreads, full, signed, has_gap), markers = _statistics(x)
    varies = spreads > _NOISE * abs(centres)
    in_bag = varies & (full < 0.5) & ~signed
    is_bag = in_bag.sum() >= _FEWEST_BAG_COLUMNS and full[in_bag].mean() < _FULLEST_BAG
    counts = {j: Counter(dense(x[:, [j]]).ravel().tolist()) for j in codes}
    levels = [(j, value) for j, values in commonest(counts) for value in values]
    return Standardize(
        centres=centres.tolist(),
        factors=(varies / np.where(varies, spreads, 1)).tolist(),
        bag=np.flatnonzero(in_bag & is_bag).tolist(),
        levels=list(dict.fromkeys(levels + markers)),
        markers=markers,
        complete=list(complete),
        gaps=np.flatnonzero(has_gap).tolist() if fill_gaps or has_gap.any() else None,
        dtype="float64" if exact or _blurred(centres, spreads).any() else "float32",
    )


def _blurred(centres: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    delicate = (spreads < _BLURRED * abs(centres)) | (spreads < 1e-30) | (spreads > 1e30)
    return delicate & (spreads > _NOISE * abs(centres))


def _statistics(x: Any) -> tuple[tuple[np.ndarray, ...], list[tuple[int, float]]]:
    """Each column's centre, spread, share of nonzero rows, any negative and any gap; and markers.

    A column that is mostly zero keeps its zeros, and its other values get a size of about 1.
    """
    x = x.tocsc() if sparse.issparse(x) else x
    found, markers = np.zeros((5, x.shape[1])), []
    for j in range(x.shape[1]):
        stored = x.data[x.indptr[j] : x.indptr[j + 1]] if sparse.issparse(x) else x[:, j]
        values = stored[stored != 0].astype("float64")
        gaps = np.isnan(values)
        zeros, values = x.shape[0] - len(values), values[~gaps]
        own = _markers(values, zeros)
        markers += [(j, one) for one in own]
        values, zeros = values[~np.isin(values, own)], zeros * (0 not in own)
        centre, spread = 0.0, abs(values).mean() if values.size else 0.0
        if len(values) > zeros:
            centre, spread = _centre_and_spread(np.append(values, np.zeros(zeros)))
        found[:, j] = centre, spread, 1 - zeros / x.shape[0], (values < 0).any(), gaps.any()
    return (*found[:3], *found[3:].astype(bool)), markers


def _markers(nonzero: np.ndarray, zeros: int) -> list[float]:
    """Common values far beyond the others, which would squeeze those into one."""
    values = np.append(nonzero, np.zeros(zeros * (len(nonzero) > zeros)))
    distinct, rows = np.unique(values, return_counts=True)
    is_common = rows >= max(3, _MARKED_SHARE * (len(nonzero) + zeros))
    for low, high in sorted(product(range(_MOST_MARKERS + 1), repeat=2), key=sum)[:0:-1]:
        rest = distinct[low : max(0, len(distinct) - high)]
        outer = np.r_[:low, len(distinct) - high : len(distinct)]
        if len(rest) >= 3 and is_common[outer].all():
            distances = np.maximum(rest[0] - distinct[outer], distinct[outer] - rest[-1])
            if distances.min() > _MARKER_DISTANCE * (rest[-1] - rest[0]):
                return distinct[outer].tolist()
    return []


def _centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    low, centre, high = np.quantile(values, [0.05, 0.5, 0.95], method="nearest")
    others = abs(values - centre)[values != centre]
    if high - low > _NOISE * abs(centre) and np.ptp(others) > 0:
        return centre, (high - low) / _MIDDLE
    return centre, others.mean() if others.size else 0.0
