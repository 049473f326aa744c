"""How the time and memory of the offline rules and of `Calibration` grow with their input."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import special

import keras_eum as eum
from benchmarks import timing
from benchmarks.harness import Benchmark, Record, table
from keras_eum.decisions import block_coordinate_ascent, frank_wolfe, tune_thresholds

ROWS, CLASSES = 5000, 10
GROWTHS = (1, 1), (10, 1), (1, 10)


def matrix_h_mean(c: Any) -> Any:
    recalls = keras.ops.diagonal(c.matrix) / keras.ops.sum(c.matrix, axis=1)
    return 1 / keras.ops.mean(1 / (recalls + 1e-6))


CALLS: dict[str, Callable[..., Any]] = {
    "`tune_thresholds`": lambda y, p, task: tune_thresholds("f1_macro", y, p, task=task)(p),
    "`frank_wolfe`": lambda y, p, task: frank_wolfe("f1_macro", y, p, task=task, top_k=2)(p),
    "`frank_wolfe`, full matrix": lambda y, p, task: frank_wolfe(matrix_h_mean, y, p)(p),
    "`block_coordinate_ascent`": lambda y, p, task: block_coordinate_ascent(
        "f1_macro", p, task=task
    ),
    "`Calibration`": lambda y, p, task: eum.layers.Calibration(task=task).adapt(p, y),
}


def jobs(quick: bool) -> list[Record]:
    return [
        {"call": call, "task": task}
        for call in (["`Calibration`"] if quick else CALLS)
        for task in ("multiclass", "multilabel")[: 1 if quick or "matrix" in call else 2]
    ]


def rows_of(task: str, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    logits = rng.normal(-np.linspace(1, 4, columns), 2, (rows, columns)).astype("float32")
    if task == "multilabel":
        return rng.random(logits.shape, "float32") < special.expit(logits), special.expit(logits)
    p = special.softmax(logits, axis=1)
    return (rng.random((rows, 1)) > p.cumsum(axis=1)[:, :-1]).sum(axis=1), p


def run(call: str, task: str, quick: bool) -> Record:
    warnings.simplefilter("ignore")
    rows = ROWS // (10 if quick else 1)
    inputs = [rows_of(task, rows * longer, CLASSES * wider) for longer, wider in GROWTHS]
    calls = {str(i): partial(CALLS[call], *one, task) for i, one in enumerate(inputs)}
    seconds = list(timing.seconds(calls, 1).values())
    return {
        "seconds": seconds,
        "megabytes": [timing.added_memory(one) / 2**20 for one in calls.values()],
    }


def report(records: list[Record], images: Path) -> str:
    def line(key: str, name: str, unit: str) -> list[str]:
        found = np.array([record[key] for record in records])
        sizes, *growths = found[:, 0], *(found[:, 1:] / found[:, :1]).T
        spans = [f"{one.min():.1f} to {one.max():.1f}" for one in growths]
        return [name, f"{sizes.min():.2g} to {sizes.max():.2g} {unit}", *spans]

    header = [f"Over {len(records)} calls", "Size", "With 10 × the rows", "With 10 × the classes"]
    return table(header, [line("seconds", "Time", "s"), line("megabytes", "Peak memory", "MB")])


BENCHMARK = Benchmark(jobs, run, report, timed=True)
