"""Labelled rows with a utility: what an offline rule is fitted to and judged on."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import numpy as np
from keras import ops

from keras_eum import utilities
from keras_eum._base import arguments
from keras_eum._base.backend import to_numpy
from keras_eum._goal.objective import Objective, views_of
from keras_eum._rows.confusion import Counts, count
from keras_eum._rows.held_out import read_validation_rows
from keras_eum._rows.tasks import Task, activate
from keras_eum._statistics.samples import Sample
from keras_eum.layers import DecisionRule
from keras_eum.utilities._lookup import UtilityLike


class Problem:
    def __init__(
        self,
        utility: UtilityLike,
        y_true: Any,
        probabilities: Any,
        task: Task | None,
        sample_weight: Any,
        from_logits: bool = False,
        top_k: int | None = None,
        ignore_class: int | None = None,
        groups: Any = None,
        context: dict[str, Any] | None = None,
    ) -> None:
        """Only a caller that takes `context` passes it, and may have a `Weighted` utility."""
        self.from_logits, goal = bool(from_logits), utilities.get(utility)
        views = views_of(goal) if context else ()
        rows = read_validation_rows(
            y_true,
            probabilities,
            sample_weight,
            task,
            self.from_logits,
            ignore_class,
            groups,
            context=context,
        )
        self.labels, self.outputs, self.weights = rows.labels, rows.outputs, rows.weights
        self.rows, self._units, self._context = rows, rows.units, rows.context
        # Whether someone has said which rows belong together.
        self.has_units = groups is not None or len(rows.units) > np.shape(probabilities)[0]
        self.top_k = arguments.optional_integer("top_k", top_k, least=1)
        columns = rows.labels.shape[1]
        self.objective = Objective(goal, rows.task, columns, self.top_k, views)
        self.views: Any = rows.in_views(views)
        self.counted_weights = self.weights * self.views if views else self.weights

    @cached_property
    def probabilities(self) -> np.ndarray:
        if not self.from_logits:
            return self.outputs
        # As the rule will compute them.
        logits = ops.convert_to_tensor(self.outputs.astype("float32"))
        return to_numpy(activate(logits, self.objective.task)).astype("float64")

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.labels, self.weights, self._units, self.views)

    def only(self, rows: np.ndarray) -> Problem:
        labels, outputs, weights = self.labels[rows], self.outputs[rows], self.weights[rows]
        goal, task, groups = self.objective.utility, self.objective.task, self._units[rows]
        context = {name: values[rows] for name, values in self._context.items()}
        options = self.from_logits, self.top_k, None, groups, context
        return Problem(goal, labels, outputs, task, weights, *options)

    def for_goal(self, objective: Objective) -> Problem:
        other = copy.copy(self)
        other.objective = objective
        return other

    def decisions_of(self, rule: DecisionRule) -> np.ndarray:
        outputs = self.outputs.astype("float32")
        inputs = {"probabilities": outputs, **self._context} if self._context else outputs
        return to_numpy(rule(inputs)).astype("float64")

    def counts_of(self, rule: DecisionRule) -> Counts:
        return self.counts_at(self.decisions_of(rule))

    def counts_at(self, decisions: np.ndarray) -> Counts:
        return count(
            self.labels, decisions, self.counted_weights, full_matrix=self.objective.full_matrix
        )

    def value_at(self, decisions: np.ndarray) -> float:
        """The utility of 0/1 decisions or, in expectation, of probabilities."""
        return float(self.objective.value(self.counts_at(decisions)))

    def value_of(self, rule: DecisionRule) -> float:
        value = float(self.objective.value(self.counts_of(rule)))
        if np.isnan(value):
            raise ValueError(
                f"`utility` {self.objective.utility.name!r} is NaN on these rows. Guard its "
                "divisions, for example with `keras.ops.divide_no_nan`."
            )
        return value

    def checked(self, rule: DecisionRule) -> DecisionRule:
        self.value_of(rule)
        check_met(self.objective, self.counts_of(rule))
        return rule


def check_met(objective: Objective, counts: Counts) -> None:
    if unmet := objective.unmet(counts):
        raise ValueError(
            f"The bounds of `utility` cannot be met on these rows. At the nearest rule found, "
            f"{'; '.join(unmet)}. Loosen the bounds that far, or improve the model."
        )
