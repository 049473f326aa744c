"""The mean Dice of real images, by loss and by rule."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from scipy import special

import keras_eum as eum
from benchmarks import segmenting
from benchmarks.harness import Benchmark, Record, lines_by_rule, seeds, table
from benchmarks.segmenting import DATASETS, DICE, EACH, OURS, POOLED, USUAL, mean_dice

RULES = ("Tuned threshold", "RankSEG", "RankSEG, pruning tuned", "Our rule")


def jobs(quick: bool) -> list[Record]:
    return [
        {"dataset": dataset, "method": method, "seed": seed}
        for dataset in list(DATASETS)[: 1 if quick else None]
        for method in ((POOLED, OURS) if quick else (USUAL, POOLED, EACH, OURS))
        for seed in seeds(3, quick)
    ]


def run(dataset: str, method: str, seed: int, quick: bool) -> Record:
    own, test = segmenting.trained(dataset, method, seed, quick)
    p_own, p_test = special.expit(own.logits), special.expit(test.logits)
    pruned = map(segmenting.rankseg_rule, special.expit(np.arange(-3, 10, 4 if quick else 0.25)))
    decisions = (
        test.logits >= segmenting.best_threshold(own),
        segmenting.rankseg_rule()(p_test),
        max(pruned, key=lambda rule: mean_dice(own.masks, rule(p_own)))(p_test),
        eum.decisions.tune_thresholds(DICE, *own, from_logits=True)(test.logits),
    )
    return {rule: mean_dice(test.masks, one) for rule, one in zip(RULES, decisions, strict=True)}


def report(records: list[Record], images: Path) -> str:
    rows = [[DATASETS[name], *cells] for name, cells in lines_by_rule(records, RULES)]
    return table(["Test mean Dice", "Loss", *RULES, "Largest ±"], rows)


BENCHMARK = Benchmark(jobs, run, report)
