"""`ExampleRule`: a threshold for each example, from its own probabilities.

With several classes each has its own expected Dice and peak. The background has none: that is the
classes outside `labels=`, or else the commonest.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from keras_eum._base.backend import Tensor, dtype_of
from keras_eum._base.ops import constant, ops
from keras_eum._goal.gains import select
from keras_eum._rows.layout import Layout
from keras_eum._rows.outputs import LARGEST_LOGIT, read_outputs
from keras_eum._rows.rows import Rows
from keras_eum._rows.tasks import Task, activate
from keras_eum.layers._recording import Call, recorded
from keras_eum.layers._rule import DecisionRule

# Below every score.
NEVER = -4 * LARGEST_LOGIT
# Each is a Newton step toward an example's best expected Dice, so that no sort is needed.
_ROUNDS = 3
_LEAST_PROBABILITY, _LEAST_COMPLEMENT = 1e-30, 3e-8


class Setting(NamedTuple):
    """What is tuned."""

    level: Any  # the logit from which an entry is flagged, in an example that is sure
    least_peak: Any  # up to this highest logit, an example is empty
    adaptation: Any  # 0 gives all examples one threshold, and 1 each the best for its Dice


class Form(NamedTuple):
    """What is not."""

    task: Task
    num_labels: int
    from_logits: bool
    position_axes: int
    together: bool  # whether an example's labels share a threshold
    background: tuple[int, ...]  # columns that are no reason to flag anything

    def judged(self, like: Tensor) -> Tensor:
        return constant(~np.isin(np.arange(self.num_labels), self.background), like) > 0

    @property
    def budget(self) -> int | None:
        return 1 if self.task == "multiclass" else None


class Survey(NamedTuple):
    """Of outputs in a `Layout`, as arrays or tensors."""

    form: Form
    layout: Layout
    scores: Tensor  # logits, or the logarithms of class probabilities
    peaks: Tensor  # the highest logit of each example, or of each of its labels
    anchors: Tensor  # the logit of the threshold with the best expected Dice

    @classmethod
    def of(cls, form: Form, layout: Layout, outputs: Tensor, seen: Tensor = None) -> Survey:
        p = activate(outputs, form.task) if form.from_logits else ops.clip(outputs, 0.0, 1.0)
        is_multiclass = form.task == "multiclass"
        if form.from_logits:
            scores = outputs
        else:
            scores = ops.log(ops.maximum(p, _LEAST_PROBABILITY)) if is_multiclass else _logit(p)
        if seen is not None and not is_multiclass:
            scores = ops.where(seen, scores, NEVER)
        if form.together and form.background:
            seen = form.judged(p) if seen is None else seen & form.judged(p)
        p = p if seen is None else ops.where(seen, p, 0.0)

        def summed(values: Tensor) -> Tensor:
            own = layout.sum(values)
            return ops.sum(own, axis=2, keepdims=True) if form.together else own

        def highest(values: Tensor) -> Tensor:
            own = layout.max(values)
            return ops.max(own, axis=2, keepdims=True) if form.together else own

        likeliest, expected = highest(p), summed(p)
        threshold = likeliest / 2
        for _ in range(_ROUNDS):
            flags = ops.cast(p >= layout.spread(threshold), dtype_of(p))
            threshold = summed(p * flags) / (summed(flags) + expected + 1)
        if is_multiclass:
            return cls(form, layout, scores, _logit(likeliest), _logit(threshold))
        peaks = highest(scores if seen is None else ops.where(seen, scores, NEVER))
        return cls(form, layout, scores, peaks, _logit(threshold))

    @classmethod
    def of_rows(cls, form: Form, rows: Rows) -> Survey:
        return cls.of(form, rows.layout, rows.by_example(rows.outputs.astype("float32")))

    def gains(self, setting: Setting) -> Tensor:
        """From zero up for each label to flag, or highest for the class to choose."""
        thresholds = setting.level + setting.adaptation * self.anchors
        if self.form.task != "multiclass":
            # An example that is not empty gets at least its likeliest entry.
            thresholds = ops.minimum(thresholds, self.peaks)
        thresholds = ops.where(self.peaks > setting.least_peak, thresholds, -NEVER)
        if self.form.task == "multiclass":
            thresholds = ops.where(self.form.judged(thresholds), thresholds, 0.0)
        return self.scores - self.layout.spread(thresholds)

    def decisions(self, setting: np.ndarray) -> np.ndarray:
        """Of arrays, as rows."""
        gains = self.gains(Setting(*setting.astype("float32")))
        return select(gains, self.form.budget).reshape(-1, gains.shape[-1])


def _logit(p: Tensor) -> Tensor:
    return ops.log(ops.maximum(p, _LEAST_PROBABILITY) / ops.maximum(1 - p, _LEAST_COMPLEMENT))


@keras.saving.register_keras_serializable(package="keras_eum")
class ExampleRule(DecisionRule):
    """The `DecisionRule` of a `PerExample` goal. It decides each example as a whole.

    The less sure an example's probabilities are, the lower its threshold. If its highest one is
    too low, it is left empty, or without that class. It takes images and sequences of any size,
    and what a Keras mask hides has no say.
    """

    def _restore(self, stored: dict[str, Any]) -> None:
        self._form = Form(**{**stored, "background": tuple(stored["background"])})
        self.task, self.num_labels, self.from_logits, self.position_axes, *_ = self._form
        self.top_k, self._views, self._budget = None, (), self._form.budget
        self._setting = self._constant("setting", (len(Setting._fields),))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def thresholds(self, *, context: Any = None) -> np.ndarray:
        raise ValueError(
            "This rule sets a threshold for each example, from its own probabilities. Call it on "
            "them to see its decisions."
        )

    def call(self, inputs: Any, mask: Tensor | None = None) -> Tensor:
        gains, valid = self._gains(inputs, mask)
        decisions = ops.where(valid, select(gains, self._budget), float("nan"))
        return recorded(Call(self, inputs, None, ops.reshape(decisions, ops.shape(inputs))))

    def _gains(self, inputs: Any, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if len(getattr(inputs, "shape", ())) != self.position_axes + 2:
            wanted = ", ".join(["examples", *["any"] * self.position_axes, str(self.num_labels)])
            raise ValueError(
                f"This rule decides whole examples, so `inputs` must have shape ({wanted}). "
                f"Received: shape {getattr(inputs, 'shape', None)}. Keep the first axis for one "
                "example, and the last for one column."
            )
        examples, *sides, _ = ops.shape(inputs)
        shape, columns = (examples, math.prod(sides)), self.num_labels
        seen = None if mask is None else ops.reshape(ops.cast(mask, "bool"), (*shape, 1))
        outputs, valid = read_outputs("inputs", inputs, columns, from_logits=self.from_logits)
        survey = Survey.of(self._form, Layout(), ops.reshape(outputs, (*shape, columns)), seen)
        gains = survey.gains(Setting(*ops.unstack(ops.convert_to_tensor(self._setting))))
        valid = ops.reshape(valid, shape)
        valid &= ops.all(valid, axis=1, keepdims=True)  # one bad entry spoils its example
        return ops.reshape(gains, (-1, columns)), ops.reshape(valid, (-1, 1))


def make_rule(form: Form, setting: np.ndarray, reused: DecisionRule | None = None) -> DecisionRule:
    rule = reused or ExampleRule(stored=form._asdict())
    rule.set_weights([np.asarray(setting, "float32")])
    return rule


def decisions_for(rule: ExampleRule, rows: Rows) -> np.ndarray:
    return Survey.of_rows(rule._form, rows).decisions(*rule.get_weights())  # noqa: SLF001
