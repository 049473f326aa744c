"""A budget of flags a day, beside a frozen threshold with a counter, and each day's best rows."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

import keras_eum as eum
from benchmarks import flights, streams
from benchmarks.harness import Benchmark, Record, table

DELAY, DAYS, KNOWN_DAYS, ROWS_A_DAY = 500, 300, 30, 500
METHODS = ("OMMA, cold", "OMMA, warm", "Frozen threshold with a counter", "Each day's best scores")


def jobs(quick: bool) -> list[Record]:
    found = [{"name": name, "size": size} for name in ("steady", "flights") for size in (15, 100)]
    return found[:1] if quick else found


def steady(quick: bool) -> tuple[streams.Stream, np.ndarray, np.ndarray]:
    rng, count = np.random.default_rng(0), KNOWN_DAYS + (5 if quick else DAYS)
    days = np.repeat(np.arange(count), rng.poisson(ROWS_A_DAY, count))
    p = rng.beta(0.3, 2, (len(days), 1)).astype("float32")
    y, known = (rng.random(p.shape) < p).astype("float32"), days < KNOWN_DAYS
    rows = streams.Stream(p[~known], y[~known], p[known], y[known], "binary")
    return rows, days[known], days[~known]


def of_flights(quick: bool) -> tuple[streams.Stream, np.ndarray, np.ndarray]:
    rows = flights.read(quick)
    days = (100 * rows["month"] + rows["day"]).to_numpy()
    _, known, later = flights.parts(rows)
    return streams.load("flights", quick), days[known], days[later]


def run(name: str, size: int, quick: bool) -> Record:
    rows, known_days, days = steady(quick) if name == "steady" else of_flights(quick)
    omma = eum.layers.OMMA("recall", flags_per_period=size)
    cold = streams.with_feedback(omma, rows, DELAY, periods=days)
    omma.reset_state()
    omma.replay(rows.p_validation, rows.y_validation, period=known_days)
    warm = streams.with_feedback(omma, rows, DELAY, periods=days)
    scores, share = pd.Series(rows.p[:, 0]), size * len(set(known_days)) / len(known_days)
    above = scores >= np.quantile(rows.p_validation, 1 - share)
    frozen = above & (above.groupby(days).cumsum() <= size)
    best = scores.groupby(days).rank(method="first", ascending=False) <= size
    found = {}
    for method, decisions in zip(METHODS, (cold, warm, frozen, best), strict=True):
        flags = np.ravel(decisions).astype("float64")
        assert np.bincount(days, flags).max() <= size
        found[method] = [flags @ rows.y[:, 0], flags.sum() / len(set(days))]
    return found


def report(records: list[Record], images: Path) -> str:
    def line(record: Record) -> list[str]:
        *each, (most, _) = map(record.get, METHODS)
        cells = (f"{caught / most:.2f} ({flags:.1f})" for caught, flags in each)
        return [record["name"], record["size"], *cells]

    return table(["Stream", "Flags a day", *METHODS[:-1]], map(line, records))


BENCHMARK = Benchmark(jobs, run, report)
