"""The utility at every cut of one label's scores, and ascent on that."""

from typing import Any

import numpy as np
from scipy import special

from keras_eum._goal.gains import Line
from keras_eum._goal.objective import Objective
from keras_eum._rows.confusion import Counts
from keras_eum._rows.held_out import finite_range
from keras_eum._rows.outputs import LARGEST_LOGIT
from keras_eum.decisions._problem import Problem
from keras_eum.decisions._sweeps.base import (
    MOST_ENTRIES,
    MOST_ROUNDS,
    Sweeps,
    best_place,
    shortlist,
)
from keras_eum.layers._rule import DecisionRule, make_rule

_SHARED_CUTS = 256
# Candidate counts for one label, where the utility must be shown all labels for each candidate.
_MOST_FULL_ENTRIES = 2**17


class ProbabilityScale:
    """Where thresholds lie, and how to average them."""

    lowest, plain, highest = 0.0, 0.5, 2.0

    def between(self, above: np.ndarray, below: np.ndarray) -> np.ndarray:
        return special.expit(special.logit(np.clip([above, below], 1e-37, 1 - 1e-8)).mean(axis=0))

    def blend(self, own: np.ndarray, shared: np.ndarray, trust: np.ndarray) -> np.ndarray:
        logits = special.logit(np.clip([own, shared], 1e-30, 1 - 1e-9))
        return special.expit(trust * logits[0] + (1 - trust) * logits[1])


class LogitScale(ProbabilityScale):
    lowest, plain, highest = -LARGEST_LOGIT, 0.0, 2 * LARGEST_LOGIT

    def __init__(self, logits: np.ndarray) -> None:
        self._ends = finite_range(logits)

    def between(self, above: np.ndarray, below: np.ndarray) -> np.ndarray:
        return self.blend(above, below, np.array(0.5))

    def blend(self, own: np.ndarray, shared: np.ndarray, trust: np.ndarray) -> np.ndarray:
        return trust * np.clip(own, *self._ends) + (1 - trust) * np.clip(shared, *self._ends)


def cuts_of(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, scale: ProbabilityScale
) -> tuple[np.ndarray, np.ndarray]:
    """Every distinct float32 threshold, from high to low, and its counts `(4, ..., cuts)`."""
    order = np.argsort(-scores, kind="stable")
    scores, labels, weights = scores[order], labels[order], weights[..., order]
    ends = np.append(np.flatnonzero(np.diff(scores)), len(scores) - 1)
    sums = np.cumsum([weights * labels, weights * (1 - labels)], axis=-1)[..., ends]
    tp, fp = np.insert(sums, 0, 0, axis=-1)
    above, below = np.append(scale.highest / 2, scores[ends]), np.append(scores[ends], scale.lowest)
    lowest = np.nextafter(below.astype("float32"), np.float32(scale.highest))
    middle = np.minimum(scale.between(above, below), above).astype("float32")
    thresholds = np.maximum(middle, lowest).astype("float64")
    thresholds[-1] = scale.lowest
    return thresholds, np.stack([tp, fp, tp[..., -1:] - tp, fp[..., -1:] - fp])


class ThresholdSweeps(Sweeps):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        objective, rows = problem.objective, problem.rows
        scores, labels = rows.outputs, rows.labels
        self._pools = scores, scores[labels >= 0.5]
        self.scale = LogitScale(scores) if rows.from_logits else ProbabilityScale()
        columns = zip(
            scores.T, labels.T, np.broadcast_to(rows.weights, labels.shape).T, strict=True
        )
        self.cuts = [cuts_of(*column, self.scale) for column in columns]
        self._scores = [np.unique(column) for column in scores.T]
        m = objective.num_labels
        exhaustive = m == 1 or all(part.average for part in objective.parts)
        self._room = len(scores) if exhaustive else max(64, _MOST_FULL_ENTRIES // m)

    def shared(self) -> np.ndarray:
        """The best single threshold for all labels, from a grid."""
        m, plain = self._objective.num_labels, self.scale.plain
        if m == 1:
            return np.array([plain])
        levels = np.linspace(0, 1, _SHARED_CUTS // 2)
        quantiles = (np.quantile(pool, levels) for pool in self._pools if pool.size)
        grid = np.concatenate([[plain, self.scale.highest], *quantiles])
        values = self._objective.value(self.counts_at_each(grid))
        return np.full(m, grid[best_place(values, abs(grid - plain))])

    def decisions(self, levels: np.ndarray) -> np.ndarray:
        return (self._rows.outputs >= levels).astype("float64")

    def rule(self, levels: np.ndarray, reused: DecisionRule | None = None) -> DecisionRule:
        line, rows = Line(np.ones(len(levels)), -levels), self._rows
        return make_rule([line], rows.task, on_logits=rows.from_logits, reused=reused)

    def between(self, start: np.ndarray, end: np.ndarray, part: np.ndarray) -> np.ndarray:
        return self.scale.blend(end, start, part)

    def counts_at_each(self, shared: np.ndarray) -> Counts:
        """Each `(thresholds, labels)`, for thresholds that all labels share."""
        return Counts(np.stack([self._counts_at(j, shared) for j in range(len(self.cuts))], -1))

    def ascend(self, start: np.ndarray) -> np.ndarray:
        thresholds, m = start.copy(), len(start)
        counts = np.stack([self._counts_at(j, start[j]) for j in range(m)], axis=-1)
        for _ in range(MOST_ROUNDS):
            before = counts.copy()
            for j, (cuts, options) in enumerate(self.cuts):
                listed = shortlist(abs(cuts - thresholds[j]), self._room)
                cuts, options = cuts[listed], options[:, listed]
                chunks = np.array_split(options, 1 + options.size * m // (16 * MOST_ENTRIES), 1)
                values = np.concatenate([self._values_with(counts, j, c) for c in chunks])
                stays = (options == counts[:, j, None]).all(axis=0)
                best = best_place(values, np.where(stays, -1, abs(cuts - thresholds[j])))
                if m == 1 or not stays[best]:
                    thresholds[j], counts[:, j] = cuts[best], options[:, best]
            if m == 1 or self._objective.separable or np.array_equal(before, counts):
                break
        return thresholds

    def _counts_at(self, label: int, thresholds: Any) -> np.ndarray:
        scores = self._scores[label]
        return self.cuts[label][1][:, len(scores) - np.searchsorted(scores, thresholds)]

    def _values_with(self, counts: np.ndarray, label: int, options: np.ndarray) -> np.ndarray:
        """The utility with one label's counts replaced by each of `options`."""
        marked = np.arange(counts.shape[1]) == label

        def replaced(part: Objective) -> np.ndarray:
            # Built-in averages need not look at the other labels again for each option.
            if part.task == "binary" or part.average is None:
                return part.value(Counts(np.where(marked, options[..., None], counts[:, None])))
            if part.average == "micro":
                others = counts[:, ~marked].sum(axis=-1, keepdims=True)
                return part.value(Counts((others + options)[..., None]))
            support = counts[0] + counts[2] if part.average == "weighted" else np.ones(len(marked))
            change = part.value(Counts(options[..., None])) - part.value(Counts(counts[:, marked]))
            return part.value(Counts(counts)) + support[label] / (support.sum() or 1) * change

        return self._objective.combined([replaced(part) for part in self._objective.parts])
