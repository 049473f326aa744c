"""Reads the data folder, and splits and scales a table the same way for every method."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

QUICK_ROWS = 4000

Rows = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Split:
    train: Rows
    validation: Rows
    test: Rows
    task: Any

    @property
    def columns(self) -> int:
        y = self.train[1]
        if self.task == "multiclass":
            return 1 + max(
                int(labels.max()) for _, labels in (self.train, self.validation, self.test)
            )
        return 1 if self.task == "binary" else y.shape[1]

    def flags(self, y: np.ndarray) -> np.ndarray:
        """Labels in the shape of the outputs."""
        flags = np.eye(self.columns)[y] if self.task == "multiclass" else y.reshape(len(y), -1)
        return flags.astype("float32")


def read(name: str, positive: int | None = None) -> tuple[Any, np.ndarray, np.ndarray]:
    """Features, labels and the mark of the test rows. `positive` makes one class the target."""
    path = Path(os.environ["BENCHMARK_DATA"]) / f"{name}.npz"
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Pass --data; docs/results.md has the format.")
    with np.load(path) as stored:
        if "text" in stored:
            x = stored["text"].astype(object)
        elif "x" in stored:
            x = stored["x"].astype("float32")
        else:
            parts = stored["x_data"].astype("float32"), stored["x_indices"], stored["x_indptr"]
            x = sparse.csr_matrix(parts, shape=tuple(stored["x_shape"]))
        y, is_test = stored["y"], stored["is_test"].astype(bool)
    y = (y if positive is None else y == positive).astype("int32")
    if os.environ.get("BENCHMARK_HOLDOUT"):
        x, y = x[~is_test], y[~is_test]
        is_test = _every_fifth(y, seed=12345)
    return x, y, is_test


def raw_adult() -> Any:
    """The rows of `adult.npz`, in its order, as pandas reads the two CSV files."""
    import pandas as pd

    names = ["age", "workclass", "fnlwgt", "education", "education-num", "marital-status"]
    names += ["occupation", "relationship", "race", "sex", "capital-gain", "capital-loss"]
    names += ["hours-per-week", "native-country", "income"]
    folder = Path(os.environ["BENCHMARK_DATA"])
    files = [
        pd.read_csv(folder / f"adult.{end}", names=names, comment="|") for end in ("data", "test")
    ]
    return pd.concat(files, ignore_index=True).drop(columns="income")


def split(
    name: str, seed: int, positive: int | None = None, *, quick: bool = False, ranks: bool = False
) -> Split:
    """A fifth of the training rows validate. A quick run thins the data."""
    x, y, is_test = read(name, positive)
    if quick:
        kept = np.sort(np.random.default_rng(0).permutation(len(y))[:QUICK_ROWS])
        x, y, is_test = x[kept], y[kept], is_test[kept]
    train, validation = train_and_validation(y, is_test, seed)
    if sparse.issparse(x):
        x = x.log1p().toarray()
    elif name == "fashion_mnist":
        x = x / 255
    elif ranks:
        x = ranked(x, train)
    else:
        x = standardized(x, train)
    task = "multilabel" if y.ndim == 2 else "binary" if y.max() == 1 else "multiclass"
    return Split(
        (x[train], y[train]), (x[validation], y[validation]), (x[is_test], y[is_test]), task
    )


def train_and_validation(y: np.ndarray, is_test: np.ndarray, seed: int) -> Rows:
    known = np.flatnonzero(~is_test)
    validates = _every_fifth(y[known], seed)
    return known[~validates], known[validates]


def standardized(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Columns of 0 and 1 stay as they are: scaling would blow up the rare ones."""
    flags = np.isin(x[train[:50_000]], (0, 1)).all(axis=0)
    mean, spread = x[train].mean(axis=0, dtype="float64"), x[train].std(axis=0, dtype="float64")
    return ((x - np.where(flags, 0, mean)) / np.where(flags, 1, spread + 1e-9)).astype("float32")


def ranked(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Each numeric column as the rank among its distinct values, with a spread of 4.

    A network can then tell apart amounts that are close, as Adult's capital gains are.
    """
    x = x.copy()
    for column in x.T:
        levels = np.unique(column[train])
        if len(levels) > 2:
            rank = np.interp(column, levels, np.arange(len(levels)))
            column[:] = 4 * (rank - rank[train].mean()) / rank[train].std()
    return x


def _every_fifth(y: np.ndarray, seed: int) -> np.ndarray:
    """A random fifth of each class; a class of one or two rows is not drawn from."""
    order = np.random.default_rng(seed).permutation(len(y))
    classes = y if y.ndim == 1 else np.zeros(len(y), int)
    marked = np.zeros(len(y), bool)
    for value in np.unique(classes):
        marked[order[classes[order] == value][2::5]] = True
    return marked
