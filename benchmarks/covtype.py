"""What small batches cost: aspen against the rest on the full Covtype, at the final weights."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import Path

from benchmarks import datasets, training
from benchmarks.harness import Benchmark, Record, distinct, means_and_spread, seeds, table, values

STEPS = 10_000
SEEDS = {"batch": 3, "layer": 1}  # for each kind of normalization
# The batch size, and the momentum of the running counts.
BATCHES = {"256 rows": (256, None), "16 rows": (16, None), "16 rows, running counts": (16, 0.98)}


def jobs(quick: bool) -> list[Record]:
    found = [
        {"normalization": normalization, "batches": batches, "seed": seed}
        for normalization, count in SEEDS.items()
        for batches in BATCHES
        for seed in seeds(count, quick)
    ]
    return found[-1:] if quick else found


def run(normalization: str, batches: str, seed: int, quick: bool) -> Record:
    batch_size, momentum = BATCHES[batches]
    data = datasets.split("covtype", seed, 4, quick=quick)
    how = replace(training.recipe("ours", data, "f1"), count_momentum=momentum)
    # Smaller batches take more steps over as many rows, scaled as is usual for Adam.
    times = training.BATCH_SIZE // batch_size
    trained = training.train(
        data,
        replace(how, optimizer_decay=how.optimizer_decay / times**0.5),
        (training.QUICK_STEPS if quick else STEPS) * times,
        seed,
        batch_size=batch_size,
        layer_norm=normalization == "layer",
        learning_rate=3e-3 / times**0.5,
    )
    return {
        "plain": training.plain_score(data, trained, "f1", checkpoint=-1),
        "tuned": training.tuned_score(data, trained, "f1", checkpoint=-1),
    }


def report(records: list[Record], images: Path) -> str:
    def line(normalization: str, rule: str) -> list[str]:
        own = (values(records, rule, normalization=normalization, batches=one) for one in BATCHES)
        return [normalization, rule, *means_and_spread(own)]

    kinds = itertools.product(distinct(records, "normalization"), ("plain", "tuned"))
    return table(
        ["Test F1, by normalization", "Rule", *BATCHES, "Largest ±"], itertools.starmap(line, kinds)
    )


BENCHMARK = Benchmark(jobs, run, report)
