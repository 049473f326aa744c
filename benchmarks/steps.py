"""Covtype's score against training steps: how much of the loss's lead is faster convergence."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks import datasets, training
from benchmarks.harness import Benchmark, Record, distinct, seeds, values
from keras_eum._tables.layers.bins import fitted_bins

STEPS = (1000, 2500, 5000, 10_000, 25_000)
METHODS = ("cross-entropy", "cross-entropy, our sampler", "ours")
PLAIN, BINNED = "The usual network", "With binned inputs"
NUMERIC_COLUMNS, BINS, ROWS_FOR_BINS = 10, 48, 50_000


def jobs(quick: bool) -> list[Record]:
    return [
        {"network": network, "steps": steps, "method": method, "seed": seed}
        for seed in seeds(2, quick)
        for network in ([BINNED] if quick else [PLAIN, BINNED])
        for steps in ([training.QUICK_STEPS] if quick else STEPS)
        for method in METHODS
    ]


def run(network: str, steps: int, method: str, seed: int, quick: bool) -> Record:
    data = datasets.split("covtype", seed, 4, quick=quick)
    sample = np.random.default_rng(0).permutation(data.train[0][:, :NUMERIC_COLUMNS])
    bins = fitted_bins(dict(enumerate(sample[:ROWS_FOR_BINS].T)), BINS)
    how = training.recipe(method, data, "f1")
    trained = training.train(data, how, steps, seed, bins=bins if network == BINNED else None)
    return {"f1": training.tuned_score(data, trained, "f1")}


def report(records: list[Record], images: Path) -> str:
    from matplotlib.figure import Figure

    networks, steps = distinct(records, "network"), distinct(records, "steps")
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots(1, len(networks), sharey=True, squeeze=False)[0]
    for ax, network in zip(axes, networks, strict=True):
        for method in METHODS:
            found = [values(records, "f1", network=network, method=method, steps=n) for n in steps]
            ax.errorbar(steps, np.mean(found, 1), np.ptp(found, 1) / 2, marker="o", label=method)
        ax.set(title=network, xlabel="Training steps", xscale="log")
        ax.grid(axis="y")
        ax.set_xticks(steps, [f"{count:,}" for count in steps])
        ax.minorticks_off()
    axes[0].set_ylabel("Test F1, rule tuned")
    axes[-1].legend()
    figure.savefig(images / "steps.png", dpi=100)
    return "![Covtype's F1 against training steps](images/steps.png)"


BENCHMARK = Benchmark(jobs, run, report)
