"""A pretrained model's score against its steps, for our loss and its rivals."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.metrics import f1_score

import keras_eum as eum
from benchmarks import backbones, datasets
from benchmarks.backbones import IMAGES, TEXT
from benchmarks.harness import Benchmark, Record, distinct, means_and_spread, seeds, table, values
from keras_eum._fit.recipe import FineTuning, Length

USUAL, OURS = "cross-entropy", "ours"
METHODS = (USUAL, "class weights", "over-sampling", OURS)
LAST, ALL = "last block", "all layers"
STEPS = (25, 100, 400, 1600)
STEPS_OF_ALL, BATCH_SIZE = 100, 32


def jobs(quick: bool) -> list[Record]:
    if quick:
        return [
            {"model": model, "trained": LAST, "steps": 5, "method": method, "seed": 0}
            for model, method in ((TEXT, USUAL), (IMAGES, USUAL), (TEXT, OURS), (IMAGES, OURS))
        ]
    cached = [
        {"model": model, "trained": LAST, "steps": steps, "method": method, "seed": seed}
        for model in (TEXT, IMAGES)
        for steps in STEPS
        for seed in seeds(3, quick)
        for method in METHODS
    ]
    whole = [
        {"model": model, "trained": ALL, "steps": STEPS_OF_ALL, "method": method, "seed": 0}
        for model in (TEXT, IMAGES)
        for method in METHODS
    ]
    return cached + whole


def run(model: str, trained: str, steps: int, method: str, seed: int, quick: bool) -> Record:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    rows = backbones.rows_of(model, quick)
    if trained == LAST:
        network, x = backbones.from_cache(model, rows.x)
    else:
        x = backbones.preprocessed(network := backbones.task_of(model), rows.x)
        network.preprocessor = None
    train, validation = datasets.train_and_validation(rows.y, rows.is_test, seed)

    def inputs(at: Any) -> Any:
        return tf.nest.map_structure(lambda part: part[at], x)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    recipe = FineTuning(None, BATCH_SIZE, None, None, None, 1, False, 0)
    network.compile(
        recipe.optimizer(network, Length(steps, 1)),
        eum.losses.UtilityLoss("f1_macro", from_logits=True) if method == OURS else loss,
        metrics=None,
        jit_compile=(model, trained) == (TEXT, LAST),
    )
    for at, y, weights in _batches(method, train, rows.y[train], seed).take(steps):
        network.train_on_batch(inputs(at.numpy()), y, weights)
    logits = [network.predict(inputs(at), verbose=0) for at in (validation, rows.is_test)]
    return {"f1": tuned_score(rows, validation, *logits)}


def tuned_score(rows: backbones.Rows, validation: np.ndarray, own: Any, test: Any) -> float:
    rule = eum.decisions.tune_thresholds("f1_macro", rows.y[validation], own, from_logits=True)
    return test_score(rows, rule(test))


def test_score(rows: backbones.Rows, decisions: Any) -> float:
    y, weights = rows.y[rows.is_test], rows.weights[rows.is_test]
    return f1_score(y, np.argmax(decisions, axis=1), average="macro", sample_weight=weights)


def _batches(method: str, places: np.ndarray, y: np.ndarray, seed: int) -> Any:
    if method in (OURS, "over-sampling"):
        drawn = eum.data.stratified_batches(places, y, batch_size=BATCH_SIZE, seed=seed).repeat()
        return drawn if method == OURS else drawn.map(lambda at, y, w: (at, y, tf.ones_like(w)))
    weights = np.ones(len(y)) if method == USUAL else 1 / np.bincount(y)[y]
    each = tf.data.Dataset.from_tensor_slices((places, y, np.float32(weights / weights.mean())))
    return each.shuffle(len(y), seed=seed).repeat().batch(BATCH_SIZE)


def report(records: list[Record], images: Path) -> str:
    from matplotlib.figure import Figure

    figure, lines = Figure(figsize=(8, 3.6), layout="constrained"), []
    cached = [one for one in records if one["trained"] == LAST]
    steps = sorted(distinct(cached, "steps"))
    for ax, model in zip(figure.subplots(1, 2), (TEXT, IMAGES), strict=True):
        for method in distinct(records, "method"):
            found = [values(cached, "f1", model=model, method=method, steps=n) for n in steps]
            whole = values(records, "f1", model=model, method=method, trained=ALL)
            ax.semilogx(steps, np.mean(found, axis=1), marker="o", label=method)
            lines.append([model, method, *means_and_spread([*found, whole])])
        ax.set(title=model, xlabel="Training steps", ylabel="Test macro F1, rule tuned")
        ax.set_xticks(steps, [f"{count:,}" for count in steps])
        ax.minorticks_off()
    ax.legend()
    figure.savefig(images / "pretrained.png", dpi=100)
    header = ["Test macro F1", "Training", *(f"{count:,} steps" for count in steps)]
    scores = table([*header, f"All layers, {STEPS_OF_ALL} steps", "Largest ±"], lines)
    return f"![Macro F1 against training steps](images/pretrained.png)\n\n{scores}"


BENCHMARK = Benchmark(jobs, run, report)
