"""`fit` with its defaults, against a KerasHub task's own `fit`: the score, and the time."""

from __future__ import annotations

import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_eum as eum
from benchmarks import backbones, datasets, pretrained
from benchmarks.backbones import IMAGES, TEXT
from benchmarks.harness import Benchmark, Record, distinct, seeds, spread, table, values

ROWS, EPOCHS = 1400, 3
STOCK, OURS = "The task's own `fit`, and a tuned rule", "`eum.fit`"


def jobs(quick: bool) -> list[Record]:
    cases = [(TEXT, seed) for seed in seeds(3, quick)] + [(IMAGES, 0)] * (not quick)
    return [{"model": m, "seed": seed, "method": one} for m, seed in cases for one in (STOCK, OURS)]


def run(model: str, seed: int, method: str, quick: bool) -> Record:
    keras.utils.set_random_seed(seed)
    rows, epochs = backbones.rows_of(model, quick), 8 if quick else EPOCHS
    others = np.random.default_rng(seed).permutation(np.flatnonzero(~rows.is_test))[ROWS:]
    unused = rows.is_test | np.isin(np.arange(len(rows.y)), others)
    train, validation = datasets.train_and_validation(rows.y, unused, seed)
    given, held_out = (
        tf.data.Dataset.from_tensor_slices((rows.x[at], rows.y[at])) for at in (train, validation)
    )
    given, held_out = given.shuffle(len(train)).batch(32), held_out.batch(32)
    task = backbones.task_of(model, **({"tokens": 12, "num_layers": 1} if quick else {}))
    started = time.perf_counter()
    if method == OURS:
        options = {"validation_data": held_out, "max_epochs": epochs, "seed": seed, "verbose": 0}
        fitted = eum.fit("f1_macro", lambda: task, given, **options)
        seconds = time.perf_counter() - started
        score = pretrained.test_score(rows, fitted.model.predict(rows.x[rows.is_test], verbose=0))
    else:
        task.fit(given, validation_data=held_out, epochs=epochs, shuffle=False, verbose=0)
        seconds = time.perf_counter() - started
        logits = [task.predict(rows.x[at], verbose=0) for at in (validation, rows.is_test)]
        score = pretrained.tuned_score(rows, validation, *logits)
    return {"f1": score, "seconds": seconds}


def report(records: list[Record], images: Path) -> str:
    lines = []
    for model in distinct(records, "model"):
        stock, ours = (
            sum(values(records, "seconds", model=model, method=m)) for m in (STOCK, OURS)
        )
        scores = [spread(values(records, "f1", model=model, method=m)) for m in (STOCK, OURS)]
        lines.append([model, *scores, f"{ours / stock:.2f}"])
    return table(["Test macro F1", STOCK, OURS, "Our time over the task's"], lines)


BENCHMARK = Benchmark(jobs, run, report, timed=True)
