"""`EUMClassifier` with its defaults, beside boosted trees and linear models."""

from __future__ import annotations

import time
import warnings
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from benchmarks import datasets, flights, rivals
from benchmarks.harness import Benchmark, Record, distinct, means_and_spread, seeds, table, values
from keras_eum.sklearn import EUMClassifier

RAW, FLIGHTS = "Adult, raw CSV", "Flights, by time"
TASKS = {
    "Adult": ("adult", None),
    RAW: ("adult", None),
    "Mammography": ("mammography", None),
    "Protein homology": ("protein_homology", None),
    "Letter N": ("letter", 13),
    "Letter": ("letter", None),
    "Covtype aspen": ("covtype", 4),
    "R52": ("r52", None),
    "Yeast": ("yeast", None),
    "Enron": ("enron", None),
    "Bibtex": ("bibtex", None),
    "TMC2007": ("tmc2007_500", None),
}
OURS, ALONE = "`EUMClassifier`", "Networks alone"
BAGGED, TUNED = "Rival, bagged", "Rival in `TunedThresholdClassifierCV`"
METHODS = (OURS, ALONE, BAGGED, TUNED)
QUICK_ROWS, QUICK_EPOCHS = 900, 1


def jobs(quick: bool) -> list[Record]:
    return [
        {"task": task, "method": method, "seed": seed}
        for seed in seeds(3, quick)
        for task in ([RAW] if quick else [*TASKS, FLIGHTS])
        for method in METHODS
    ]


def run(task: str, method: str, seed: int, quick: bool) -> Record:
    x, y, is_test = flights.dated(quick) if task == FLIGHTS else datasets.read(*TASKS[task])
    x = datasets.raw_adult()[: len(y)] if task == RAW else x
    train = np.flatnonzero(~is_test)[: QUICK_ROWS if quick else None]
    binary = y.ndim == 1 and y.max() == 1
    utility = "f1" if binary else "f1_macro"
    small = {"max_epochs": QUICK_EPOCHS, "folds": 2} if quick else {}
    model = {
        OURS: EUMClassifier(utility, random_state=seed, **small),
        ALONE: EUMClassifier(utility, random_state=seed, blend=False, **small),
        BAGGED: rivals.Bagged(utility, seed, by_time=task == FLIGHTS),
        TUNED: rivals.Tuned(seed, by_time=task == FLIGHTS),
    }[method]
    if task == FLIGHTS and method in (BAGGED, TUNED):
        x = x.drop(columns="date")  # they have its weekday and time, and would learn days by heart
    if method == TUNED and y.ndim == 1 and not binary:
        return {}
    started = time.process_time()  # a job has one thread, and shares the machine
    with warnings.catch_warnings(action="ignore"):
        model.fit(rivals.rows_of(x, train), y[train])
        seconds = time.process_time() - started
        decisions = model.predict(rivals.rows_of(x, np.flatnonzero(is_test)))
        average = "binary" if binary else "macro"
        return {"f1": f1_score(y[is_test], decisions, average=average), "seconds": seconds}


def mean_f1(records: list[Record], task: str, method: str) -> float:
    return float(np.mean(values(records, "f1", task=task, method=method) or [0]))


def lead(records: list[Record], task: str) -> float:
    ours, *others = (mean_f1(records, task, method) for method in (OURS, BAGGED, TUNED))
    return ours - max(others)


def report(records: list[Record], images: Path) -> str:
    def line(task: str) -> list[str]:
        ours, rival = (
            np.mean(values(records, "seconds", task=task, method=m)) for m in (OURS, BAGGED)
        )
        scores = means_and_spread(values(records, "f1", task=task, method=m) for m in METHODS)
        return [task, *scores, f"{ours:.0f}", f"{ours / rival:.1f}"]

    tasks = distinct(records, "task")
    header = [
        "Test F1 or macro F1",
        *METHODS,
        "Largest ±",
        "Our fit, seconds",
        "÷ the bagged rival's",
    ]
    mean = np.mean([lead(records, task) for task in tasks])
    summary = f"Our mean lead over each task's best rival is {mean:+.3f}."
    return f"{table(header, map(line, tasks))}\n\n{summary}"


BENCHMARK = Benchmark(jobs, run, report)
