"""Under bounds, decisions that no change of one row, or of two together, improves.

Prices stop short of that: at a bound, each row that is taken must push another out.
"""

import math

import numpy as np

from keras_eum._goal.objective import Objective
from keras_eum._rows.confusion import Counts, count
from keras_eum.decisions._sweeps.base import MOST_ENTRIES

_MOST_MOVES = 96
_MOST_EXCHANGES = 200
_TOLERANCE = 1e-9


class Exchanges:
    def __init__(self, objective: Objective, p: np.ndarray) -> None:
        self._objective, self._p = objective, p
        pairs = MOST_ENTRIES // 4 // math.prod(objective.counts_shape)
        self._room = int(np.clip(math.isqrt(2 * pairs), 4, _MOST_MOVES))

    def improved(self, decisions: np.ndarray, gains: np.ndarray) -> tuple[float, np.ndarray]:
        """The value reached, and its decisions. `gains` say which rows are the close calls."""
        decisions, p = decisions.copy(), self._p
        counts = np.stack(count(p, decisions, 1.0, full_matrix=self._objective.full_matrix))
        value = self._objective.value(Counts(counts))
        for _ in range(_MOST_EXCHANGES):
            rows, steps = self._moves(decisions, gains)
            changes = changes_of(self._objective, p[rows], steps)
            first, second = np.triu_indices(len(rows))
            # Two moves must not touch the same entry; a move paired with itself stands alone.
            apart = (rows[first] != rows[second]) | ~(steps[first] * steps[second]).any(axis=1)
            first, second = first[apart | (first == second)], second[apart | (first == second)]
            both = (first != second).reshape(-1, *[1] * (changes.ndim - 2))
            trials = (counts[:, None] + changes[:, first] + both * changes[:, second]).clip(0)
            trials[trials <= 1e-9] = 0
            values = self._objective.value(Counts(trials)) if len(rows) else [value]
            best = int(np.nan_to_num(values, nan=-np.inf).argmax())
            if not values[best] > value + _TOLERANCE * abs(value):
                break
            for move in {first[best], second[best]}:
                decisions[rows[move]] += steps[move]
            counts, value = trials[:, best], values[best]
        return float(value), decisions

    def _moves(self, decisions: np.ndarray, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cheapest changes: their rows, and what each adds to that row's decisions."""
        m, chosen = decisions.shape[1], decisions > 0
        if self._objective.budget is None:
            halves = (np.where(chosen, gains, np.inf), np.where(chosen, np.inf, -gains))
            rows, labels = np.divmod(np.concatenate([self._cheapest(one, 2) for one in halves]), m)
            return rows, _marks(labels, m) * (1 - 2 * decisions[rows])
        weakest = np.where(chosen, gains, np.inf).argmin(axis=1)
        strongest = np.where(chosen, -np.inf, gains).argmax(axis=1)
        each_row = np.arange(len(gains))
        to_take = np.where(chosen, np.inf, gains[each_row, weakest, None] - gains)
        to_drop = np.where(chosen, gains - gains[each_row, strongest, None], np.inf)
        to_drop[each_row, weakest] = np.inf  # that swap is among the others
        to_drop[chosen.all(axis=1)] = np.inf
        rows, labels = np.divmod(self._cheapest(np.hstack([to_take, to_drop]), 1), 2 * m)
        taken = np.where(labels < m, labels, strongest[rows])
        dropped = np.where(labels < m, weakest[rows], labels - m)
        return rows, _marks(taken, m) - _marks(dropped, m)

    def _cheapest(self, costs: np.ndarray, parts: int) -> np.ndarray:
        costs, room = costs.ravel(), self._room // parts
        places = np.argpartition(costs, room)[:room] if costs.size > room else np.arange(costs.size)
        return places[costs[places] < np.inf]


def changes_of(objective: Objective, p: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """What adding `steps` to each row's decisions adds to the stacked, expected counts."""
    if objective.full_matrix:
        return (p[:, :, None] * steps[:, None, :])[None]
    hits = p * steps
    return np.stack([hits, steps - hits, -hits, hits - steps])


def _marks(labels: np.ndarray, columns: int) -> np.ndarray:
    return (labels[:, None] == np.arange(columns)).astype("float64")
