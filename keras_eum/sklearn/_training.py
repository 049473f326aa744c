"""The estimator's network, validation split and stopping rule."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_eum.sklearn._scoring import dense

_PREDICTED_ENTRIES = 2**22
_FEWEST_VALIDATION_ROWS = 10
_FEWEST_POSITIVES = 5


@contextmanager
def seeded_layers(seed: int) -> Iterator[None]:
    """Keras draws each unseeded layer's seed from `random`, which is left as it was found."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


def paper_network(x: Any, columns: int, hidden_units: int) -> keras.Model:
    """Three dense layers with batch normalization, on standardized inputs."""
    layers = [keras.Input((x.shape[1],), name="features")]
    if not sparse.issparse(x):
        # Columns of 0 and 1 stay as they are: scaling would blow up the rare ones.
        flags = ((x == 0) | (x == 1)).all(axis=0)
        mean, variance = x.mean(axis=0, dtype="float64"), x.var(axis=0, dtype="float64")
        scale = 1 / np.sqrt(np.where(flags | (variance == 0), 1, variance))
        layers.append(
            keras.layers.Normalization(
                mean=np.where(flags, 0, mean).tolist(),
                variance=(scale**-2).tolist(),
                dtype="float32",
            )
        )
    for _ in range(2):
        layers += [
            keras.layers.Dense(hidden_units),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
        ]
    return keras.Sequential([*layers, keras.layers.Dense(columns, dtype="float32")], name="network")


def outputs_of(layer: Any, x: Any) -> np.ndarray:
    size = max(1, _PREDICTED_ENTRIES // max(x.shape[1], 256))
    chunks = (dense(x[start : start + size]) for start in range(0, x.shape[0], size))
    return np.concatenate([layer(chunk, training=False) for chunk in chunks])


def split_rows(y: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation rows, stratified by class or by a row's rarest label.

    A class always keeps a training row. Too few rows to split serve as both.
    """
    strata = y if y.ndim == 1 else np.argmax(y / np.maximum(y.sum(axis=0), 1), axis=1)
    shuffled = np.random.default_rng(seed).permutation(len(y))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    rank = np.arange(len(y)) - np.searchsorted(strata[order], strata[order])
    validates = (np.floor((rank + 1) * fraction + 0.5) > np.floor(rank * fraction + 0.5)) & (
        rank > 0
    )
    train, validation = np.sort(order[~validates]), np.sort(order[validates])
    if len(validation) < _FEWEST_VALIDATION_ROWS or (
        y.ndim == 1 and len(np.unique(y[validation])) < 2
    ):
        warnings.warn(
            f"`y` has too few rows to set some aside: {len(y)}, and {_rarest(y)} of its rarest "
            "class. The same rows train and tune the rule, so `validation_scores_` and any bound "
            "will not hold on new rows. Collect more, or raise `validation_fraction`.",
            stacklevel=4,
        )
        return np.arange(len(y)), np.arange(len(y))
    second_commonest = (
        np.sort(np.bincount(y[validation]))[-2] if y.ndim == 1 else y[validation].sum()
    )
    if second_commonest < _FEWEST_POSITIVES:
        warnings.warn(
            f"The rule is tuned on only {second_commonest} positive validation row(s), so it is "
            "mostly chance. Collect more, or raise `validation_fraction`.",
            stacklevel=4,
        )
    return train, validation


def _rarest(y: np.ndarray) -> int:
    return int((np.bincount(y) if y.ndim == 1 else y.sum(axis=0)).min())


class KeepBest(keras.callbacks.Callback):
    """Slows down, then stops, as the validation score stalls; ends on the best weights.

    `score` returns the utility and a smooth tie-breaker for where it is flat.
    """

    def __init__(self, score: Callable[[], tuple[float, float]], patience: int, name: str) -> None:
        super().__init__()
        self._score, self._patience, self._name = score, patience, name
        self._best, self._stale = (-np.inf, -np.inf), 0
        self._weights: list[np.ndarray] | None = None
        self.scores: list[float] = []

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        utility, tie_breaker = self._score()
        self.scores.append(utility)
        logs[f"val_{self._name}"] = utility
        self._stale += 1
        if (utility, tie_breaker) > (self._best[0], self._best[1] + 1e-3):
            self._best, self._stale, self._weights = (
                (utility, tie_breaker),
                0,
                self.model.get_weights(),
            )
        elif self._stale >= self._patience:
            self.model.stop_training = True
        elif self._stale % 3 == 0:
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate * 0.4

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        if self._weights is not None:
            self.model.set_weights(self._weights)
