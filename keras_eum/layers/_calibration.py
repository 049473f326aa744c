"""`Calibration`: makes a network's outputs the probabilities that OMMA needs."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_eum import _stored
from keras_eum._base.assertions import require
from keras_eum._base.backend import Tensor, eagerly, is_concrete, to_numpy
from keras_eum._base.keras_private import is_inferring_shapes
from keras_eum._rows import usable
from keras_eum._rows.held_out import finite_range, read_held_out
from keras_eum._rows.outputs import LARGEST_LOGIT, read_outputs
from keras_eum._rows.rows import Rows
from keras_eum._rows.tasks import Task, activate, check_task, column_count, resolve_task
from keras_eum.layers import _calibration_fits

# The weight `tails` is a softening, then the lowest and the highest logit. These change nothing.
_PLAIN_TAILS = (0.0, -1e4, LARGEST_LOGIT)
_PROBABILITY_SOFTENINGS = (0, 1e-8, 1e-6, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 10)
_LOGIT_SOFTENINGS = (0, 0.03, 0.1, 0.3, 1, 3, 10, 100)  # over a typical logit's size
# In log loss: how much better a softened fit must be than the plain one.
_EVIDENCE = 4.0
_EXPECTED_LOGIT_SPREAD = 2.0


@keras.saving.register_keras_serializable(package="keras_eum")
class Calibration(keras.layers.Layer):
    """Platt scaling for each label; for multi-class, a scale and an offset for each class.

    Fit it with `adapt` on rows that the network was not trained on. Until then, calling or
    exporting it is an error (NaN in JAX's compiled code). A label with few positives is pulled
    toward the fit shared by all.

    It suits any model's scores. Extreme ones, such as the exact 0s and 1s of a forest, are
    softened as far as the rows call for. Slopes stay positive, so no ranking is reversed.

    >>> calibration = eum.layers.Calibration()
    >>> calibration.adapt([0.6] * 500 + [0.9] * 500, ([1] + [0] * 9) * 50 + [1, 0] * 250)
    >>> print(calibration(np.array([0.6, 0.9])).numpy().round(1))
    [0.1 0.5]

    Args:
        task: `"binary"`, `"multiclass"` or `"multilabel"`. Needed only where the labels
            have the shape of the outputs, with several columns.
        from_logits: Whether the inputs are logits. The outputs are probabilities.
    """

    def __init__(
        self, *, task: Task | None = None, from_logits: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.task = check_task(task)
        self.from_logits = bool(from_logits)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        input_shape = (
            input_shape["probabilities"] if isinstance(input_shape, Mapping) else input_shape
        )
        shape = (column_count("inputs", input_shape),)
        # A fitted scale is positive, so zeros tell that there is none, also in a saved file.
        self._scale, self._offset, self._tails = (
            self.add_weight(shape=own, initializer="zeros", trainable=False, name=name)
            for name, own in (("scale", shape), ("offset", shape), ("tails", (len(_PLAIN_TAILS),)))
        )

    def adapt(
        self,
        probabilities: Any,
        y_true: Any,
        *,
        sample_weight: Any = None,
        ignore_class: int | None = None,
    ) -> None:
        """Fits the layer to a network's outputs on validation rows, and their labels.

        Whole-number weights count as repeated rows, and others may have any unit.
        """
        options = self.task, self.from_logits, ignore_class
        self._adapt_to(read_held_out(y_true, probabilities, sample_weight, *options))

    def _adapt_to(self, rows: Rows) -> None:
        if self.built:
            self._check_width("probabilities", rows.labels.shape[1])
        usable.check_both_kinds("y_true", rows)
        usable.check_not_backwards(rows)
        if error := usable.lost_in_float32(rows):
            raise error
        multiclass = rows.task == "multiclass"

        def scaled(
            outputs: np.ndarray, weights: np.ndarray, tails: Any
        ) -> tuple[np.ndarray, float]:
            z = _scores(np, outputs, tails, rows.task, self.from_logits)
            unit = _unit_of_logits(z, weights) if self.from_logits else 1 + 2 * tails[0]
            return z * unit, unit

        trials = self._trial_tails(rows.outputs, rows.weights, rows.task)
        outputs, y, w = _calibration_fits.condensed(
            rows.outputs, rows.labels, rows.weights, multiclass=multiclass
        )
        misfits = [
            _calibration_fits.misfit(scaled(outputs, w, tails)[0], y, w, multiclass=multiclass)
            + _EVIDENCE * (tails[0] > 0)
            for tails in trials
        ]
        tails = trials[int(np.argmin(misfits))]
        z, unit = scaled(rows.outputs, rows.weights, tails)
        fit = _calibration_fits.fit(z, rows.labels, rows.weights, multiclass=multiclass)
        if not self.built:
            self.build((None, z.shape[1]))
        self.task = rows.task
        self.set_weights([fit.scale * unit, fit.offset, np.array(tails)])

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):  # with the context of a `Weighted` goal
            return {**inputs, "probabilities": self.call(inputs["probabilities"])}
        outputs, valid = read_outputs("inputs", inputs, from_logits=self.from_logits)
        valid &= self._is_adapted()
        self._check_width("inputs", outputs.shape[-1])
        task = resolve_task(self.task, outputs.shape[-1])
        scores = _scores(ops, outputs, self._tails, task, self.from_logits)
        calibrated = activate(scores * self._scale + self._offset, task)
        return ops.reshape(ops.where(valid, calibrated, float("nan")), ops.shape(inputs))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "task": self.task, "from_logits": self.from_logits}

    def load_own_variables(self, store: Any) -> None:
        plain = np.array(_PLAIN_TAILS, "float32")
        super().load_own_variables(_stored.calibration_weights(store, plain))

    def _is_adapted(self) -> Any:
        """Raises at once where it can: XLA could only give NaN, and an export would be written."""
        if is_inferring_shapes():
            return True
        with eagerly():
            scale = ops.convert_to_tensor(self._scale)
            scale = to_numpy(scale) if is_concrete(scale) else scale
        problem = f"Calibration {self.name!r} was never adapted, so it has no scale"
        remedy = "First call its `adapt(outputs, labels)`, on rows that the network has not seen."
        return require(scale != 0, scale, problem, remedy)

    def _trial_tails(self, outputs: np.ndarray, weights: np.ndarray, task: Task) -> list[Any]:
        if not self.from_logits:
            return [(softening, *_PLAIN_TAILS[1:]) for softening in _PROBABILITY_SOFTENINGS]
        saturates = abs(outputs).max() == LARGEST_LOGIT
        ends = finite_range(outputs) if saturates else (-LARGEST_LOGIT, LARGEST_LOGIT)
        sizes = abs(_scores(np, outputs, (0, *ends), task, True))
        counted = weights * (sizes > 0)
        logs = np.log(np.where(sizes > 0, sizes, 1))
        typical = np.exp((counted * logs).sum() / (counted.sum() or 1))
        return [(softening / typical, *ends) for softening in _LOGIT_SOFTENINGS]

    def _check_width(self, name: str, columns: int) -> None:
        if columns != self._scale.shape[0]:
            raise ValueError(
                f"`{name}` has {columns} columns, but this layer was built for "
                f"{self._scale.shape[0]}. Use a new Calibration for another model."
            )


def calibration_for(rows: Rows) -> Calibration:
    calibration = Calibration(task=rows.task, from_logits=rows.from_logits)
    calibration._adapt_to(rows)  # noqa: SLF001
    return calibration


def _scores(xp: Any, outputs: Tensor, tails: Any, task: Task, from_logits: bool) -> Tensor:
    """Finite logits with softened tails. `xp` is NumPy while fitting, and `keras.ops` after.

    The softening is added to a probability and to its complement, so that scores go from logits
    to the probabilities themselves as it grows. Logits turn logarithmic beyond its reciprocal.
    """
    softening, lowest, highest = tails[0], tails[1], tails[2]
    if not from_logits:
        # A float32 probability saturates at 0, and much sooner at 1.
        logits = xp.log(xp.maximum(outputs + softening, 1e-12))
        if task == "multiclass":
            return logits
        return logits - xp.log(xp.maximum(1 - outputs + softening, 3e-8))
    logits = xp.minimum(xp.maximum(outputs, lowest), highest)
    if task == "multiclass":
        logits = logits - xp.max(logits, axis=-1, keepdims=True)
    rate = xp.where(softening > 0, softening, 1.0)
    return xp.where(softening > 0, xp.sign(logits) * xp.log1p(rate * abs(logits)) / rate, logits)


def _unit_of_logits(z: np.ndarray, weights: np.ndarray) -> float:
    weights = np.broadcast_to(weights, z.shape)
    spread = np.sqrt(np.average((z - np.average(z, weights=weights)) ** 2, weights=weights))
    return _EXPECTED_LOGIT_SPREAD / spread if spread > 1e-9 * abs(z).max() else 1.0
