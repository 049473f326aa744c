"""How often a report's 95% interval covers the truth, on draws from a known population."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

import keras_eum as eum
from benchmarks.harness import Benchmark, Record, table

POPULATION, SIZES, GROUP_SIZE = 200_000, (200, 2000), 5


class Case(NamedTuple):
    utility: str
    task: Any = "binary"
    weighted: bool = False
    grouped: bool = False
    online: bool = False


CASES = {
    "Recall": Case("recall"),
    "Precision": Case("precision"),
    "F1": Case("f1"),
    "G-mean": Case("g_mean"),
    "MCC": Case("mcc"),
    "Recall, log-normal weights": Case("recall", weighted=True),
    "Recall, five copies of each row, with `groups`": Case("recall", grouped=True),
    "Macro F1, five classes": Case("f1_macro", "multiclass"),
    "Micro recall, five related labels": Case("recall_micro", "multilabel"),
    "`OMMA.report`: G-mean": Case("g_mean", online=True),
    "`OMMA.report`: macro F1, five related labels": Case("f1_macro", "multilabel", online=True),
}


def jobs(quick: bool) -> list[Record]:
    return [{"name": name, "rows": rows} for name in CASES for rows in SIZES[: 1 if quick else 2]]


def population(task: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Probabilities, labels and decisions. About a tenth of the binary rows are positive."""
    columns = 1 if task == "binary" else 5
    logits = rng.normal(-np.linspace(3, 1, columns), 1.5, (POPULATION, columns))
    luck = rng.random((POPULATION, 1))  # one for a row, which relates its labels
    if task == "multiclass":
        p = special.softmax(logits, axis=1)
        classes = (luck > p.cumsum(axis=1)[:, :-1]).sum(axis=1)
        return p, np.eye(columns)[classes], np.eye(columns)[p.argmax(axis=1)]
    p = special.expit(logits)
    return p, 1.0 * (luck < p), 1.0 * (p > 0.2)


def run(name: str, rows: int, quick: bool) -> Record:
    case, rng = CASES[name], np.random.default_rng(0)
    p, y, decisions = population(case.task, rng)
    weights = rng.lognormal(size=POPULATION) if case.weighted else np.ones(POPULATION)
    metric = eum.metrics.UtilityScore(case.utility, task=case.task)
    metric.update_state(y, decisions, weights)
    truth, found = float(metric.result()), []
    omma = eum.layers.OMMA(case.utility, task=case.task)
    for _ in range(3 if quick else 1000):
        drawn = np.repeat(rng.integers(POPULATION, size=rows), GROUP_SIZE if case.grouped else 1)
        if case.online:
            omma.reset_state()
            omma.feedback(y[drawn], probabilities=p[drawn], decisions=decisions[drawn])
            shown = omma.report()
        else:
            options = {"groups": drawn} if case.grouped else {}
            options |= {"sample_weight": weights[drawn]} if case.weighted else {}
            shown = eum.report(case.utility, y[drawn], decisions[drawn], task=case.task, **options)
        found.append([shown[case.utility][key] for key in ("low", "high", "exact")])
    low, high, exact = np.transpose(found)
    covered = np.mean((low <= truth) & (truth <= high))
    return {"covered": covered, "width": np.mean(high - low), "exact": bool(exact.all())}


def report(records: list[Record], images: Path) -> str:
    lines: dict[str, list[str]] = {}
    for r in records:
        line = lines.setdefault(r["name"], [r["name"], "exact" if r["exact"] else "approximate"])
        line.append(f"{r['covered']:.1%} ({r['width']:.2f})")
    sizes = [f"{rows:,} rows" for rows in dict.fromkeys(r["rows"] for r in records)]
    return table(["Covered (mean width)", "Interval", *sizes], lines.values())


BENCHMARK = Benchmark(jobs, run, report)
