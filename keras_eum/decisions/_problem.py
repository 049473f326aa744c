"""Labelled rows with a utility: what an offline rule is fitted to and judged on."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any

import numpy as np

from keras_eum import _arguments, utilities
from keras_eum._backend import require_tensorflow, tf
from keras_eum._confusion import Counts, count, to_confusion, to_shares
from keras_eum._gains import Objective
from keras_eum._tasks import Task, activate
from keras_eum._validation_rows import read_validation_rows
from keras_eum.layers import DecisionRule
from keras_eum.utilities._lookup import UtilityLike


class Problem:
    def __init__(
        self,
        utility: UtilityLike,
        y_true: Any,
        probabilities: Any,
        *,
        task: Task | None,
        top_k: int | None = None,
        sample_weight: Any,
        ignore_class: int | None,
        from_logits: bool,
    ) -> None:
        require_tensorflow("Fitting a decision rule")
        self.from_logits = bool(from_logits)
        rows = read_validation_rows(
            y_true,
            probabilities,
            sample_weight,
            task=task,
            from_logits=self.from_logits,
            ignore_class=ignore_class,
        )
        self.labels, self.outputs, self.weights = rows.labels, rows.outputs, rows.weights
        self.top_k = _arguments.optional_integer("top_k", top_k, least=1)
        columns = rows.labels.shape[1]
        self.objective = Objective(utilities.get(utility), rows.task, columns, self.top_k)

    @cached_property
    def probabilities(self) -> np.ndarray:
        if not self.from_logits:
            return self.outputs
        activated = activate(self.outputs.astype("float32"), self.objective.task)
        return activated.numpy().astype("float64")

    def counts_of(self, rule: DecisionRule) -> Counts:
        decisions = tf.cast(rule(self.outputs), tf.float64)
        labels, weights = tf.constant(self.labels), tf.constant(self.weights)
        return count(labels, decisions, weights, full_matrix=self.objective.full_matrix)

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
        warn_if_unmet(self.objective, self.counts_of(rule))
        return rule


def unmet_limits(objective: Objective, counts: Counts) -> list[str]:
    if objective.constrained is None:
        return []
    confusion = to_confusion(to_shares(counts), objective.task)
    return [
        f"{limit.utility.name} is {float(value):.4f}, but must be at "
        f"{'least' if limit.is_floor else 'most'} {limit.bound:g}"
        for limit in objective.constrained._limits
        if limit.excess(value := limit.utility(confusion)) > 0
    ]


def warn_if_unmet(objective: Objective, counts: Counts) -> None:
    if unmet := unmet_limits(objective, counts):
        warnings.warn(
            f"The constraint cannot be met on these rows. At the nearest rule found, "
            f"{'; '.join(unmet)}. Loosen the bounds, or improve the model.",
            stacklevel=4,
        )
