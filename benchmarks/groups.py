"""The time of a first call, by the number of groups that each have a floor on recall."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

import keras_eum as eum
from benchmarks.harness import Benchmark, Record, table
from keras_eum.decisions import tune_thresholds
from keras_eum.utilities import Constrained, Weighted

GROUPS, ROWS, REQUEST = (2, 8, 15, 30), 20_000, 50
CALLS = ("OMMA's first `decide`", "`tune_thresholds`", "With `confidence=None`")


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def run(groups: int, quick: bool) -> Record:
    rng, rows = np.random.default_rng(0), ROWS // (10 if quick else 1)
    group = rng.integers(groups, size=rows)
    p = special.expit(rng.normal(np.linspace(-2.5, -0.5, groups)[group], 1.5))
    y, context = rng.random(rows) < p, {f"group_{k}": group == k for k in range(groups)}
    goal = Constrained("precision", at_least={Weighted("recall", by=one): 0.8 for one in context})
    first = {name: weights[:REQUEST] for name, weights in context.items()}
    calls = (
        lambda: eum.layers.OMMA(goal).decide(p[:REQUEST], context=first),
        lambda: tune_thresholds(goal, y, p, context=context),
        lambda: tune_thresholds(goal, y, p, context=context, confidence=None),
    )
    return {"seconds": list(map(seconds, calls))}


def report(records: list[Record], images: Path) -> str:
    def line(record: Record) -> list[Any]:
        pairs = zip(record["seconds"], records[0]["seconds"], strict=True)
        return [record["groups"], *(f"{own:.1f} s ({own / least:.2f})" for own, least in pairs)]

    return table(["Groups", *CALLS], map(line, records))


BENCHMARK = Benchmark(
    lambda quick: [{"groups": one} for one in GROUPS[: 1 if quick else None]],
    run,
    report,
    timed=True,
)
