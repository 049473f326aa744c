"""The utility at every cut of one label's or one class's scores, and ascent on that."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from keras_eum._backend import Tensor, compiled, doubles, tf
from keras_eum._confusion import Counts, to_confusion, to_shares
from keras_eum._gains import Objective
from keras_eum.decisions._problem import Problem
from keras_eum.utilities import Utility

_MOST_ROUNDS = 20
_MOST_ENTRIES = 2**21  # in one array of candidate counts
_SHARED_CUTS = 256


def _cuts_of(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Every distinct float32 threshold, from high to low, and its four counts `(4, cuts)`."""
    order = np.argsort(-scores, kind="stable")
    scores, labels, weights = scores[order], labels[order], weights[order]
    ends = np.append(np.flatnonzero(np.diff(scores)), len(scores) - 1)
    tp, fp = (np.append(0, np.cumsum(weights * side)[ends]) for side in (labels, 1 - labels))
    above, below = np.append(1, scores[ends]), np.append(scores[ends], 0)
    middle = special.expit(special.logit(np.clip([above, below], 1e-37, 1 - 1e-8)).mean(axis=0))
    lowest = np.nextafter(below.astype("float32"), np.float32(2))
    thresholds = np.maximum(np.minimum(middle, above).astype("float32"), lowest).astype("float64")
    thresholds[-1] = 0
    return thresholds, np.stack([tp, fp, tp[-1] - tp, fp[-1] - fp])


def _best(values: np.ndarray, distance: np.ndarray) -> int:
    """The best value; among equals, the least move."""
    values = np.where(np.isnan(values), -np.inf, values)
    top = values.max()
    return int(np.argmin(np.where(values >= top - 1e-13 * abs(top), distance, np.inf)))


def _values_function(objective: Objective) -> Callable[[np.ndarray], np.ndarray]:
    """From stacked counts with an axis of candidates second, to their values."""
    parts, *shape = objective.counts_shape
    values = compiled(lambda c: objective.value(tuple(tf.unstack(c))), doubles(parts, None, *shape))
    return lambda counts: values(tf.constant(counts)).numpy()


class LabelSweeps:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._objective = problem, problem.objective
        weights = np.broadcast_to(problem.weights, problem.labels.shape)
        columns = zip(problem.probabilities.T, problem.labels.T, weights.T, strict=True)
        self._cuts = [_cuts_of(*column) for column in columns]
        self._scores = [np.unique(scores) for scores in problem.probabilities.T]
        m = self._objective.num_labels
        self._replaced = compiled(
            self._with_label_replaced, doubles(4, m), doubles(m), doubles(4, None)
        )

    def shared(self) -> np.ndarray:
        """The best single threshold for all labels, from a grid."""
        problem, m = self._problem, self._objective.num_labels
        if m == 1:
            return np.array([0.5])
        levels = np.linspace(0, 1, _SHARED_CUTS // 2)
        pools = (problem.probabilities, problem.probabilities[problem.labels == 1])
        grid = np.concatenate(
            [[0.5, 2], *(np.quantile(pool, levels) for pool in pools if pool.size)]
        )
        values = _values_function(self._objective)(self.counts_at_each(grid))
        return np.full(m, grid[_best(values, abs(grid - 0.5))])

    def counts_at_each(self, shared: np.ndarray) -> np.ndarray:
        """`(4, thresholds, labels)`, for thresholds that all labels share."""
        return np.stack([self._counts_at(j, shared) for j in range(len(self._cuts))], axis=-1)

    def ascend(self, start: np.ndarray) -> np.ndarray:
        thresholds, m = start.copy(), len(start)
        counts = np.stack([self._counts_at(j, start[j]) for j in range(m)], axis=-1)
        for _ in range(_MOST_ROUNDS):
            before = counts.copy()
            for j, (cuts, options) in enumerate(self._cuts):
                fixed = tf.constant(counts), tf.one_hot(j, m, dtype=tf.float64)
                chunks = np.array_split(options, 1 + options.size * m // (16 * _MOST_ENTRIES), 1)
                values = np.concatenate([self._replaced(*fixed, tf.constant(c)) for c in chunks])
                stays = (options == counts[:, j, None]).all(axis=0)
                best = _best(values, np.where(stays, -1, abs(cuts - thresholds[j])))
                if m == 1 or not stays[best]:
                    thresholds[j], counts[:, j] = cuts[best], options[:, best]
            if m == 1 or self._objective.separable or np.array_equal(before, counts):
                break
        return thresholds

    def _counts_at(self, label: int, thresholds: Any) -> np.ndarray:
        scores = self._scores[label]
        return self._cuts[label][1][:, len(scores) - np.searchsorted(scores, thresholds)]

    def _with_label_replaced(self, counts: Tensor, mark: Tensor, options: Tensor) -> Tensor:
        """The utility with the marked label's counts replaced by each of `options`."""
        task, constrained = self._objective.task, self._objective.constrained
        current = tf.reduce_sum(counts * mark, axis=-1, keepdims=True)

        def value(part: Utility, stacked: Tensor) -> Tensor:
            cells: Counts = tuple(tf.unstack(stacked))
            return part(to_confusion(to_shares(cells), task))

        def replaced(part: Utility) -> Tensor:
            # Built-in averages need not look at the other labels again for each option.
            average = getattr(part, "average", None) if part._built_in else None
            if task == "binary" or average is None:
                return value(part, counts[:, None] * (1 - mark) + options[..., None] * mark)
            if average == "micro":
                others = tf.reduce_sum(counts * (1 - mark), axis=-1, keepdims=True)
                return value(part, (others + options)[..., None])
            support = counts[0] + counts[2] if average == "weighted" else tf.ones_like(mark)
            share = tf.math.divide_no_nan(tf.reduce_sum(support * mark), tf.reduce_sum(support))
            change = value(part, options[..., None]) - value(part, current)
            return value(part, counts) + share * change

        if constrained:
            return constrained._rank([replaced(part) for part in constrained._parts])
        return replaced(self._objective.utility)


class ClassSweeps:
    """Offsets on log probabilities, before the argmax."""

    def __init__(self, problem: Problem) -> None:
        self._objective = problem.objective
        self._scores = np.log(np.maximum(problem.probabilities, 1e-37))
        self._truth, self._weights = problem.labels.argmax(axis=1), problem.weights[:, 0]
        self._support = np.bincount(self._truth, self._weights, self._objective.num_labels)
        self._evaluate = _values_function(self._objective)

    def shared(self) -> np.ndarray:
        """The best power of the class priors to divide by."""
        powers = np.linspace(-1, 2, 31)
        rarity = -np.log(np.maximum(self._support, self._support[self._support > 0].min()))
        predictions = ((self._scores + power * rarity).argmax(axis=1) for power in powers)
        tallies = np.concatenate([self._tally(predicted, 0, 1) for predicted in predictions])
        return powers[_best(self._values(tallies), abs(powers))] * rarity

    def ascend(self, start: np.ndarray) -> np.ndarray:
        offsets = start.copy()
        for _ in range(_MOST_ROUNDS):
            before = offsets.copy()
            for j in range(len(offsets)):
                offsets[j] = self._best_offset(offsets, j)
            if np.array_equal(before, offsets):
                break
        return offsets

    def _best_offset(self, offsets: np.ndarray, j: int) -> float:
        rivals = self._scores + offsets
        rivals[:, j] = -np.inf
        others = rivals.argmax(axis=1)
        needed = rivals.max(axis=1) - self._scores[:, j]  # the offset at which j wins the row
        levels = np.unique(needed)
        # Cuts too close to a score would not survive the rule's float32.
        cuts = ((levels[1:] + levels[:-1]) / 2)[np.diff(levels) > 2e-6]
        cuts = np.concatenate([[levels[0] - 1], cuts, [levels[-1] + 1]])
        room = max(32, _MOST_ENTRIES // 4 // math.prod(self._objective.counts_shape))
        if len(cuts) > 2 * room:  # all the nearest, and an even spread of the others
            nearest = np.argsort(abs(cuts - offsets[j]))[:room]
            cuts = cuts[np.union1d(nearest, np.linspace(0, len(cuts) - 1, room).astype(int))]
        cuts = np.union1d(cuts, offsets[j : j + 1])
        bins, size = np.searchsorted(cuts, needed, side="right"), len(cuts) + 1
        moves = self._tally(np.full_like(others, j), bins, size) - self._tally(others, bins, size)
        values = self._values(self._tally(others, 0, 1) + np.cumsum(moves, axis=0)[:-1])
        return cuts[_best(values, abs(cuts - offsets[j]))]

    def _tally(self, predicted: np.ndarray, bins: Any, size: int) -> np.ndarray:
        """For each bin: the matrix, or the weight of wrong and of right predictions."""
        m = len(self._support)
        height, row = (
            (m, self._truth) if self._objective.full_matrix else (2, predicted == self._truth)
        )
        flat = np.bincount((bins * height + row) * m + predicted, self._weights, size * height * m)
        return flat.reshape(size, height, m)

    def _values(self, tallies: np.ndarray) -> np.ndarray:
        tallies = np.where(tallies > 1e-12 * self._support.sum(), tallies, 0)
        if self._objective.full_matrix:
            return self._evaluate(tallies[None])
        # A trace of recall for each class gives a G-mean of zero a slope to climb.
        fp, tp = tallies[:, 0], np.maximum(tallies[:, 1], 1e-10 * self._support)
        fn, tn = self._support - tp, self._support.sum() - self._support - fp
        return self._evaluate(np.stack([tp, fp, fn, tn]).clip(0))
