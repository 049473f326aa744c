"""Ascent on an offset for each class or label, where each row takes its highest scores."""

import math
from typing import Any

import numpy as np

from keras_eum._goal.gains import Line, select
from keras_eum._rows.confusion import Counts
from keras_eum._rows.held_out import finite_range
from keras_eum._rows.rows import Rows
from keras_eum.decisions._problem import Problem
from keras_eum.decisions._sweeps.base import (
    MOST_ENTRIES,
    MOST_ROUNDS,
    Sweeps,
    best_place,
    shortlist,
)
from keras_eum.layers._rule import DecisionRule, make_rule

# Candidate counts for one label that cost next to nothing. Beyond that, only cuts within a few
# times the label's own rows can matter, which keeps a round's cost linear in the labels.
_CHEAP_ENTRIES = 2**15
_REACH = 4


class OffsetSweeps(Sweeps):
    def __init__(self, problem: Problem, scores: np.ndarray | None = None) -> None:
        """`scores` are the rows' logits unless given. `rule` is for those alone."""
        super().__init__(problem)
        rows = problem.rows
        self._scores = scores = _logits(rows) if scores is None else scores
        self._budget = problem.objective.budget or 1
        self._weights = np.broadcast_to(rows.weights, scores.shape)
        self._masses, self._sizes = rows.labels * rows.weights, rows.labels.sum(axis=0)
        self._support, self._totals = self._masses.sum(axis=0), self._weights.sum(axis=0)
        self._truths = np.nonzero(self._masses) if self._objective.full_matrix else None
        self._each_row = np.arange(len(scores))

    def shared(self) -> np.ndarray:
        """The best power of the class priors to divide by."""
        powers = np.linspace(-1, 2, 31)
        rarity = -np.log(np.maximum(self._support, self._support[self._support > 0].min()))
        predictions = ((self._scores + power * rarity).argmax(axis=1) for power in powers)
        tallies = np.concatenate([self._tally(predicted) for predicted in predictions])
        return powers[best_place(self._values(tallies), abs(powers))] * rarity

    def decisions(self, levels: np.ndarray) -> np.ndarray:
        return select(self._scores + levels, self._budget)

    def rule(self, levels: np.ndarray, reused: DecisionRule | None = None) -> DecisionRule:
        ones, on_logits = np.ones(len(levels)), self._rows.from_logits
        line = Line(ones, levels - np.median(levels))
        line = line if on_logits else Line(np.exp(levels - levels.max()), 0 * ones)
        return make_rule([line], self._rows.task, on_logits=on_logits, reused=reused)

    def shrunk(self, shared: np.ndarray, own: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """Only the differences between offsets mean anything."""
        return self.between(shared, own - np.average(own - shared, weights=trust), trust)

    def ascend(self, start: np.ndarray) -> np.ndarray:
        offsets = start.copy()
        if self._budget == len(offsets):
            return offsets
        leaders = self._leaders(self._scores + offsets)
        unmoved = 0
        for j in np.tile(np.arange(len(offsets)), MOST_ROUNDS):
            before, offsets[j] = offsets[j], self._best_offset(offsets, j, leaders)
            unmoved = unmoved + 1 if offsets[j] == before else 0
            if unmoved == len(offsets):
                break
            if not unmoved:
                weakest = self._scores[self._each_row, leaders[:, -1]] + offsets[leaders[:, -1]]
                enters = self._scores[:, j] + offsets[j] >= weakest
                stale = enters | (leaders == j).any(axis=1)
                leaders[stale] = self._leaders(self._scores[stale] + offsets)
        return offsets

    def _leaders(self, scores: np.ndarray) -> np.ndarray:
        """Each row's chosen labels from the best down, and then the runner-up."""
        leaders = np.empty((len(scores), self._budget + 1), int)
        for place in leaders.T:
            place[:] = scores.argmax(axis=1)
            scores[np.arange(len(scores)), place] = -np.inf
        return leaders

    def _best_offset(self, offsets: np.ndarray, j: int, leaders: np.ndarray) -> float:
        holds = (leaders[:, :-1] == j).any(axis=1)
        rival = np.where(holds, leaders[:, -1], leaders[:, -2])
        own, theirs = self._scores[:, j], self._scores[self._each_row, rival]
        needed = theirs + offsets[rival] - own  # the offset at which j takes the rival's place
        order = np.argsort(needed)
        levels = needed[order]
        # Cuts too close to a score would not survive the rule's float32.
        margins = 2e-6 * np.maximum(1, abs(theirs[order][1:]) / 8)
        cuts = ((levels[1:] + levels[:-1]) / 2)[np.diff(levels) > margins]
        cuts = np.concatenate([[levels[0] - 1], cuts, [levels[-1] + 1]])
        wanted = max(_CHEAP_ENTRIES // len(offsets), _REACH * int(max(self._sizes[j], holds.sum())))
        fitting = MOST_ENTRIES // 4 // math.prod(self._objective.counts_shape)
        cuts = cuts[shortlist(abs(cuts - offsets[j]), max(32, min(wanted, fitting)))]
        cuts = np.union1d(cuts, offsets[j : j + 1])
        bins, size = np.searchsorted(cuts, needed, side="right"), len(cuts) + 1
        moves = self._tally(np.full_like(rival, j), bins, size) - self._tally(rival, bins, size)
        chosen = np.where(leaders[:, :-1] == j, rival[:, None], leaders[:, :-1])
        without = sum(self._tally(column) for column in chosen.T)
        values = self._values(without + np.cumsum(moves, axis=0)[:-1])
        return cuts[best_place(values, abs(cuts - offsets[j]))]

    def _tally(self, predicted: np.ndarray, bins: Any = 0, size: int = 1) -> np.ndarray:
        """For each bin: the matrix, or the weight of wrong and of right predictions."""
        m = len(self._support)
        places = bins * m + predicted
        if self._truths is not None:
            rows, truth = self._truths
            flat = np.bincount(places[rows] * m + truth, self._masses[rows, truth], size * m * m)
            return flat.reshape(size, m, m).swapaxes(1, 2)
        right = self._masses[self._each_row, predicted]
        sides = (self._weights[self._each_row, predicted] - right, right)
        return np.stack([np.bincount(places, one, size * m).reshape(size, m) for one in sides], 1)

    def _values(self, tallies: np.ndarray) -> np.ndarray:
        tallies = np.where(tallies > 1e-12 * self._totals.max(), tallies, 0)
        if self._objective.full_matrix:
            return self._objective.value(Counts([tallies]))
        # A trace of recall for each class gives a G-mean of zero a slope to climb.
        fp, tp = tallies[:, 0], np.maximum(tallies[:, 1], 1e-10 * self._support)
        fn, tn = self._support - tp, self._totals - self._support - fp
        return self._objective.value(Counts((tp, fp, fn.clip(0), tn.clip(0))))


def _logits(rows: Rows) -> np.ndarray:
    if rows.from_logits:
        return rows.outputs.clip(*finite_range(rows.outputs))
    return np.log(np.maximum(rows.outputs, 1e-37))
