"""A recall floor for each sex, and flights by their seats, each beside one shared threshold."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

import keras_eum as eum
from benchmarks import datasets, flights, rivals, streams
from benchmarks.harness import Benchmark, Record, means_and_spread, seeds, table, values
from keras_eum.decisions import tune_thresholds
from keras_eum.utilities import Constrained, Weighted

DELAY, FLOOR, CAP = 500, 0.8, {"positive_rate": 0.1}
EACH_SEX = Constrained(
    "precision", at_least=[(Weighted("recall", by=sex), FLOOR) for sex in ("women", "men")]
)
SEATS = Constrained(Weighted("recall", by="seats"), at_most=CAP)
SHOWN = {
    "Adult": ("recall_by_women", "recall_by_men", "precision"),
    "Flights": ("recall_by_seats", "recall", "positive_rate"),
}
PAIRS = {
    "Frozen": ("One threshold", "With context"),
    "OMMA": ("OMMA, no context", "OMMA, with context"),
}


def jobs(quick: bool) -> list[Record]:
    adult = [{"name": "Adult", "seed": seed} for seed in seeds(5, quick)]
    return adult if quick else [*adult, {"name": "Flights", "seed": 0}]


def run(name: str, seed: int, quick: bool) -> Record:
    rows, known, context = adult(seed, quick) if name == "Adult" else flights_by_seats(quick)
    goal = EACH_SEX if name == "Adult" else SEATS
    plain = Constrained("precision", at_least={"recall": FLOOR})
    plain = plain if name == "Adult" else Constrained("recall", at_most=CAP)
    validation = rows.y_validation, rows.p_validation

    def online(goal: Any, known: Any, context: Any) -> np.ndarray:
        omma = eum.layers.OMMA(goal)
        omma.replay(*validation[::-1], context=known)
        omma.restart_count()
        return streams.with_feedback(omma, rows, DELAY, context=context)

    def frozen(confidence: float | None = None) -> Any:
        rule = tune_thresholds(goal, *validation, context=known, confidence=confidence)
        return rule({"probabilities": rows.p, **context})

    decisions = {
        "One threshold": tune_thresholds(plain, *validation, confidence=None)(rows.p),
        "With context": frozen(),
        "With context, `confidence=0.95`": frozen(confidence=0.95) if name == "Adult" else None,
        "OMMA, no context": online(plain, None, None) if name == "Flights" else None,
        "OMMA, with context": online(goal, known, context),
    }
    found = {}
    for method, decided in decisions.items():
        if decided is not None:
            shown = eum.report(goal, rows.y, decided, context=context)
            found[method] = [shown[key]["value"] for key in SHOWN[name]]
    return {"found": found}


def adult(seed: int, quick: bool) -> tuple[streams.Stream, Any, Any]:
    """Boosted trees, with a third of the training rows to calibrate and tune."""
    _, y, is_test = datasets.read("adult")
    x, rng = rivals.prepared(datasets.raw_adult()[: len(y)]), np.random.default_rng(seed)
    validation, *train = np.array_split(rng.permutation(np.flatnonzero(~is_test)), 3)
    test = rng.permutation(np.flatnonzero(is_test))[: 1000 if quick else None]
    rows = streams.of_boosted_trees(x, y[:, None], np.concatenate(train), validation, test)
    women = (x["sex"].str.strip() == "Female").to_numpy()
    return rows, *({"women": women[own], "men": ~women[own]} for own in (validation, test))


def flights_by_seats(quick: bool) -> tuple[streams.Stream, Any, Any]:
    """A flight without a known aircraft gets the usual seats of its carrier and route."""
    table = flights.read(quick)
    train, *later = flights.parts(table)
    route = ["carrier", "origin", "dest"]
    usual = table.iloc[train].groupby(route)["seats"].median().rename("usual")
    seats = table["seats"].fillna(table.join(usual, on=route)["usual"]).fillna(usual.median())
    return streams.load("flights", quick), *({"seats": seats.to_numpy()[own]} for own in later)


def report(records: list[Record], images: Path) -> str:
    runs = values(records, "found", name="Adult")
    lines = ([one, *means_and_spread(np.transpose([run[one] for run in runs]))] for one in runs[0])
    tables = [table(["Adult", *SHOWN["Adult"], "Largest ±"], lines)]
    for found in values(records, "found", name="Flights"):
        header = ["Flights, with context", "recall_by_seats", "÷ that without context"]
        header += ["recall ÷ that without", "positive_rate"]
        pairs = {rule: np.array([found[one] for one in pair]) for rule, pair in PAIRS.items()}
        rows = (
            [rule, ours[0], *(f"{one:.2f}" for one in (ours / plain)[:2]), ours[2]]
            for rule, (plain, ours) in pairs.items()
        )
        tables.append(table(header, rows))
    return "\n\n".join(tables)


BENCHMARK = Benchmark(jobs, run, report)
