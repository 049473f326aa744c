"""`block_coordinate_ascent` against the xcolumns package's, for macro F1 at 3."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np

import keras_eum as eum
from benchmarks import streams
from benchmarks.harness import Benchmark, Record, table


def jobs(quick: bool) -> list[Record]:
    return [
        {"stream": name}
        for name in (["yeast"] if quick else ["bibtex", "tmc2007_500", "delicious"])
    ]


def run(stream: str, quick: bool) -> Record:
    from xcolumns.block_coordinate import predict_optimizing_macro_f1_score_using_bc as theirs

    rows, found = streams.load(stream, quick), []
    p = rows.p.astype("float64")
    for decide in (
        lambda: eum.decisions.block_coordinate_ascent("f1_macro", p, task=rows.task, top_k=3),
        lambda: theirs(p, 3, seed=0),
    ):
        started = time.perf_counter()
        d = decide()
        seconds = time.perf_counter() - started
        expected = np.mean(2 * (p * d).sum(0) / (p.sum(0) + d.sum(0)))
        found += [f"{expected:.4f}", rows.score("f1_macro", d), f"{seconds:.2f}"]
    return {"found": found}


def report(records: list[Record], images: Path) -> str:
    columns = [
        f"{who}: {what}"
        for who in ("Ours", "xcolumns")
        for what in ("expected", "on labels", "seconds")
    ]
    return table(["Macro F1@3", *columns], [[r["stream"], *r["found"]] for r in records])


BENCHMARK = Benchmark(jobs, run, report, timed=True)
