"""`Calibration` on other models' scores, against those scores and scikit-learn's sigmoid."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier

import keras_eum as eum
from benchmarks import datasets
from benchmarks.harness import Benchmark, Record, distinct, seeds, table, values

TABLES = {
    "adult": None,
    "mammography": None,
    "protein_homology": None,
    "covtype": 4,
    "letter": None,
}
MODELS: dict[str, Any] = {
    "Network": lambda seed: MLPClassifier(
        (64,), max_iter=40, learning_rate_init=3e-3, random_state=seed
    ),
    "Boosted trees": lambda seed: HistGradientBoostingClassifier(random_state=seed),
    "Forest": lambda seed: RandomForestClassifier(50, random_state=seed),
    "Ten neighbours": lambda seed: KNeighborsClassifier(10),
    "Naive Bayes": lambda seed: GaussianNB(),
}
MOST_ROWS = 20_000


def jobs(quick: bool) -> list[Record]:
    return [
        {"data": data, "model": model, "seed": seed}
        for data in (["mammography"] if quick else TABLES)
        for model in MODELS
        for seed in seeds(3, quick)
    ]


def run(data: str, model: str, seed: int, quick: bool) -> Record:
    split, rng = datasets.split(data, seed, TABLES[data], quick=quick), np.random.default_rng(seed)

    def thinned(x: np.ndarray, y: np.ndarray) -> datasets.Rows:
        kept = rng.permutation(len(y))[:MOST_ROWS]
        return x[kept], y[kept]

    train, (x_val, y_val), (x, y) = (
        thinned(*part) for part in (split.train, split.validation, split.test)
    )
    with warnings.catch_warnings(action="ignore"):
        fitted = MODELS[model](seed).fit(*train)
        sigmoid = CalibratedClassifierCV(FrozenEstimator(fitted)).fit(x_val, y_val)
        layer = eum.layers.Calibration()
        # As the layer will get them. In float64, naive Bayes' would be refused for its logits.
        layer.adapt(fitted.predict_proba(x_val)[:, -split.columns :].astype("float32"), y_val)
    raw, theirs = (one.predict_proba(x)[:, -split.columns :] for one in (fitted, sigmoid))
    ours = layer(raw).numpy()
    brier = [np.mean((p - split.flags(y)) ** 2) for p in (ours, raw, theirs)]
    assert (layer.get_weights()[0] > 0).all()
    if split.task == "binary":  # never reversed, but for float32's last bits
        in_order = ours[np.argsort(raw[:, 0]), 0]
        assert (np.diff(in_order) >= -1e-5 * in_order[1:]).all()
    return {"ratio": brier[0] / min(brier[1:])}


def report(records: list[Record], images: Path) -> str:
    def cell(**where: Any) -> str:
        ratios = values(records, "ratio", **where)
        return f"{np.mean(ratios):.3f} ({max(ratios):.3f})"

    rows = [
        [data, *(cell(data=data, model=m) for m in MODELS)] for data in distinct(records, "data")
    ]
    return table(["Brier score over the better rival's (worst seed)", *MODELS], rows)


BENCHMARK = Benchmark(jobs, run, report)
