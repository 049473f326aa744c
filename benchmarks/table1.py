"""Table 1 of the EUM paper."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

import keras_eum as eum
from benchmarks import datasets, training
from benchmarks.harness import Benchmark, Record, distinct, means_and_spread, seeds, table, values


class Setting(NamedTuple):
    dataset: str
    positive: int | None
    steps: int
    paper: str  # grid search / EUM


SETTINGS = {
    "Adult": Setting("adult", None, 1000, "0.701 / 0.689"),
    "Letter N": Setting("letter", 13, 3000, "0.990 / 0.975"),
    "Letter Q": Setting("letter", 16, 3000, "0.990 / 0.975"),
    "Covtype": Setting("covtype", 4, 10_000, "0.691 / 0.725"),
    "Protein homology": Setting("protein_homology", None, 2000, "–"),
    "Fashion shirt": Setting("fashion_mnist", 6, 2000, "–"),
}
GRID, DECAYED, UNDECAYED, OURS = "Grid search", "Algorithm 1", "Algorithm 1, no decay", "Ours"
PAPER_DECAY = 1e-4


def jobs(quick: bool) -> list[Record]:
    return [
        {"name": name, "method": method, "seed": seed}
        for name in (["Adult"] if quick else SETTINGS)
        for method in (GRID, DECAYED, UNDECAYED, OURS)
        for seed in seeds(1 if method == GRID else 2, quick)
    ]


def run(name: str, method: str, seed: int, quick: bool) -> Record:
    setting = SETTINGS[name]
    data = datasets.split(
        setting.dataset, seed, setting.positive, quick=quick, ranks=name == "Adult"
    )
    exact = eum.losses.UtilityLoss("f1", task="binary", from_logits=True, gradient="exact")
    recipes = {
        GRID: [
            training.Recipe(training.weighted_cross_entropy(data, k / 10, 1 - k / 10))
            for k in range(1, 10, 5 if quick else 1)
        ],
        DECAYED: [training.Recipe(exact, balance=1, objective_decay=PAPER_DECAY)],
        UNDECAYED: [training.Recipe(exact, balance=1, objective_decay=0)],
        OURS: [training.recipe("ours", data, "f1")],
    }[method]
    results, seconds = [], 0.0
    for how in recipes:
        trained = training.train(data, how, training.QUICK_STEPS if quick else setting.steps, seed)
        best = training.best_checkpoint(data, trained, "f1", tuned=False)
        validation = training.score(
            "f1", data.flags(data.validation[1]), trained.validation[best] >= 0, "binary"
        )
        results.append((validation, training.plain_score(data, trained, "f1", best)))
        seconds += trained.seconds
    return {"f1": max(results, key=lambda result: result[0])[1], "seconds": seconds}


def report(records: list[Record], images: Path) -> str:
    methods = distinct(records, "method")

    def line(name: str) -> list[str]:
        grid, ours = (
            np.mean(values(records, "seconds", name=name, method=m)) for m in (GRID, OURS)
        )
        scores = means_and_spread(values(records, "f1", name=name, method=m) for m in methods)
        return [name, SETTINGS[name].paper, *scores, f"{grid / ours:.0f}"]

    header = ["Test F1", "Paper: grid / EUM", *methods, "Largest ±", "The grid's time ÷ ours"]
    return table(header, map(line, distinct(records, "name")))


BENCHMARK = Benchmark(jobs, run, report)
