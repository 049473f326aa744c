"""Streams of calibrated probabilities on real test rows, made once and kept."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import keras_eum as eum
from benchmarks import datasets, flights, rivals, training

MULTICLASS = ("letter", "r52")
MULTILABEL = ("yeast", "enron", "bibtex", "tmc2007_500", "delicious")
STEPS, REQUEST = 1000, 50


@dataclass(frozen=True)
class Stream:
    """Labels have the shape of the probabilities."""

    p: np.ndarray
    y: np.ndarray
    p_validation: np.ndarray
    y_validation: np.ndarray
    task: Any

    def score(self, utility: Any, decisions: Any) -> float:
        return training.score(utility, self.y, decisions, self.task)


def load(name: str, quick: bool, positive: int | None = None) -> Stream:
    path = Path(os.environ["BENCHMARK_RUNS"]) / f"stream-{name}-{positive}.npz"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(
            partial, **vars(_flights(quick) if name == "flights" else _make(name, quick, positive))
        )
        partial.replace(path)
    with np.load(path) as stored:
        return Stream(**{**stored, "task": str(stored["task"])})


def with_feedback(
    omma: eum.layers.OMMA,
    rows: Stream,
    delay: int,
    share: float = 1,
    context: Any = None,
    periods: Any = None,
) -> np.ndarray:
    """Decisions in short requests, while that share of the labels comes `delay` rows late."""

    def context_of(places: Any) -> Any:
        return context and {name: weights[places] for name, weights in context.items()}

    decisions = np.zeros_like(rows.p)
    labelled = np.random.default_rng(0).random(len(rows.p)) < share
    for start in range(0, len(rows.p), REQUEST):
        new = slice(start, start + REQUEST)
        period = None if periods is None else periods[new]
        decisions[new] = omma.decide(rows.p[new], context=context_of(new), period=period)
        due = np.arange(max(0, start - delay), min(len(rows.p), start - delay + REQUEST))
        due = due[labelled[due]]
        echoed = {"probabilities": rows.p[due], "decisions": decisions[due]}
        omma.feedback(rows.y[due], context=context_of(due), **echoed)
    return decisions


def _make(name: str, quick: bool, positive: int | None) -> Stream:
    """A cross-entropy network at its best validation log loss, then calibrated."""
    data = datasets.split(name, 0, positive, quick=quick)
    run = training.train(
        data,
        training.recipe("cross-entropy", data, "f1_macro"),
        training.QUICK_STEPS if quick else STEPS,
        0,
    )
    y_validation, loss = data.flags(data.validation[1]), training.cross_entropy(data)
    best = int(np.argmin([float(loss(y_validation, logits)) for logits in run.validation]))
    calibration = eum.layers.Calibration(task=data.task, from_logits=True)
    calibration.adapt(run.validation[best], y_validation)
    p, y = calibration(run.test(best)).numpy(), data.flags(data.test[1])
    # Some files are sorted by class; only elec2's order means something.
    order = np.arange(len(y)) if name == "elec2" else np.random.default_rng(0).permutation(len(y))
    return Stream(
        p[order], y[order], calibration(run.validation[best]).numpy(), y_validation, data.task
    )


def _flights(quick: bool) -> Stream:
    rows = flights.read(quick)
    x = rivals.prepared(rows[flights.FEATURES])
    return of_boosted_trees(x, rows[["late"]].to_numpy(), *flights.parts(rows))


def of_boosted_trees(x: Any, y: np.ndarray, *parts: np.ndarray) -> Stream:
    """`parts` are the rows that train, that calibrate, and that are the stream."""
    (train, validation, test), y = parts, y.astype("float32")
    p = rivals.model_for(x.iloc[train], 0).fit(x.iloc[train], y[train, 0]).predict_proba(x)[:, 1:]
    calibration = eum.layers.Calibration()
    calibration.adapt(p[validation], y[validation])
    p = calibration(p).numpy()
    return Stream(p[test], y[test], p[validation], y[validation], "binary")
