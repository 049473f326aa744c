"""The mean of each row's F1 on multi-label tables, by loss and by rule."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import f1_score

import keras_eum as eum
from benchmarks import datasets, segmenting, training
from benchmarks.harness import Benchmark, Record, lines_by_rule, seeds, table, values
from benchmarks.segmenting import OURS, USUAL, Scored

GOAL, STEPS = "f1_samples", 1000
RULES = ("Tuned threshold", "The same, but at least one tag", "Our rule")


def jobs(quick: bool) -> list[Record]:
    return [
        {"dataset": dataset, "method": method, "seed": seed}
        for dataset in ("yeast", "enron", "bibtex")[: 1 if quick else None]
        for method in ((USUAL, OURS) if quick else (USUAL, "cross-entropy, our sampler", OURS))
        for seed in seeds(3, quick)
    ]


def _threshold(own: Scored) -> Any:
    cut = segmenting.best_threshold(own, empty=0)
    return lambda logits: logits >= cut


def _at_least_one(own: Scored) -> Any:
    def lifted(logits: np.ndarray) -> np.ndarray:
        return np.where(logits == logits.max(axis=1, keepdims=True), np.inf, logits)

    rule = _threshold(own._replace(logits=lifted(own.logits)))
    return lambda logits: rule(lifted(logits))


def _ours(own: Scored) -> Any:
    return eum.decisions.tune_thresholds(GOAL, *own, task="multilabel", from_logits=True)


def run(dataset: str, method: str, seed: int, quick: bool) -> Record:
    """Each rule chooses its own checkpoint."""
    data = datasets.split(dataset, seed, quick=quick)
    steps = training.QUICK_STEPS if quick else STEPS
    found = training.train(data, training.recipe(method, data, GOAL), steps, seed)
    masks, y, scores = data.validation[1], data.test[1], {}
    for name, tune in zip(RULES, (_threshold, _at_least_one, _ours), strict=True):
        rules = [tune(Scored(masks, logits)) for logits in found.validation]
        pairs = zip(rules, found.validation, strict=True)
        best = int(np.argmax([segmenting.mean_dice(masks, rule(own), 0) for rule, own in pairs]))
        decisions = np.asarray(rules[best](found.test(best)), bool)
        scores[name] = f1_score(y, decisions, average="samples", zero_division=0)
    ours = eum.report(GOAL, y, decisions, task="multilabel")[GOAL]["value"]
    return {**scores, "gap": abs(ours - scores[RULES[-1]])}


def report(records: list[Record], images: Path) -> str:
    rows = [[name.capitalize(), *cells] for name, cells in lines_by_rule(records, RULES)]
    gap = max(values(records, "gap"))
    return (
        f"{table(['Test `f1_samples`', 'Training', *RULES, 'Largest ±'], rows)}\n\n"
        f"These are scikit-learn's values. `report`'s differ from them by {gap:.0e} at most."
    )


BENCHMARK = Benchmark(jobs, run, report)
