"""The memory that stays after each of many fits or layers, as in a search over settings."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import special

import keras_eum as eum
from benchmarks import timing
from benchmarks.harness import Benchmark, Record, table
from keras_eum.sklearn import EUMClassifier
from keras_eum.utilities import Constrained

WARM_UP, REPEATS = 4, 16
X = np.random.default_rng(0).normal(size=(5000, 20)).astype("float32")
P = special.expit(2 * X[:, 0] - 3)
Y = (np.random.default_rng(1).random(len(P)) < P).astype(int)


def network() -> keras.Model:
    layers = keras.layers.Dense(32, "relu"), keras.layers.Dense(1)
    return keras.Sequential([keras.Input(X.shape[1:]), *layers])


def profit(c: Any) -> Any:
    return keras.ops.sum(5 * c.tp - c.fp)


def streamed(objective: Any, turn: int) -> None:
    omma = eum.layers.OMMA(Constrained(objective, at_least={"precision": 0.5 + turn / 100}))
    omma.replay(P, Y)
    omma.feedback(Y, probabilities=P, decisions=omma.decide(P))
    omma.report()


CASES = {
    "`EUMClassifier.fit`, each with other `hidden_units`": lambda turn: EUMClassifier(
        "f1", hidden_units=128 - turn, max_epochs=2
    ).fit(X, Y),
    "`fit`": lambda turn: eum.fit("f1", network, X, Y, max_epochs=2, verbose=0),
    "OMMA, each with another floor": lambda turn: streamed("recall", turn),
    "The same for a user's own objective": lambda turn: streamed(profit, turn),
}


def run(case: str, quick: bool) -> Record:
    sizes, repeats = [], 1 if quick else REPEATS
    for turn in range((1 if quick else WARM_UP) + repeats):
        CASES[case](turn)
        gc.collect()
        sizes.append(timing.memory())
    return {"megabytes": (sizes[-1] - sizes[-1 - repeats]) / repeats / 2**20}


def report(records: list[Record], images: Path) -> str:
    rows = [[one["case"], f"{one['megabytes']:.1f}"] for one in records]
    return table(["Repeated", "MB that stay each time"], rows)


BENCHMARK = Benchmark(lambda quick: [{"case": case} for case in CASES], run, report, timed=True)
