"""`EUMClassifier` with its defaults, beside scikit-learn's models."""

from __future__ import annotations

import time
import warnings
from pathlib import Path
from typing import Any

from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import f1_score
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import datasets
from benchmarks.harness import Benchmark, Record, distinct, f1_and_time, seeds, table
from keras_eum.sklearn import EUMClassifier

OURS, MLP, TREES = "`EUMClassifier`", "`MLPClassifier`, tuned", "`HistGradientBoostingClassifier`"
BINARY = ("adult", "mammography", "protein_homology", "elec2")
METHODS = {
    **dict.fromkeys(BINARY, (OURS, MLP, TREES)),
    **dict.fromkeys(("letter", "covtype"), (OURS, TREES)),
    **dict.fromkeys(("r52", "fashion_mnist"), (OURS,)),
}


def jobs(quick: bool) -> list[Record]:
    return [
        {"dataset": dataset, "method": method, "seed": seed}
        for dataset in (["mammography"] if quick else METHODS)
        for method in METHODS[dataset]
        # Mammography has 52 test positives, so that one seed would say little.
        for seed in seeds(3 if dataset == "mammography" else 1, quick)
    ]


def build(method: str, binary: bool, seed: int) -> Any:
    if method == OURS:
        return EUMClassifier("f1" if binary else "f1_macro", random_state=seed)
    model = HistGradientBoostingClassifier(random_state=seed)
    if method == MLP:
        model = make_pipeline(StandardScaler(), MLPClassifier(random_state=seed))
    return TunedThresholdClassifierCV(model, scoring="f1", cv=3) if binary else model


def run(dataset: str, method: str, seed: int, quick: bool) -> Record:
    x, y, is_test = datasets.read(dataset)
    model, started = build(method, dataset in BINARY, seed), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        model.fit(x[~is_test], y[~is_test])
    seconds = time.perf_counter() - started
    average = "binary" if dataset in BINARY else "macro"
    return {
        "f1": f1_score(y[is_test], model.predict(x[is_test]), average=average),
        "seconds": seconds,
    }


def report(records: list[Record], images: Path) -> str:
    rows = [
        [d, *(f1_and_time(records, dataset=d, method=m) for m in (OURS, MLP, TREES))]
        for d in distinct(records, "dataset")
    ]
    return table(["Test F1 or macro F1 (fit time)", OURS, MLP, TREES], rows)


BENCHMARK = Benchmark(jobs, run, report)
