"""How often a floor on the recall of images fails on new ones."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import keras_eum as eum
from benchmarks import segmenting
from benchmarks.harness import Benchmark, Record, table
from keras_eum.utilities import Constrained, PerExample

FLOOR, DRAWS = 0.9, 200
IMAGES = {"magnetic_tile": 400, "nuclei_dsb2018": 200}
MEAN = Constrained(
    PerExample("precision", empty=1.0), at_least={PerExample("recall", empty=None): FLOOR}
)
CASES = {
    "Mean recall": (MEAN, 0.95),
    "Mean recall, `confidence=None`": (MEAN, None),
    "Pooled recall": (Constrained("precision", at_least={"recall": FLOOR}), 0.95),
}


def jobs(quick: bool) -> list[Record]:
    return [{"dataset": dataset} for dataset in list(IMAGES)[: 1 if quick else None]]


def run(dataset: str, quick: bool) -> Record:
    """The images that the network has not seen are the population, with every fourth pixel."""
    parts = zip(*segmenting.trained(dataset, segmenting.OURS, 0, quick), strict=True)
    masks, logits = (np.concatenate(part)[:, ::2, ::2] for part in parts)
    found: Record = {case: [] for case in CASES}
    for seed in range(1 if quick else DRAWS):
        drawn = np.random.default_rng(seed).integers(len(masks), size=IMAGES[dataset])
        for case, (goal, confidence) in CASES.items():
            options = {"from_logits": True, "confidence": confidence}
            try:
                rule = eum.decisions.tune_thresholds(goal, masks[drawn], logits[drawn], **options)
            except ValueError as error:
                if "No rule can be shown" not in str(error):
                    raise
                continue
            found[case].append(_figures(*segmenting.sizes(masks, rule(logits)), goal is MEAN))
    return {"draws": seed + 1, "found": {case: _summary(own) for case, own in found.items()}}


def _figures(hits: np.ndarray, true: np.ndarray, flagged: np.ndarray, each: bool) -> list[float]:
    if not each:
        return [hits.sum() / true.sum(), hits.sum() / flagged.sum()]
    precisions = np.where(true + flagged, hits / flagged.clip(1), 1)
    return [(hits[true > 0] / true[true > 0]).mean(), precisions.mean()]


def _summary(figures: list[list[float]]) -> Record:
    recalls, precisions = np.reshape(figures, (-1, 2)).T
    means = [one.mean() if figures else "–" for one in (recalls, precisions)]
    return {"rules": len(figures), "missed": int((recalls < FLOOR).sum()), "means": means}


def report(records: list[Record], images: Path) -> str:
    rows = [
        [_title(one["dataset"]), case, one["draws"] - own["rules"], own["missed"], *own["means"]]
        for one in records
        for case, own in one["found"].items()
    ]
    draws = records[0]["draws"]
    header = [
        f"{draws} draws",
        f"A floor of {FLOOR} on",
        "Refused",
        "Missed",
        "Recall",
        "Precision",
    ]
    return table(header, rows)


def _title(dataset: str) -> str:
    return f"{segmenting.DATASETS[dataset]}, {IMAGES[dataset]} images"


BENCHMARK = Benchmark(jobs, run, report)
