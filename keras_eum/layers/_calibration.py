"""`Calibration`: makes a network's outputs the probabilities that OMMA needs."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import optimize, special

from keras_eum._backend import Tensor
from keras_eum._tasks import (
    Task,
    activate,
    check_task,
    column_count,
    read_outputs,
    read_rows,
    resolve_task,
    to_logits,
)

# Gaussian priors, as precisions. They matter only for a label with a handful of rows.
_TOWARD_SHARED_SCALE = 4.0
_TOWARD_SHARED_OFFSET = 0.25
_TOWARD_NO_CLASS_OFFSET = 0.25
_LARGEST_LOGIT = 1e4


@keras.saving.register_keras_serializable(package="keras_eum")
class Calibration(keras.layers.Layer):
    """Platt scaling for each label; for multi-class, a temperature and class offsets.

    Fit it with `adapt` on rows that the network was not trained on. Until then it changes
    no probability. A label with few positives is pulled toward the fit shared by all.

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
        shape = (column_count("inputs", input_shape),)
        self._scale = self.add_weight(
            shape=shape, initializer="ones", trainable=False, name="scale"
        )
        self._offset = self.add_weight(
            shape=shape, initializer="zeros", trainable=False, name="offset"
        )

    def adapt(
        self,
        probabilities: Any,
        y_true: Any,
        *,
        sample_weight: Any = None,
        ignore_class: int | None = None,
    ) -> None:
        """Fits the layer to a network's outputs on validation rows, and their labels."""
        rows = read_rows(
            y_true,
            probabilities,
            sample_weight,
            task=self.task,
            from_logits=self.from_logits,
            ignore_class=ignore_class,
            dtype="float32",
            name="probabilities",
        )
        if self.built:
            self._check_width("probabilities", rows.num_labels)
        logits, labels, weights = (
            ops.convert_to_numpy(part).astype("float64")
            for part in (self._logits(rows.outputs, rows.task), rows.labels, rows.weights)
        )
        if not weights.any():
            raise ValueError("No row has weight. Check `sample_weight` and `ignore_class`.")
        fit = _fit_temperature if rows.task == "multiclass" else _fit_platt
        scale, offset = fit(logits, labels, weights / weights[weights > 0].mean())
        if not self.built:
            self.build((None, rows.num_labels))
        self.task = rows.task
        self._scale.assign(scale)
        self._offset.assign(offset)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, inputs: Tensor) -> Tensor:
        outputs, valid = read_outputs("inputs", inputs, from_logits=self.from_logits)
        self._check_width("inputs", outputs.shape[-1])
        task = resolve_task(self.task, outputs.shape[-1])
        calibrated = activate(self._logits(outputs, task) * self._scale + self._offset, task)
        return ops.reshape(ops.where(valid, calibrated, float("nan")), ops.shape(inputs))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "task": self.task, "from_logits": self.from_logits}

    def _logits(self, outputs: Tensor, task: Task) -> Tensor:
        return (
            ops.maximum(outputs, -_LARGEST_LOGIT) if self.from_logits else to_logits(outputs, task)
        )

    def _check_width(self, name: str, columns: int) -> None:
        if columns != self._scale.shape[0]:
            raise ValueError(
                f"`{name}` has {columns} columns, but this layer was built for "
                f"{self._scale.shape[0]}. Use a new Calibration for another model."
            )


def _fit_platt(z: np.ndarray, y: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    w = np.broadcast_to(w, y.shape)
    # Platt's targets keep the fit finite where the classes separate.
    positives, negatives = (w * y).sum(0), (w * (1 - y)).sum(0)
    targets = np.where(y == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    shared = _logistic_regressions(
        z.reshape(-1, 1),
        targets.reshape(-1, 1),
        w.reshape(-1, 1),
        np.array([[1.0, 0.0]]),
        np.full(2, 1e-6),
    )
    if y.shape[1] > 1:
        precision = np.array([_TOWARD_SHARED_SCALE, _TOWARD_SHARED_OFFSET])
        shared = _logistic_regressions(z, y, w, np.repeat(shared, y.shape[1], 0), precision)
    return shared[:, 0], shared[:, 1]


def _logistic_regressions(
    z: np.ndarray, y: np.ndarray, w: np.ndarray, prior: np.ndarray, precision: np.ndarray
) -> np.ndarray:
    """Damped Newton steps on a scale and an offset for each column, all at once."""

    def loss(theta: np.ndarray) -> np.ndarray:
        u = z * theta[:, 0] + theta[:, 1]
        return (w * (np.logaddexp(0, u) - y * u)).sum(0) + (theta - prior) ** 2 @ precision / 2

    # A flat start has full curvature, whatever the scale of the logits.
    theta = prior if len(prior) > 1 else np.zeros_like(prior)
    current = loss(theta)
    for _ in range(100):
        p = special.expit(z * theta[:, 0] + theta[:, 1])
        error, curve = w * (p - y), w * p * (1 - p)
        slope = np.stack([(error * z).sum(0), error.sum(0)], -1) + (theta - prior) * precision
        cross = (curve * z).sum(0)
        hessian = np.stack([(curve * z * z).sum(0), cross, cross, curve.sum(0)], -1)
        step = np.linalg.solve(hessian.reshape(-1, 2, 2) + np.diag(precision), slope[..., None])[
            ..., 0
        ]
        if (step * slope).sum(-1).max() < 1e-7:
            break
        for _ in range(40):
            trial = loss(theta - step)
            worse = trial > current + 1e-9
            if not worse.any():
                break
            step[worse] /= 2
        theta, current = theta - step, trial
    return theta


def _fit_temperature(z: np.ndarray, y: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total, classes = w.sum(), y.shape[1]
    targets = (y * total + 1 / classes) / (total + 1)
    z = np.maximum(z - z.max(axis=1, keepdims=True), -100)
    # Rescaling by each parameter's rough curvature lets L-BFGS reach rare classes too.
    units = 1 / np.sqrt(np.append(total * (z.var() + 1e-3), (w * y).sum(0) + 1))

    def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        theta = scaled * units
        log_p = special.log_softmax(z * theta[0] + theta[1:], axis=1)
        error = w * (np.exp(log_p) - targets)
        value = -(w * targets * log_p).sum() + _TOWARD_NO_CLASS_OFFSET * (theta[1:] ** 2).sum() / 2
        slope = np.append((error * z).sum(), error.sum(0) + _TOWARD_NO_CLASS_OFFSET * theta[1:])
        return value, slope * units

    start = np.append(1.0, np.zeros(classes)) / units
    theta = optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x * units
    return np.full(classes, theta[0]), theta[1:]
