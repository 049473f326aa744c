"""How often `fit` and the estimator miss a bound by default, on rows that invite a leak."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

import keras_eum as eum
from benchmarks.harness import Benchmark, Record, table, values
from keras_eum.sklearn import EUMClassifier

DRAWS, DRAWS_UNGUARDED, DRAWS_IN_A_JOB = 200, 50, 5
FEATURES, NEW_POSITIVES, MERCHANTS, EPOCHS = 20, 20_000, 2500, 5
Rng = np.random.Generator


def measures(rng: Rng, y: np.ndarray) -> np.ndarray:
    return (rng.normal(size=(len(y), FEATURES)) + np.outer(y, np.eye(FEATURES)[0] * 1.5)).astype(
        "f"
    )


def network() -> keras.Model:
    """Wide enough to learn a few hundred rows by heart."""
    layers = keras.layers.Dense(256, "relu"), keras.layers.Dense(1)
    return keras.Sequential([keras.Input((FEATURES,)), *layers])


def recall_of_fit(rng: Rng, floor: float, x: Any, y: Any, **options: Any) -> float:
    goal = eum.utilities.Constrained("precision", at_least={"recall": floor})
    fitted = eum.fit(goal, network, x, y, **options, max_epochs=EPOCHS, seed=0, verbose=0)
    return float(np.mean(fitted.model(measures(rng, np.ones(NEW_POSITIVES)))))


def plain(rng: Rng, floor: float, guarded: bool) -> float:
    y = rng.random(3000) < 0.1
    return recall_of_fit(
        rng, floor, measures(rng, y), y, **({} if guarded else {"confidence": None})
    )


def copied(rng: Rng, floor: float, guarded: bool) -> float:
    y = rng.random(3000) < 0.05
    rows = np.r_[np.arange(len(y)), rng.choice(np.flatnonzero(y), len(y) - 2 * y.sum())]
    return recall_of_fit(rng, floor, measures(rng, y)[rows], y[rows], find_copies=guarded)


def grouped(rng: Rng, floor: float, guarded: bool) -> float:
    y, customers = rng.random(2000) < 0.3, rng.random(400) < 0.3
    ids = np.repeat(np.arange(len(customers)), 20)
    like = measures(rng, customers)[ids] + rng.normal(0, 0.01, (len(ids), FEATURES))
    options = {"validation_data": (like, customers[ids]), "groups": ids if guarded else None}
    return recall_of_fit(rng, floor, measures(rng, y), y, **options)


def categories(rng: Rng, floor: float, guarded: bool) -> float:
    def payments(count: int) -> tuple[Any, np.ndarray]:
        ids = rng.integers(MERCHANTS, size=count)
        columns = {"merchant": [f"m{one}" for one in ids], "hour": rng.normal(size=count)}
        return pd.DataFrame(columns), rng.random(count) < np.where(ids % 5 == 0, 0.7, 0.02)

    goal = eum.utilities.Constrained("precision", at_least={"recall": floor})
    options = {"hidden_units": 16, "max_epochs": EPOCHS, "random_state": 0}
    with warnings.catch_warnings(action="ignore"):  # that most merchants are too rare to learn
        fitted = EUMClassifier(goal, **options).fit(*payments(5000))
    new, y = payments(6 * NEW_POSITIVES)
    return float(np.mean(fitted.predict(new[y])))


# Each with its floor on recall, and the argument that turns its guard off.
CASES: dict[str, tuple[Callable[[Rng, float, bool], float], float, str | None]] = {
    "3,000 plain rows": (plain, 0.8, "`confidence=None`"),
    "3,000 rows, the 5% of positives copied to balance": (copied, 0.8, "`find_copies=False`"),
    "400 validation customers of 20 like rows, with `groups`": (grouped, 0.8, "no `groups`"),
    "`EUMClassifier`, 5,000 rows of 2,500 merchants": (categories, 0.5, None),
}


def jobs(quick: bool) -> list[Record]:
    return [
        {"name": name, "guarded": guarded, "first": first}
        for name, (_, _, switch) in CASES.items()
        for guarded, draws in [(True, DRAWS), (False, DRAWS_UNGUARDED)][
            : 1 + bool(switch and not quick)
        ]
        for first in range(0, 1 if quick else draws, DRAWS_IN_A_JOB)
    ]


def run(name: str, guarded: bool, first: int, quick: bool) -> Record:
    draw, floor, _ = CASES[name]
    recalls: list[float | None] = []
    for seed in range(first, first + (1 if quick else DRAWS_IN_A_JOB)):
        try:
            recalls.append(draw(np.random.default_rng(seed), floor, guarded))
        except ValueError as error:
            if "No rule can be shown" not in str(error):
                raise
            recalls.append(None)
    return {"recalls": recalls}


def report(records: list[Record], images: Path) -> str:
    def cell(name: str, guarded: bool) -> str:
        drawn = [
            one for job in values(records, "recalls", name=name, guarded=guarded) for one in job
        ]
        recalls = np.array([one for one in drawn if one is not None])
        if not recalls.size:
            return "–"
        refused = f", {len(drawn) - len(recalls)} refused" * (len(recalls) < len(drawn))
        missed = np.sum(recalls < CASES[name][1])
        return f"{missed} of {len(drawn)} ({recalls.mean():.3f}){refused}"

    lines = [
        [name, f"{floor:g}", cell(name, True), f"{switch}: {cell(name, False)}" if switch else "–"]
        for name, (_, floor, switch) in CASES.items()
    ]
    return table(["Rows", "Floor", "By default", "Without the guard"], lines)


BENCHMARK = Benchmark(jobs, run, report)
