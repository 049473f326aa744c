"""Levels, which are a threshold for each label or an offset for each class, and their rules."""

from __future__ import annotations

import numpy as np

from keras_eum._goal.gains import Line
from keras_eum._goal.objective import Objective
from keras_eum._rows.held_out import finite_range
from keras_eum.decisions._label_sweeps import LabelSweeps
from keras_eum.decisions._offset_sweeps import OffsetSweeps
from keras_eum.decisions._problem import Problem
from keras_eum.decisions._view_sweeps import ViewSweeps
from keras_eum.layers._rule import DecisionRule, make_rule

SHRINKAGE = 10.0


class Tuner:
    def __init__(self, problem: Problem) -> None:
        self._problem, objective = problem, problem.objective
        outputs, on_logits = problem.outputs, problem.from_logits
        self._trial: DecisionRule | None = None
        self.sweeps: OffsetSweeps | LabelSweeps | ViewSweeps
        if objective.views:
            self.sweeps = ViewSweeps(problem)
        elif objective.task != "multiclass":
            labels, weights = problem.labels, problem.weights
            self.sweeps = LabelSweeps(objective, outputs, labels, weights, on_logits=on_logits)
        elif on_logits:
            self.sweeps = OffsetSweeps(problem, outputs.clip(*finite_range(outputs)))
        else:
            self.sweeps = OffsetSweeps(problem, np.log(np.maximum(outputs, 1e-37)))

    def for_goal(self, objective: Objective) -> Tuner:
        return Tuner(self._problem.for_goal(objective))

    def best_rule(self, shrinkage: float = SHRINKAGE) -> DecisionRule:
        return self.rule(self.levels(shrinkage))

    def levels(self, shrinkage: float) -> np.ndarray:
        shared = self.sweeps.shared()
        own = self.sweeps.ascend(shared)
        if len(own) == 1 or shrinkage == 0:
            return own
        positives = (self._problem.weights * self._problem.labels).sum(axis=0)
        # Shrinking may break a constraint, which comes first.
        for strength in (shrinkage, shrinkage / 4, shrinkage / 16):
            trust = positives / (positives + strength)
            if isinstance(self.sweeps, OffsetSweeps):
                shrunk = self.between(shared, own - np.average(own - shared, weights=trust), trust)
            else:
                shrunk = self.between(shared, own, trust)
            if self.meets(shrunk):
                return shrunk
        return own

    def between(self, start: np.ndarray, end: np.ndarray, part: np.ndarray) -> np.ndarray:
        if isinstance(self.sweeps, LabelSweeps):
            return self.sweeps.scale.blend(end, start, part)
        if isinstance(self.sweeps, ViewSweeps):
            return self.sweeps.between(start, end, part)
        return start + part * (end - start)

    def meets(self, levels: np.ndarray) -> bool:
        objective = self._problem.objective
        return not (
            objective.limits and objective.unmet(self._problem.counts_of(self.trial(levels)))
        )

    def trial(self, levels: np.ndarray) -> DecisionRule:
        """A rule that lasts until the next trial."""
        self._trial = self.rule(levels, self._trial)
        return self._trial

    def rule(self, levels: np.ndarray, reused: DecisionRule | None = None) -> DecisionRule:
        task, on_logits = self._problem.objective.task, self._problem.from_logits
        if views := self._problem.objective.views:
            lines = [Line(*levels[0])]
            return make_rule(lines, task, from_logits=on_logits, views=views, reused=reused)
        ones = np.ones(len(levels))
        if task != "multiclass":
            line = Line(ones, -levels)
        elif on_logits:
            line = Line(ones, levels - np.median(levels))
        else:
            line = Line(np.exp(levels - levels.max()), 0 * ones)
        return make_rule([line], task, on_logits=on_logits, reused=reused)
