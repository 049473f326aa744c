"""Bounds under late labels, beside a frozen threshold and adaptive conformal inference."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

import keras_eum as eum
from benchmarks import streams
from benchmarks.harness import Benchmark, Record, table
from benchmarks.streams import REQUEST, with_feedback

DELAY = 500
CONFORMAL_STEP = 0.005
# For each stream: the positive class, a floor on recall, one on precision, and a cap.
STREAMS = {
    "covtype": (4, 0.9, 0.7, 0.02),
    "protein_homology": (None, 0.9, 0.9, 0.02),
    "flights": (None, 0.7, 0.3, 0.1),
}
# With 260 positives, one of them more or less moves the precision at a floor by a fifth.
SHUFFLES = {"protein_homology": 12}
BOUNDED = ("recall", "precision", "positive_rate")
METHODS = ("OMMA, cold", "OMMA, warm", "Warm, `calibrate=False`")
METHODS += ("Frozen threshold", "Adaptive conformal", "Hindsight")


def jobs(quick: bool) -> list[Record]:
    return [
        {"name": name, "bounded": bounded, "bound": bound}
        for name in (["flights"] if quick else STREAMS)
        for bounded, bound in zip(BOUNDED, STREAMS[name][1:], strict=True)
    ][: 1 if quick else None]


def run(name: str, bounded: str, bound: float, quick: bool) -> Record:
    rows = streams.load(name, quick, STREAMS[name][0])
    objective = "precision" if bounded == "recall" else "recall"
    side = "at_most" if bounded == "positive_rate" else "at_least"
    goal = eum.utilities.Constrained(objective, **{side: {bounded: bound}})

    cold, plain = eum.layers.OMMA(goal), eum.layers.OMMA(goal, calibrate=False)
    frozen = eum.decisions.tune_thresholds(
        goal, rows.y_validation, rows.p_validation, confidence=None
    )
    hindsight = eum.decisions.tune_thresholds(goal, rows.y, rows.p, confidence=None)

    def streamed(omma: eum.layers.OMMA, rows: streams.Stream, *, warm: bool) -> np.ndarray:
        omma.reset_state()
        if warm:
            omma.replay(rows.p_validation, rows.y_validation)
            omma.restart_count()
        return with_feedback(omma, rows, DELAY)

    found: dict[str, list[list[float]]] = {}
    for seed in range(SHUFFLES.get(name, 1)):
        if seed:
            order = np.random.default_rng(seed).permutation(len(rows.y))
            rows = replace(rows, p=rows.p[order], y=rows.y[order])
        decisions = (
            streamed(cold, rows, warm=False),
            streamed(cold, rows, warm=True),
            None if quick else streamed(plain, rows, warm=True),
            frozen(rows.p),
            None if bounded == "precision" else conformal(rows, bounded, bound),
            hindsight(rows.p),
        )
        for method, decided in zip(METHODS, decisions, strict=True):
            if decided is not None:
                beyond = np.max(np.cumsum(decided) - bound * np.arange(1, len(rows.y) + 1))
                scores = [rows.score(one, decided) for one in (objective, bounded)]
                found.setdefault(method, []).append([*scores, beyond])
    means = {method: np.mean(one, axis=0).tolist() for method, one in found.items()}
    return {"rows": len(rows.y), "objective": objective, **means}


def conformal(rows: streams.Stream, bounded: str, bound: float) -> np.ndarray:
    """Cuts at a quantile of the validation scores, whose level moves with each outcome."""
    p, decisions, level = rows.p[:, 0], np.zeros(len(rows.p)), bound
    is_floor = bounded == "recall"
    counts = rows.y[:, 0] == 1 if is_floor else np.ones(len(p), bool)
    known = rows.p_validation[rows.y_validation == 1] if is_floor else rows.p_validation[:, 0]
    cuts = np.concatenate([[np.inf], np.sort(known)[::-1], [-np.inf]])
    delay = DELAY if is_floor else 0  # a cap needs no labels
    for start in range(0, len(p), REQUEST):
        cut = cuts[int(np.clip(np.ceil(level * (len(known) + 1)), 0, len(cuts) - 1))]
        decisions[start : start + REQUEST] = p[start : start + REQUEST] >= cut
        due = slice(max(0, start - delay), max(0, start - delay + REQUEST))
        level += CONFORMAL_STEP * np.sum(bound - decisions[due][counts[due]])
    return decisions[:, None]


def report(records: list[Record], images: Path) -> str:
    def line(r: Record) -> list[str]:
        is_cap = r["bounded"] == "positive_rate"

        def cell(objective: float, bounded: float, beyond: float) -> str:
            share = f"{bounded:.4f} ({beyond:+,.0f})" if is_cap else f"{bounded:.3f}"
            return f"{objective:.3f} at {share}"

        bound = f"{'flagged ≤' if is_cap else r['bounded'] + ' ≥'} {r['bound']:g}"
        cells = [cell(*r[method]) if method in r else "–" for method in METHODS]
        return [r["name"], f"{r['objective']}, {bound}", *cells]

    header = ["Stream", "Goal", *METHODS]
    return table(header, map(line, records))


BENCHMARK = Benchmark(jobs, run, report)
