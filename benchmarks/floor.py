"""Precision at a recall floor of 0.9."""

from __future__ import annotations

from pathlib import Path

import keras_eum as eum
from benchmarks import datasets, training
from benchmarks.harness import Benchmark, Record, seeds, spread, table, values

GOAL = eum.utilities.Constrained("precision", at_least={"recall": 0.9})
DATASETS = {"covtype": (4, 5000), "protein_homology": (None, 2000)}
METHODS = ("cross-entropy", "ours")


def jobs(quick: bool) -> list[Record]:
    return [
        {"dataset": d, "method": m, "seed": s}
        for d in DATASETS
        for m in METHODS
        for s in seeds(5, quick)
    ]


def run(dataset: str, method: str, seed: int, quick: bool) -> Record:
    positive, steps = DATASETS[dataset]
    data = datasets.split(dataset, seed, positive, quick=quick)
    trained = training.train(
        data, training.recipe(method, data, GOAL), training.QUICK_STEPS if quick else steps, seed
    )

    def at_floor(checkpoint: int) -> float:
        p, y = training.probabilities(trained.validation[checkpoint], "binary"), data.validation[1]
        return training.score(
            GOAL,
            data.flags(y),
            eum.decisions.tune_thresholds(GOAL, y, p, confidence=None)(p),
            "binary",
        )

    decisions = training.tuned_decisions(
        data, trained, GOAL, max(range(training.CHECKPOINTS), key=at_floor)
    )
    return {
        name: training.score(name, data.flags(data.test[1]), decisions, "binary")
        for name in ("precision", "recall")
    }


def report(records: list[Record], images: Path) -> str:
    rows = [
        [
            d,
            m,
            *(spread(values(records, key, dataset=d, method=m)) for key in ("precision", "recall")),
        ]
        for d in DATASETS
        for m in METHODS
    ]
    return table(["Dataset", "Loss", "Test precision", "Test recall"], rows)


BENCHMARK = Benchmark(jobs, run, report)
