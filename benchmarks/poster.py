"""The OMMA poster's table of methods by metrics, on our streams."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path

import numpy as np

import keras_eum as eum
from benchmarks import streams
from benchmarks.harness import Benchmark, Record, distinct, table, values
from keras_eum.baselines import OFO, Greedy, OnlineFrankWolfe

# The utility and the budget. On multi-label streams the means are macro averages.
METRICS = {
    "Micro F1": ("f1_micro", None),
    "Macro F1": ("f1_macro", None),
    "F1@3": ("f1_macro", 3),
    "Recall@3": ("recall_macro", 3),
    "Precision@3": ("precision_macro", 3),
    "G-mean": ("g_mean", None),
    "H-mean": ("h_mean", None),
    "Q-mean": ("q_mean", None),
}
PLAIN, OFFLINE, UNLABELLED = "Top-k or 0.5", "Tuned offline", ", no labels"
ONLINE = {
    "OFO": OFO,
    "Greedy": Greedy,
    "Online FW": OnlineFrankWolfe,
    "OMMA": partial(eum.layers.OMMA, calibrate=False),
}


def jobs(quick: bool) -> list[Record]:
    names = ["yeast"] if quick else (*streams.MULTICLASS, *streams.MULTILABEL)
    return [
        {"stream": name, "metric": metric}
        for metric in list(METRICS)[: 3 if quick else None]
        for name in names
    ]


def run(stream: str, metric: str, quick: bool) -> Record:
    warnings.filterwarnings("ignore", ".*easily gamed")
    rows, (utility, top_k) = streams.load(stream, quick), METRICS[metric]
    if utility.endswith("mean") and rows.task == "multilabel":
        utility += "_macro"
    budget = top_k or (1 if rows.task == "multiclass" else None)
    ranks = np.argsort(np.argsort(-rows.p, axis=1, kind="stable"), axis=1)
    decisions = {PLAIN: rows.p >= 0.5 if budget is None else ranks < budget}
    known = utility, rows.y_validation, rows.p_validation
    if top_k:
        decisions[OFFLINE] = eum.decisions.frank_wolfe(*known, task=rows.task, top_k=top_k)(rows.p)
    else:
        decisions[OFFLINE] = eum.decisions.tune_thresholds(*known, task=rows.task)(rows.p)
    applies = {"OFO": utility.startswith("f1") and not budget, "Greedy": utility.endswith("macro")}
    for name, kind in ONLINE.items():
        if applies.get(name, True):
            layer = kind(utility, task=rows.task, top_k=top_k)
            decisions[name] = layer.replay(rows.p, rows.y)
            if name != "OFO":
                layer.reset_state()
                decisions[name + UNLABELLED] = layer.decide(rows.p)
    return {"scores": {name: 100 * rows.score(utility, d) for name, d in decisions.items()}}


def report(records: list[Record], images: Path) -> str:
    methods = [
        PLAIN,
        "OFO",
        *(name + suffix for name in list(ONLINE)[1:] for suffix in ("", UNLABELLED)),
        OFFLINE,
    ]
    cells = values(records, "scores")
    online = [{name: score for name, score in cell.items() if name != OFFLINE} for cell in cells]
    labelled = [
        {name: score for name, score in cell.items() if UNLABELLED not in name} for cell in online
    ]

    def near(group: list[dict[str, float]], *ours: str) -> str:
        close = [max(cell[name] for name in ours) >= max(cell.values()) - 0.5 for cell in group]
        return f"{sum(close)} of {len(group)}"

    gaps = np.array([cell["OMMA"] - cell[OFFLINE] for cell in cells])
    summary = [
        ["OMMA with labels, within 0.5 of the best online method", near(online, "OMMA")],
        [
            "OMMA with labels, within 0.5 of the best online method with labels",
            near(labelled, "OMMA"),
        ],
        [
            "The better of OMMA's two forms, within 0.5 of the best online method",
            near(online, "OMMA", "OMMA" + UNLABELLED),
        ],
        [
            "OMMA with labels against the offline rule: wins, ties within 0.5, losses",
            f"{(gaps > 0.5).sum()}, {(abs(gaps) <= 0.5).sum()}, {(gaps < -0.5).sum()}",
        ],
    ]
    metrics = distinct(records, "metric")

    def mean(method: str, metric: str) -> str:
        own = values(records, "scores", metric=metric)
        is_in_all = all(method in cell for cell in own)
        return f"{np.mean([cell[method] for cell in own]):.1f}" if is_in_all else "–"

    rows = [[method, *(mean(method, metric) for metric in metrics)] for method in methods]
    means = table(
        ["Mean over the streams", *metrics], [row for row in rows if set(row[1:]) != {"–"}]
    )
    return f"{table(['Summary', 'Cells'], summary)}\n\n{means}"


BENCHMARK = Benchmark(jobs, run, report)
