"""What `fit` returns."""

import pickle
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_eum._fit.networks import chained
from keras_eum._rows.arrays import as_host_array
from keras_eum._rows.rows import Rows
from keras_eum._statistics.figures import Report
from keras_eum.layers._chain import Chain
from keras_eum.layers._omma import OMMA


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    model: keras.Sequential
    probabilities: np.ndarray
    labels: np.ndarray
    rows: np.ndarray
    scores: list[list[float]]
    report: Report
    # Neither is in a pickle of release 0.2.0.
    _goal: Any = field(default=None, kw_only=True)  # OMMA's `utility` and `ignore_class`
    _weights: Any = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"<Fitted: {len(self.scores)} network(s), {len(self.rows):,} held-out rows>"

    def online(self, **options: Any) -> keras.Sequential:
        """The model with an `OMMA` in the rule's place, warm from the held-out rows.

        Its bounds and its report count from the next row on. It takes OMMA's options, but for
        `flags_per_period`, and `utility=` gives it another goal. Each call makes a new OMMA.
        """
        network, calibration, rule = self.model.layers
        options = {"task": rule.task, "top_k": rule.top_k, **(self._goal or {}), **options}
        if "utility" not in options:
            raise ValueError(
                "This `Fitted` was pickled without its goal, by an earlier release or as a lambda. "
                "Name it: `online(utility=...)`."
            )
        omma = warm_omma(options, self.probabilities, self.labels, self._weights)
        columns = self.model.columns if isinstance(self.model, Chain) else None
        return chained(network, calibration, omma, columns=columns)

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self._goal)
        except (AttributeError, pickle.PicklingError):  # a lambda or a closure
            return {**vars(self), "_goal": None}
        return vars(self)


def warm_omma(
    options: dict[str, Any], p: np.ndarray, labels: np.ndarray, weights: Any, context: Any = None
) -> OMMA:
    """It gets the held-out rows as a stream would bring them: mixed, each as often as it weighs."""
    if options.get("from_logits"):
        raise ValueError("OMMA gets the calibration's probabilities here. Drop `from_logits`.")
    if size := options.get("flags_per_period"):
        raise ValueError(
            f"This model has no input for the `period` that flags_per_period={size} needs. "
            f"Use `online().layers[-1].for_new_goal(flags_per_period={size})` as a layer."
        )
    weights = np.ones_like(p[..., :1]) if weights is None else weights
    counts = weights.any(axis=-1)
    p, labels, weights = p[counts], labels[counts], weights[counts]
    if weights.shape[1] > 1:
        labels = np.where(weights > 0, labels, p)
    ends = np.cumsum(weights.max(axis=1), dtype="float64")
    order = np.searchsorted(ends, (np.arange(len(p)) + 0.5) * ends[-1] / len(p))
    changes = (labels[1:] != labels[:-1]).reshape(len(p) - 1, -1).any(axis=1).sum()
    if changes < 2 * max(2, p.shape[1]):  # sorted by class
        order = np.random.default_rng(0).permutation(order)
    omma, own = OMMA(**options), {name: one[counts][order] for name, one in (context or {}).items()}
    omma.replay(p[order], labels[order], context=own or None)
    omma.restart_count(expect_labels=False)
    return omma


def as_given(rows: Rows, own_labels: Any, ignored: int | None) -> list[np.ndarray]:
    """Probabilities, labels and weights, with whole examples along the first axis.

    Flattened pixels would pass for independent rows. `own_labels` are those of a table.
    """
    probabilities, weights = rows.outputs.astype("float32"), rows.weights
    if own_labels is not None:
        labels = as_host_array("y", own_labels)
    else:
        labels = rows.labels.argmax(axis=1)[:, None] if rows.by_index else rows.labels
        parts = probabilities * rows.seen[:, None], labels, weights
        sides = rows.num_examples, -1, *rows.shape[2:]
        probabilities, labels, weights = (
            _padded(rows, one).reshape(*sides, one.shape[1]) for one in parts
        )
        ignored = -1 if ignored is None else ignored
    if ignored is not None and not weights.all():
        mark: Any = np.int32(ignored)
        if rows.task == "multiclass" and not rows.by_index and 0 <= ignored < rows.num_labels:
            mark = np.arange(rows.num_labels) == ignored
        labels = np.where(weights > 0, labels, mark)
    if own_labels is None:
        labels = labels.astype("int32" if rows.by_index else "float32")
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels
    return [probabilities, labels, weights.astype("float32")]


def _padded(rows: Rows, values: np.ndarray) -> np.ndarray:
    if (sizes := rows.layout.sizes) is None:
        return values
    filled = np.zeros((len(sizes), sizes.max(), values.shape[1]), "float32")
    filled[np.arange(sizes.max()) < sizes[:, None]] = values
    return filled
