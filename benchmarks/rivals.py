"""LightGBM for dense tables and logistic regression for sparse ones, with tuned rules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.preprocessing import normalize
from sklearn.utils import check_random_state

import keras_eum as eum
from keras_eum._fit.finishing import steadied
from keras_eum._fit.folds import Fold, split

LARGE_ROWS = 250_000
REGULARIZATION, LEARNING_RATE = 10.0, 0.05


def model_for(x: Any, seed: int) -> Any:
    from lightgbm import LGBMClassifier

    if sparse.issparse(x):
        return LogisticRegression(C=REGULARIZATION, max_iter=300)
    trees, leaves = (400, 127) if len(x) > LARGE_ROWS else (200, 31)
    options = {"learning_rate": LEARNING_RATE, "reg_lambda": 1.0, "n_jobs": 1, "verbose": -1}
    return LGBMClassifier(n_estimators=trees, num_leaves=leaves, random_state=seed, **options)


def prepared(x: Any) -> Any:
    if sparse.issparse(x):
        return normalize(x.log1p())
    return (
        x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
        if hasattr(x, "iloc")
        else x
    )


def rows_of(x: Any, rows: np.ndarray) -> Any:
    return x.iloc[rows] if hasattr(x, "iloc") else x[rows]


def latest_fifth(y: np.ndarray) -> Fold:
    return Fold(*np.split(np.arange(len(y)), [len(y) * 4 // 5]))


@dataclass
class Bagged:
    """On all of the estimator's folds, with its averaging, calibration and rule."""

    utility: str
    seed: int
    by_time: bool = False

    def fit(self, x: Any, y: np.ndarray) -> None:
        x, model = prepared(x), model_for(x, self.seed)
        self.task = "multilabel" if y.ndim == 2 else "binary" if y.max() == 1 else "multiclass"
        self.classes = y.max() + 1
        rng = np.random.default_rng(check_random_state(self.seed).randint(2**31 - 1))
        folds = split(sparse.csr_matrix(y) if y.ndim == 2 else y, None, None, 0.2, rng)
        folds = [latest_fifth(y)] if self.by_time else folds
        self.members = [
            [
                clone(model).fit(rows_of(x, train), labels) if labels.any() else None
                for labels in np.atleast_2d(y[train].T)
            ]
            for train, _ in folds
        ]
        pairs = zip(self.members, folds, strict=True)
        p = np.vstack([self._outputs(member, rows_of(x, fold.held_out)) for member, fold in pairs])
        labels = y[np.concatenate([fold.held_out for fold in folds])]
        self.calibration = eum.layers.Calibration(task=self.task)
        self.calibration.adapt(p, labels)
        p = np.asarray(self.calibration(p))
        flags = (
            np.eye(self.classes)[labels] if self.task == "multiclass" else labels.reshape(p.shape)
        )
        self.rule = eum.decisions.tune_thresholds(
            self.utility, steadied(flags, p), p, task=self.task
        )

    def predict(self, x: Any) -> np.ndarray:
        x = prepared(x)
        p = np.mean([self._outputs(member, x) for member in self.members], axis=0)
        decisions = np.asarray(self.rule(self.calibration(p)))
        return decisions.argmax(axis=1) if self.task == "multiclass" else decisions

    def _outputs(self, member: list[Any], x: Any) -> np.ndarray:
        if self.task != "multiclass":
            zeros = np.zeros(x.shape[0])
            return np.transpose([zeros if m is None else m.predict_proba(x)[:, 1] for m in member])
        p = np.zeros((x.shape[0], self.classes))
        p[:, member[0].classes_] = member[0].predict_proba(x)
        return p


@dataclass
class Tuned:
    """scikit-learn's threshold for each label, from five folds, and then a fit on all rows."""

    seed: int
    by_time: bool = False

    def fit(self, x: Any, y: np.ndarray) -> None:
        x, model = prepared(x), model_for(x, self.seed)
        # Large tables get one split, as the others do.
        folds = [latest_fifth(y)] if self.by_time else 0.2 if x.shape[0] > LARGE_ROWS else 5
        tuned = TunedThresholdClassifierCV(model, scoring="f1", cv=folds, random_state=self.seed)
        self.models = [
            clone(tuned if labels.sum() >= 5 else model).fit(x, labels) if labels.any() else None
            for labels in np.atleast_2d(y.T)
        ]

    def predict(self, x: Any) -> np.ndarray:
        x, zeros = prepared(x), np.zeros(x.shape[0], int)
        return np.transpose([zeros if m is None else m.predict(x) for m in self.models])
