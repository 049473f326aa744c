"""Our defaults against the usual recipes, on one network with the same steps and rows."""

from __future__ import annotations

from functools import lru_cache
from itertools import starmap
from pathlib import Path

import numpy as np

from benchmarks import datasets, training
from benchmarks.harness import Benchmark, Record, distinct, means_and_spread, seeds, table, values

# Dataset, positive class, utility and steps.
TASKS = {
    "Covtype aspen, F1": ("covtype", 4, "f1", 5000),
    "Adult, F1": ("adult", None, "f1", 1000),
    "Protein homology, F2": ("protein_homology", None, "f2", 2000),
    "Mammography, G-mean": ("mammography", None, "g_mean", 1000),
    "Fashion shirt (CNN), F1": ("fashion_mnist", 6, "f1", 800),
    "Covtype, macro F1": ("covtype", None, "f1_macro", 4000),
    "Covtype, G-mean": ("covtype", None, "g_mean", 4000),
    "Letter, macro F1": ("letter", None, "f1_macro", 2000),
    "R52, macro F1": ("r52", None, "f1_macro", 500),
    "Yeast, macro F1": ("yeast", None, "f1_macro", 400),
    "Enron, macro F1": ("enron", None, "f1_macro", 400),
    "Bibtex, macro F1": ("bibtex", None, "f1_macro", 600),
    "TMC2007, macro F1": ("tmc2007_500", None, "f1_macro", 1000),
}
USUAL, SAMPLED = "cross-entropy", "cross-entropy, our sampler"
RIVALS = (USUAL, "class weights", "logit adjustment", "focal", "Dice", "over-sampling", SAMPLED)
ASYMMETRIC, MULTILABEL = "asymmetric", ("yeast", "enron", "bibtex", "tmc2007_500")
METHODS = (*RIVALS, ASYMMETRIC, "ours")
SHOWN = USUAL, "over-sampling", "ours"  # for each task

_split = lru_cache(maxsize=1)(datasets.split)


def jobs(quick: bool) -> list[Record]:
    names = ["Mammography, G-mean", "Yeast, macro F1"] if quick else TASKS
    return [
        {"name": name, "seed": seed, "method": method}
        for name in names
        for seed in seeds(3, quick)
        for method in METHODS
        if method != ASYMMETRIC or TASKS[name][0] in MULTILABEL
    ]


def run(name: str, seed: int, method: str, quick: bool) -> Record:
    dataset, positive, utility, steps = TASKS[name]
    data = _split(dataset, seed, positive, quick=quick)
    how = training.recipe(method, data, utility)
    trained = training.train(
        data, how, training.QUICK_STEPS if quick else steps, seed, images="CNN" in name
    )
    return {
        "task": data.task,
        "plain": training.plain_score(data, trained, utility),
        "tuned": training.tuned_score(data, trained, utility),
    }


def report(records: list[Record], images: Path) -> str:
    names = distinct(records, "name")

    single = np.array([TASKS[name][0] not in MULTILABEL for name in names])

    def means(rule: str, method: str) -> np.ndarray:
        found = (values(records, rule, name=name, method=method) for name in names)
        return np.array([np.mean(one or np.nan) for one in found])

    def line(number: int, name: str) -> list[str]:
        others = [m for m in METHODS if m not in SHOWN]
        best = others[np.nanargmax([means("tuned", m)[number] for m in others])]
        *usual, ours, other, spread = means_and_spread(
            values(records, "tuned", name=name, method=m) for m in (*SHOWN, best)
        )
        return [name, *usual, other, ours, spread]

    averages = [
        [m, *("–" if m == ASYMMETRIC else means(rule, m).mean() for rule in ("tuned", "plain"))]
        + [means(rule, m)[~single].mean() for rule in ("tuned", "plain")]
        for m in METHODS
    ]
    rivals = {
        f"{m} ({rule} rule)": means(rule, m) for m in METHODS[:-1] for rule in ("tuned", "plain")
    }
    strongest = max(rivals, key=lambda rival: np.nan_to_num(rivals[rival].mean()))
    tuned, plain = means("tuned", "ours"), means("plain", "ours") - means("tuned", USUAL)
    gaps = {
        "Tuned rule, against each task's best rival": tuned - np.nanmax([*rivals.values()], axis=0),
        f"Tuned rule, against the best single rival: {strongest}": tuned - rivals[strongest],
        "Tuned rule, against tuned cross-entropy": tuned - means("tuned", USUAL),
        "Plain rule, against tuned cross-entropy, single-label tasks": plain[single],
    }
    summary = [
        [
            title,
            f"{gap.mean():+.3f}",
            f"{(gap < -0.01).sum()} of {len(gap)}",
        ]
        for title, gap in gaps.items()
    ]
    _plot(
        names,
        {"rule tuned": tuned - means("tuned", USUAL), "plain rule": plain},
        images / "suite.png",
    )
    return "\n\n".join(
        [
            table(["Ours", "Mean gap", "Tasks more than 0.01 behind"], summary),
            "![Our gap to tuned cross-entropy on each task](images/suite.png)",
            table(
                ["With a tuned rule", *SHOWN[:-1], "The best other", SHOWN[-1], "Largest ±"],
                starmap(line, enumerate(names)),
            ),
            table(["Mean", "Tuned rule", "Plain rule", "Multi-label: tuned", "Plain"], averages),
        ]
    )


def _plot(names: list[str], gaps: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5), layout="constrained")
    ax, places = figure.subplots(), np.arange(len(names))
    for shift, (label, gap) in zip((-0.2, 0.2), gaps.items(), strict=True):
        ax.barh(places + shift, gap, 0.4, label=f"UtilityLoss, {label}")
    ax.axvline(0, color="black", linewidth=1)
    ax.set_yticks(places, names)
    ax.invert_yaxis()
    ax.set_xlabel("Test score minus that of cross-entropy with a tuned rule")
    ax.legend()
    figure.savefig(path, dpi=100)


BENCHMARK = Benchmark(jobs, run, report)
