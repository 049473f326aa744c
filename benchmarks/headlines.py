"""The few results that the README and the first page of results lead with."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benchmarks import masks, pretrained, promises, segmenting, steps, suite
from benchmarks.estimator import lead
from benchmarks.harness import Record, distinct, kept_records, load, values

TIE = 0.015  # what docs/results.md calls noise


def own_gain(records: list[Record]) -> str:
    def gains(of: str, over: str) -> dict[str, float]:
        return {
            n: _mean(records, "tuned", name=n, method=of)
            - _mean(records, "tuned", name=n, method=over)
            for n in suite.TASKS
        }

    whole = gains("ours", suite.USUAL)
    sampler, own = gains(suite.SAMPLED, suite.USUAL), gains("ours", suite.SAMPLED)
    best = max(whole, key=whole.__getitem__)
    return (
        f"**The loss and the sampler help where the rare class has many rows.** Against tuned "
        f"cross-entropy, on the same network, the pair {_tally(whole)} The mean gain is "
        f"{np.mean([*whole.values()]):+.3f}. Of the largest, the sampler gives "
        f"{sampler[best]:+.3f} and the loss {own[best]:+.3f}. Over plain over-sampling, the mean "
        f"gain is only {np.mean([*gains('ours', 'over-sampling').values()]):+.3f}."
    )


def fine_tuning(records: list[Record]) -> str:
    def score(method: str, count: int) -> str:
        where = {"model": pretrained.TEXT, "trained": pretrained.LAST}
        return f"{_mean(records, 'f1', method=method, steps=count, **where):.3f}"

    return (
        f"**A pretrained model learns rare classes in far fewer steps.** On 52 news topics, MiniLM "
        f"reaches a macro F1 of {score('ours', 100)} in 100 steps. Tuned cross-entropy has "
        f"{score(pretrained.USUAL, 100)} then, and {score(pretrained.USUAL, 1600)} after 1,600. "
        f"Over-sampling with our sampler does as well: {score('over-sampling', 100)}."
    )


def mean_dice(records: list[Record]) -> str:
    def score(method: str, rule: str) -> float:
        return _mean(records, rule, dataset="magnetic_tile", method=method)

    tuned, *_, own = masks.RULES
    rivals = set(distinct(records, "method")) - {"ours"}
    best = max(score(method, rule) for method in rivals for rule in masks.RULES[:-1])
    return (
        f"**Training for each image's Dice helps where some images are empty.** On tiles with "
        f"surface defects, the mean Dice is {score('ours', own):.3f}, against "
        f"{score(segmenting.POOLED, tuned):.3f} for Dice plus cross-entropy with a tuned "
        f"threshold, and {best:.3f} for the best rival. On cell nuclei it is a tie."
    )


def convergence(records: list[Record]) -> str:
    def margin(network: str, count: int) -> str:
        ours, usual = (
            _mean(records, "f1", network=network, steps=count, method=method)
            for method in ("ours", suite.USUAL)
        )
        return f"{ours - usual:+.3f}"

    few, many = suite.TASKS["Covtype aspen, F1"][-1], max(steps.STEPS)
    return (
        f"**Much of that is faster convergence.** The Covtype aspen margin is "
        f"{margin(steps.PLAIN, few)} at {few:,} steps, and {margin(steps.BINNED, many)} with a "
        f"better network and {many:,} steps."
    )


def rivals(records: list[Record]) -> str:
    leads = {task: lead(records, task) for task in distinct(records, "task")}
    return (
        f"**On tables, networks averaged with trees beat the trees, narrowly.** Against the better "
        f"of two tuned rivals, `EUMClassifier` gains {np.mean([*leads.values()]):+.3f} F1 on "
        f"average. It {_tally(leads)}"
    )


def guarantee(records: list[Record]) -> str:
    (found,) = (r for r in records if r["case"][0] == "adult" and r["case"][2] == "precision")
    plain, ours = (np.transpose(found["found"][one]) for one in (promises.PLAIN, promises.OURS))
    return (
        f"**A hand-tuned floor fails on new rows about half the time.** On Adult, a recall of "
        f"{found['case'][3]['recall']} was missed in {plain[1].sum():.0f} of {found['splits']} "
        f"draws, and with our default margin in {ours[1].sum():.0f}. That cost precision: "
        f"{ours[0].mean():.3f} against {plain[0].mean():.3f}."
    )


def streams(records: list[Record]) -> str:
    (found,) = (r for r in records if (r["name"], r["bounded"]) == ("flights", "positive_rate"))
    frozen, ours = (found[method][1] for method in ("Frozen threshold", "OMMA, warm"))
    return (
        f"**A frozen threshold drifts.** Tuned to flag {found['bound']:.0%} of April's flights, it "
        f"flags {frozen:.1%} over the rest of the year, and OMMA {ours:.1%}. On a steady stream "
        "the two about tie."
    )


def _mean(records: list[Record], key: str, **where: object) -> float:
    return float(np.mean(values(records, key, **where)))


def _tally(leads: dict[str, float]) -> str:
    ranked = sorted(leads, key=lambda task: -abs(leads[task]))
    wins, losses = (
        [f"{task} ({leads[task]:+.3f})" for task in ranked if sign * leads[task] > TIE]
        for sign in (1, -1)
    )
    return (
        f"wins on {'; '.join(wins) or 'no task'}. It loses on {'; '.join(losses) or 'no task'}, "
        f"and is within {TIE} on the other {len(leads) - len(wins) - len(losses)} tasks."
    )


HEADLINES: tuple[tuple[str, Callable[[list[Record]], str]], ...] = (
    ("pretrained", fine_tuning),
    ("masks", mean_dice),
    ("suite", own_gain),
    ("steps", convergence),
    ("estimator", rivals),
    ("promises", guarantee),
    ("bounds", streams),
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
