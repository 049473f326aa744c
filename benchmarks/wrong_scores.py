"""OMMA behind scores that are shifted, too sure or too timid, with late labels."""

from __future__ import annotations

from pathlib import Path

import keras
import numpy as np
from scipy import special

import keras_eum as eum
from benchmarks import streams
from benchmarks.harness import Benchmark, Record, means_and_spread, seeds, table, values

ROWS, TRAINING_ROWS, PREVALENCE, DELAY, FLOOR = 60_000, 40_000, 0.01, 500, 0.4
# What the true logits are multiplied by, and what is added to them.
LINES = {
    "Calibrated": (1, 0),
    "Logits + 4": (1, 4),
    "Logits - 3": (1, -3),
    "Logits × 3 + 6": (3, 6),
    "Logits × 0.3": (0.3, 0),
}
NETWORK = "A network trained with `UtilityLoss`"
GOALS = {"f1": "f1", "floor": eum.utilities.Constrained("recall", at_least={"precision": FLOOR})}


def jobs(quick: bool) -> list[Record]:
    goals = ["f1"] if quick else GOALS
    return [{"seed": seed, "goal": goal} for goal in goals for seed in seeds(10, quick)]


def draw(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x, y = rng.normal(size=(rows, 4)), rng.random((rows, 1)) < PREVALENCE
    x[:, :1] += 2 * y
    return x.astype("float32"), y.astype("float32")


def trained(seed: int, rng: np.random.Generator, rows: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    network.compile(keras.optimizers.Adam(0.02), eum.losses.UtilityLoss("f1"))
    batches = eum.data.stratified_batches(*draw(rows, rng), batch_size=256, seed=seed)
    network.fit(batches, verbose=0, shuffle=False)
    return network


def run(seed: int, goal: str, quick: bool) -> Record:
    rng = np.random.default_rng(seed)
    x, y = draw(ROWS // (30 if quick else 1), rng)
    logits = 2 * x[:, :1] - 2 + special.logit(PREVALENCE)
    scores = {name: special.expit(a * logits + b) for name, (a, b) in LINES.items()}
    scores[NETWORK] = trained(seed, rng, TRAINING_ROWS // (30 if quick else 1))(x).numpy()
    layers = [eum.layers.OMMA(GOALS[goal], calibrate=one) for one in (True, False)]
    found: dict[str, list[float]] = {}
    for name, p in scores.items():
        rows = streams.Stream(p.astype("float32"), y, p[:0], y[:0], "binary")
        for omma in layers:
            omma.reset_state()
            decisions = streams.with_feedback(omma, rows, DELAY)
            shown = ["f1"] if goal == "f1" else ["recall", "precision"]
            found.setdefault(name, []).extend(rows.score(one, decisions) for one in shown)
    return {"found": found}


def report(records: list[Record], images: Path) -> str:
    def each(goal: str, name: str) -> np.ndarray:
        return np.array([found[name] for found in values(records, "found", goal=goal)])

    def line(name: str) -> list[str]:
        f1, floor = each("f1", name), each("floor", name)
        cells = [name, *means_and_spread(f1.T)]
        if not floor.size:
            return [*cells, "–", "–", "–"]
        ours, plain = (f"{a:.3f} at {b:.3f}" for a, b in floor.mean(axis=0).reshape(2, 2))
        return [*cells, ours, f"{floor[:, 1].min():.3f}", plain]

    header = ["Scores", "F1", "F1, `calibrate=False`", "Largest ±"]
    header += [f"Recall at a precision of {FLOOR}", "Lowest precision", "With `calibrate=False`"]
    return table(header, map(line, [*LINES, NETWORK]))


BENCHMARK = Benchmark(jobs, run, report)
