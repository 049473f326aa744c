"""What every search over candidate rules needs."""

from __future__ import annotations

import numpy as np

MOST_ROUNDS = 20
MOST_ENTRIES = 2**21  # in one array of candidate counts
_SPREAD = 128


def best(values: np.ndarray, distance: np.ndarray) -> int:
    """The best value; among equals, the least move."""
    values = np.where(np.isnan(values), -np.inf, values)
    top = values.max()
    return int(np.argmin(np.where(values >= top - 1e-13 * abs(top), distance, np.inf)))


def shortlist(distance: np.ndarray, room: int) -> np.ndarray:
    """The places of the `room` nearest candidates, and of an even spread of the others."""
    if len(distance) <= 2 * room:
        return np.arange(len(distance))
    nearest = np.argpartition(distance, room)[:room]
    return np.union1d(nearest, np.linspace(0, len(distance) - 1, min(room, _SPREAD)).astype(int))
