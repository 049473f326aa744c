"""Decided rows as a sample of their population, which is judged by the jackknife."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from keras_eum._goal.objective import Objective
from keras_eum._rows.confusion import count, ratio, row_counts
from keras_eum._statistics.intervals import Approximate, Estimate, Rate
from keras_eum.utilities._rates import FP, TN

# Beyond this, rows are left out a block at a time.
_MOST_BLOCKS, _FEWEST_BLOCKS, _MOST_ENTRIES = 2000, 50, 2**22
_MOST_TRIED_CELLS = 256


class Sample:
    """Rows of one unit, such as a customer or an image, may depend on each other."""

    def __init__(
        self, labels: np.ndarray, weights: np.ndarray, units: np.ndarray, views: Any = None
    ) -> None:
        self.labels, self.weights = labels, weights
        columns = () if views is None else views.T[1:, :, None]
        self._views = [self, *(Sample(labels, weights * column, units) for column in columns)]
        # A group's weight is 0 or 1, but an amount has no known ceiling.
        self.amount_views = {
            1 + j for j, one in enumerate(columns) if not np.isin(one, (0, 1)).all()
        }
        self.units = np.unique(units, return_inverse=True)[1]
        self.num_units = int(self.units.max()) + 1
        used = weights[weights > 0]
        # Whether each row is one independent trial.
        self.is_plain = bool(
            self.num_units == len(labels) and (used == used[:1]).all() and (labels % 1 == 0).all()
        )

    def estimate(self, objective: Objective, decisions: np.ndarray) -> Estimate:
        if objective.views:
            return self._views[objective.view].estimate(objective.unweighted, decisions)
        if self.is_plain:
            trials = count(self.labels, decisions, self.weights > 0, full_matrix=False)
            if rate := Rate.of(objective, trials):
                return rate
        blocks = self._counts_of_blocks(objective, decisions)
        counts, size = blocks.sum(axis=1), blocks.shape[1]
        value, bias, variance = _jackknife(objective, blocks)
        moves = self._values_with_one_more(objective, counts) - value
        fall, rise = -np.nanmin(moves, initial=0), np.nanmax(moves, initial=0)
        variance = variance if size > 1 else np.float64(np.inf)
        return Approximate(value, bias, variance, fall, rise, objective.range, max(1, size - 1))

    def standard_error(self, objective: Objective, decisions: np.ndarray) -> float:
        *_, variance = _jackknife(objective, self._counts_of_blocks(objective, decisions))
        return float(np.sqrt(variance))

    def check_views(self, objective: Objective) -> None:
        """An empty group would have a recall of 0, and pass or fail for no reason."""
        for part in (part for part in objective.parts if part.view):
            own, names = self._views[part.view], " and ".join(objective.views[part.view])
            rate, kind, counted = part.unweighted.rate, "positive row", own.labels
            if rate and rate.among == {FP, TN}:
                kind, counted = "negative row", 1 - own.labels
            if (rate and len(rate.among) == 4) or not own.weights.any():
                kind, counted = "row", own.weights
            if not (own.weights * counted).any():
                raise ValueError(
                    f"`context` gives no {kind} any weight by `{names}`, so "
                    f"{part.utility.name!r} is undefined. Merge that group with another, or "
                    "collect more rows."
                )

    def _counts_of_blocks(self, objective: Objective, decisions: np.ndarray) -> np.ndarray:
        """Stacked counts, with the blocks on the second axis."""
        room = _MOST_ENTRIES // math.prod(objective.counts_shape)
        size = min(self.num_units, int(np.clip(room, _FEWEST_BLOCKS, _MOST_BLOCKS)))
        # At random, since a file's order may pair like rows.
        block = (np.random.default_rng(0).permutation(self.num_units) % size)[self.units]
        if objective.full_matrix:
            masses, each = self.labels * self.weights, (block == b for b in range(size))
            return np.stack([masses[rows].T @ decisions[rows] for rows in each])[None]
        cells = row_counts(self.labels, decisions, self.weights, full_matrix=False)
        return np.stack([_summed(block, cell) for cell in cells])

    def _values_with_one_more(self, objective: Objective, counts: np.ndarray) -> np.ndarray:
        """A heavy unit of a cell's class, added to each of the emptiest cells in turn."""
        positive, negative = self._heavy
        sides = positive[:, None] if objective.full_matrix else np.stack([positive, negative] * 2)
        masses = np.broadcast_to(sides, counts.shape).ravel()
        room = int(np.clip(_MOST_ENTRIES // counts.size, 8, _MOST_TRIED_CELLS))
        cells = np.argsort(counts.ravel() / masses, kind="stable")[:room]
        trials = np.tile(counts.ravel(), (len(cells), 1))
        trials[np.arange(len(cells)), cells] += masses[cells]
        return objective.value(tuple(trials.reshape(-1, *counts.shape).swapaxes(0, 1)))

    @cached_property
    def _heavy(self) -> list[np.ndarray]:
        """For each label, the weight of one unit's positives, and of its negatives.

        Where units differ, it is the size of equal steps that would skew a sum as much.
        """
        sides = (self.labels * self.weights, (1 - self.labels) * self.weights)
        masses = (_summed(self.units, side) for side in sides)
        sizes = [ratio((one**3).sum(axis=0), (one**2).sum(axis=0)) for one in masses]
        return [np.where(side > 0, side, np.max(sizes)) for side in sizes]


def _jackknife(objective: Objective, blocks: np.ndarray) -> tuple[Any, Any, Any]:
    """The value, its bias and its variance."""
    counts, others = blocks.sum(axis=1), blocks.shape[1] - 1
    value = objective.value(tuple(counts))
    without = objective.value(tuple((counts[:, None] - blocks).clip(0)))
    return value, others * (without.mean() - value), others * without.var()


def _summed(places: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return sparse.csr_matrix((np.ones(len(places)), (places, np.arange(len(places))))) @ rows
