"""How often `confidence=0.95` misses and what it costs, beside MAPIE and beside no guarantee."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import keras_eum as eum
from benchmarks import streams
from benchmarks.harness import Benchmark, Record, table

CONFIDENCE, SPLITS = 0.95, 200
MAPIE_RISKS = {"positive_rate": "predicted_positive_fraction"}
OURS, PLAIN, MAPIE = "`confidence=0.95`", "No guarantee", ("MAPIE, defaults", "MAPIE, in sequence")


class Case(NamedTuple):
    dataset: str
    rows: int
    objective: str
    at_least: dict[str, float]
    at_most: dict[str, float]


CASES = [
    Case("adult", 4000, "precision", {"recall": 0.8}, {}),
    Case("adult", 4000, "recall", {"precision": 0.8}, {}),
    Case("adult", 4000, "recall", {"precision": 0.7}, {"positive_rate": 0.15}),
    Case("protein_homology", 15_000, "precision", {"recall": 0.8}, {}),
    Case("protein_homology", 15_000, "recall", {"precision": 0.8}, {}),
    Case("yeast", 900, "precision_micro", {"recall_micro": 0.8}, {}),
    Case("yeast", 900, "f1_macro", {"precision_micro": 0.6}, {}),
]


def jobs(quick: bool) -> list[Record]:
    return [{"case": case} for case in (CASES[2::3] if quick else CASES)]


def run(case: Case, quick: bool) -> Record:
    """The test rows are the population, so that a rule's true figures are known exactly."""
    pool = streams.load(case.dataset, quick)
    goal = eum.utilities.Constrained(case.objective, at_least=case.at_least, at_most=case.at_most)
    # Each draw is a row of its own, also where it repeats another.
    tune = partial(eum.decisions.tune_thresholds, goal, task=pool.task, groups=np.arange(case.rows))
    methods: dict[str, Any] = {OURS: tune, PLAIN: partial(tune, confidence=None)}
    if pool.task == "binary":  # on several labels, MAPIE bounds only a mean over rows
        grid = np.unique(np.quantile(pool.p_validation, 1 - np.geomspace(1e-3, 1, 300)))
        finer = {"list_predict_params": grid, "fwer_method": "fixed_sequence"}
        methods |= {
            m: partial(mapie_rule, case, o) for m, o in zip(MAPIE, ({}, finer), strict=True)
        }
    found: Record = {method: [] for method in methods}
    for seed in range(2 if quick else SPLITS):
        drawn = np.random.default_rng(seed).integers(len(pool.y), size=case.rows)
        for method, fit_rule in methods.items():
            try:
                decisions = fit_rule(pool.y[drawn], pool.p[drawn])(pool.p)
            except ValueError:  # it certifies no rule
                continue
            found[method].append(pool_figures(pool, case, np.asarray(decisions, bool)))
    return {"splits": seed + 1, "found": found}


def pool_figures(pool: streams.Stream, case: Case, decisions: np.ndarray) -> tuple[float, bool]:
    """The objective, and whether a bound is missed."""
    hits, flags, positives = (one.sum(axis=0) for one in (pool.y * decisions, decisions, pool.y))
    true = {
        "precision": hits.sum() / max(flags.sum(), 1),
        "recall": hits.sum() / positives.sum(),
        "positive_rate": decisions.mean(),
        "f1_macro": np.mean(2 * hits / np.maximum(flags + positives, 1)),
    }
    true |= {f"{name}_micro": true[name] for name in ("precision", "recall")}
    missed = [true[name] < bound for name, bound in case.at_least.items()]
    missed += [true[name] > bound for name, bound in case.at_most.items()]
    return true[case.objective], any(missed)


def mapie_rule(case: Case, options: Record, y: np.ndarray, p: np.ndarray) -> Any:
    from mapie.risk_control import BinaryClassificationController

    bounds = case.at_least | case.at_most
    controller = BinaryClassificationController(
        lambda scores: np.hstack([1 - scores, scores]),
        [MAPIE_RISKS.get(name, name) for name in bounds],
        list(bounds.values()),
        CONFIDENCE,
        best_predict_param_choice=case.objective,
        **options,
    )
    with warnings.catch_warnings(action="ignore"):
        controller.calibrate(p, y[:, 0].astype(int))
    return lambda scores: controller.predict(scores)[:, None]


def report(records: list[Record], images: Path) -> str:
    def line(record: Record) -> list[str]:
        def cell(found: list[Any]) -> str:
            if not found:
                return "–"
            values, missed = np.transpose(found)
            refused = record["splits"] - len(found)
            return f"{values.mean():.3f}, {missed.sum():.0f}" + f" ({refused} refused)" * (
                refused > 0
            )

        case = Case(*record["case"])
        bounds = [f"{name} ≥ {bound:g}" for name, bound in case.at_least.items()]
        bounds += [f"{name} ≤ {bound:g}" for name, bound in case.at_most.items()]
        cells = [cell(record["found"].get(method, [])) for method in (OURS, *MAPIE, PLAIN)]
        return [f"{case.dataset} ({case.rows:,})", ", ".join([case.objective, *bounds]), *cells]

    splits = records[0]["splits"]
    header = ["Data (rows drawn)", "Goal", OURS, *MAPIE, PLAIN]
    caption = f"Each cell has the mean objective, and how many of {splits} draws miss a bound."
    return f"{caption}\n\n{table(header, map(line, records))}"


BENCHMARK = Benchmark(jobs, run, report)
