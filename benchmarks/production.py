"""OMMA with late or few labels, replicas and drift; and its regret."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

import keras_eum as eum
from benchmarks import streams
from benchmarks.harness import Benchmark, Record, table
from benchmarks.streams import with_feedback
from keras_eum.layers import OMMA

DELAY, REPLICAS = 1000, 4
AT_ONCE = "Labels at once"
DRIFT_OPTIONS = {
    "OMMA": {},
    "`half_life=2000`": {"half_life": 2000},
    "`correction_rate=0.01`": {"correction_rate": 0.01},
    "`calibrate=False`": {"calibrate": False},
}


def jobs(quick: bool) -> list[Record]:
    names = ["yeast"] if quick else (*streams.MULTICLASS, *streams.MULTILABEL)
    found: list[Record] = [{"part": "labels", "name": name} for name in names]
    found += [
        {"part": "drift", "name": name} for name in ("elec2", "adult, rarer", "adult, commoner")
    ]
    return [*found, {"part": "regret", "name": "synthetic"}]


def run(part: str, name: str, quick: bool) -> Record:
    parts = {"labels": labels, "drift": drift, "regret": regret}
    return {"found": parts[part](name, quick)}


def on_replicas(omma: OMMA, rows: streams.Stream) -> np.ndarray:
    decisions, common = np.zeros_like(rows.p), omma.get_state()
    for start in range(0, len(rows.p), DELAY):
        states = []
        for replica in range(REPLICAS):
            own = slice(start + replica, start + DELAY, REPLICAS)
            omma.set_state(common)
            decisions[own] = omma.replay(rows.p[own], rows.y[own])
            states.append(omma.get_state())
        common = eum.merge_states(common, states)
    return decisions


def labels(name: str, quick: bool) -> dict[str, float]:
    rows = streams.load(name, quick)
    omma, found = OMMA("f1_macro", task=rows.task, num_labels=rows.p.shape[1]), {}
    plain = OMMA("f1_macro", task=rows.task, calibrate=False)
    for title, decide in {
        "`calibrate=False`": lambda: plain.replay(rows.p, rows.y),
        AT_ONCE: lambda: omma.replay(rows.p, rows.y),
        "1,000 rows late": lambda: with_feedback(omma, rows, DELAY),
        "A tenth of the labels": lambda: with_feedback(omma, rows, 0, 0.1),
        "Four replicas": lambda: on_replicas(omma, rows),
        "Warm start, one replica": lambda: omma.replay(rows.p, rows.y),
        "Warm start, four replicas": lambda: on_replicas(omma, rows),
    }.items():
        omma.reset_state()
        if title.startswith("Warm"):
            omma.replay(rows.p_validation, rows.y_validation)
        found[title] = 100 * rows.score("f1_macro", decide())
    return found


def drift(name: str, quick: bool) -> dict[str, float]:
    dataset, _, shift = name.partition(", ")
    rows = streams.load(dataset, quick)
    if shift:  # after a quarter of the stream, one class keeps a tenth of its rows
        thinned = (rows.y[:, 0] == (shift == "rarer")) & (np.arange(len(rows.y)) > len(rows.y) / 4)
        kept = ~thinned | (np.random.default_rng(0).random(len(rows.y)) < 0.1)
        rows = replace(rows, p=rows.p[kept], y=rows.y[kept])
    frozen = eum.decisions.tune_thresholds("f1", rows.y_validation, rows.p_validation)
    decisions = {"Frozen threshold": frozen(rows.p)}
    decisions |= {
        title: OMMA("f1", **options).replay(rows.p, rows.y)
        for title, options in DRIFT_OPTIONS.items()
    }
    return {title: 100 * rows.score("f1", d) for title, d in decisions.items()}


def regret(name: str, quick: bool) -> list[list[Any]]:
    """Against each stream's best threshold, on expected counts, which have no label noise."""
    sizes, rng, gaps = (
        [100, 1000] if quick else [100, 1000, 10_000, 100_000],
        np.random.default_rng(0),
        [],
    )
    omma = OMMA("q_mean", num_labels=1, calibrate=False)

    def q_mean(tp: Any, fp: Any, p: np.ndarray) -> Any:
        return 1 - np.sqrt(((1 - tp / p.sum()) ** 2 + (fp / (1 - p).sum()) ** 2) / 2)

    for _ in range(10 if quick else 200):
        p = special.expit(rng.normal(-1.5, 1.5, sizes[-1]))
        omma.reset_state()
        d = omma.replay(p, rng.random(len(p)) < p).numpy()
        gaps.append([])
        for n in sizes:
            ranked = np.sort(p[:n])[::-1]
            best = q_mean(ranked.cumsum(), (1 - ranked).cumsum(), ranked).max()
            gaps[-1].append(best - q_mean(d[:n] @ p[:n], d[:n] @ (1 - p[:n]), ranked))
    return [
        [f"{n:,}", f"{gap:.2e}", gap * n / np.log(n)]
        for n, gap in zip(sizes, np.mean(gaps, axis=0), strict=True)
    ]


def report(records: list[Record], images: Path) -> str:
    def by_stream(part: str) -> dict[str, dict[str, float]]:
        return {one["name"]: one["found"] for one in records if one["part"] == part}

    labelled, drifting = by_stream("labels"), by_stream("drift")

    def change(setting: str) -> list[str]:
        gaps = {name: found[setting] - found[AT_ONCE] for name, found in labelled.items()}
        worst = min(gaps, key=gaps.__getitem__)
        return [setting, f"{np.mean([*gaps.values()]):+z.1f}", f"{gaps[worst]:+.1f} ({worst})"]

    settings = [one for one in labelled["yeast"] if one != AT_ONCE]
    changes = table(["Change in macro F1, in points", "Mean", "Worst"], map(change, settings))
    drifts = table(
        ["F1 under drift, in points", *drifting["elec2"]],
        ([name, *(f"{f1:.1f}" for f1 in found.values())] for name, found in drifting.items()),
    )
    rows, _, factors = zip(*by_stream("regret")["synthetic"], strict=True)
    return (
        f"{changes}\n\n{drifts}\n\nFrom {rows[0]} to {rows[-1]} rows, the regret in Q-mean is "
        f"between {min(factors):.2f} and {max(factors):.2f} times ln n / n."
    )


BENCHMARK = Benchmark(jobs, run, report)
