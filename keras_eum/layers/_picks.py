"""Which rule of a mixture a row gets: where a fast wheel stops that its probabilities turn.

A hash would do as well on these very numbers, but gives another rule after one last bit, and
last bits differ between devices and batch sizes.
"""

import numpy as np
from keras import ops

from keras_eum import _stored
from keras_eum._base.backend import Tensor

_WANTED_TURNS = 256  # over the spread of the rows
_STEADY_TURNS = 4096  # over their size, so that rounding moves the wheel by under a thousandth


def turns_for(probabilities: np.ndarray) -> float:
    """How often the wheel turns for a unit of probability, to spread rows like these evenly."""
    terms = probabilities * _gears(probabilities.shape[1])
    spread = max(terms.sum(axis=1).std(), 1e-30)
    size = max(np.sqrt((terms**2).sum(axis=1).mean()), 1e-30)
    steady = _STEADY_TURNS / size
    return float(np.clip(steady, min(1 / spread, 256 * steady), _WANTED_TURNS / spread))


def pick(probabilities: Tensor, mixture: Tensor, turns: float | None) -> Tensor:
    if turns is None:
        place = _stored.hashed_place(probabilities)
    else:
        gears = (turns * _gears(probabilities.shape[-1])).astype("float32")
        place = _fraction(ops.sum(_fraction(probabilities * gears), axis=-1))
    passed = ops.cast(place[:, None] >= ops.cumsum(mixture)[:-1], "int32")
    return ops.sum(passed, axis=-1)


def _gears(columns: int) -> np.ndarray:
    """All different, since a row's probabilities may sum to 1."""
    return 0.5 + np.arange(1, columns + 1) * (np.sqrt(5) - 1) / 2 % 1


def _fraction(values: Tensor) -> Tensor:
    return values - ops.floor(values)
