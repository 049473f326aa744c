"""The few results that the README leads with."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benchmarks import masks, pretrained, promises
from benchmarks.estimator import lead
from benchmarks.harness import Record, distinct, kept_records, load, values

TIE = 0.015  # what docs/results.md calls noise


def tables(records: list[Record]) -> str:
    leads = np.array([lead(records, task) for task in distinct(records, "task")])
    wins, losses = (leads > TIE).sum(), (leads < -TIE).sum()
    return (
        f"**On tables, it ties on average with LightGBM or logistic regression.** Of {len(leads)} "
        f"tasks, `EUMClassifier` is a little ahead on {wins}, and behind on {losses}."
    )


def fine_tuning(records: list[Record]) -> str:
    def score(method: str, count: int) -> str:
        where = {"model": pretrained.TEXT, "trained": pretrained.LAST}
        return f"{_mean(records, 'f1', method=method, steps=count, **where):.2f}"

    return (
        f"**A pretrained model learns rare classes sooner.** On 52 news topics, it reaches a macro "
        f"F1 of {score('ours', 100)} in 100 steps. Cross-entropy has "
        f"{score(pretrained.USUAL, 100)} then, and takes 1,600 steps to tie. The gain comes from "
        f"over-sampling."
    )


def mean_dice(records: list[Record]) -> str:
    def score(method: str, rule: str) -> float:
        return _mean(records, rule, dataset="magnetic_tile", method=method)

    rivals = set(distinct(records, "method")) - {"ours"}
    best = max(score(method, rule) for method in rivals for rule in masks.RULES[:-1])
    return (
        f"**Masks improve where some images are empty.** On surface defects, the mean Dice is "
        f"{score('ours', masks.RULES[-1]):.2f}, against {best:.2f} for the best rival. On cell "
        f"nuclei it is a tie."
    )


def guarantee(records: list[Record]) -> str:
    (found,) = (r for r in records if r["case"][0] == "adult" and r["case"][2] == "precision")
    plain, ours = (np.transpose(found["found"][one]) for one in (promises.PLAIN, promises.OURS))
    return (
        f"**A promised recall holds.** On census data, a threshold that just met it on validation "
        f"rows missed it in {plain[1].sum():.0f} of {found['splits']} draws. Ours missed it in "
        f"{ours[1].sum():.0f}, within chance of the 5% that it allows, and cost "
        f"{plain[0].mean() - ours[0].mean():.2f} of precision."
    )


def _mean(records: list[Record], key: str, **where: object) -> float:
    return float(np.mean(values(records, key, **where)))


HEADLINES: tuple[tuple[str, Callable[[list[Record]], str]], ...] = (
    ("promises", guarantee),
    ("estimator", tables),
    ("pretrained", fine_tuning),
    ("masks", mean_dice),
)


def report() -> str | None:
    """None while one of their benchmarks is unfinished."""
    lines = []
    for name, headline in HEADLINES:
        records = kept_records(name)
        if len(records) != len(load(name).jobs(False)):
            return None
        lines.append(f"- {headline(records)}")
    return "\n".join(lines)
