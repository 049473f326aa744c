"""What a benchmark is, and the Markdown that it reports in."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Record = dict[str, Any]
RECORDS = Path(__file__).parent / "records"


@dataclass(frozen=True)
class Benchmark:
    """`run(**job, quick=)` measures one job. `report` gets each job joined with its result."""

    jobs: Callable[[bool], list[Record]]
    run: Callable[..., Record]
    report: Callable[[list[Record], Path], str]
    timed: bool = False  # runs alone, each job in a new process


def load(name: str) -> Benchmark:
    return importlib.import_module(f"benchmarks.{name}").BENCHMARK


def kept_records(name: str) -> list[Record]:
    kept = RECORDS / f"{name}.jsonl"
    return list(map(json.loads, kept.read_text().splitlines())) if kept.exists() else []


def run_job(name: str, job: Record, quick: bool, path: Path) -> None:
    result = load(name).run(**job, quick=quick)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({**job, **result}, default=float))
    partial.replace(path)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else str(value)

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines)


def values(records: list[Record], key: str, **where: Any) -> list[Any]:
    return [r[key] for r in records if key in r and all(r.get(k) == v for k, v in where.items())]


def distinct(records: list[Record], key: str) -> list[Any]:
    return list(dict.fromkeys(values(records, key)))


def spread(numbers: Sequence[float]) -> str:
    """The mean and, for several seeds, their standard deviation."""
    if len(numbers) < 2:
        return f"{numbers[0]:.3f}"
    return f"{np.mean(numbers):.3f} ± {np.std(numbers, ddof=1):.3f}"


def means_and_spread(samples: Iterable[Sequence[float]]) -> list[str]:
    """A cell for each mean over seeds, and a last one for the largest standard deviation."""
    samples = list(samples)
    deviations = [np.std(one, ddof=1) for one in samples if len(one) > 1]
    means = (f"{np.mean(one):.3f}" if len(one) else "–" for one in samples)
    return [*means, f"{max(deviations):.3f}" if deviations else "–"]


def lines_by_rule(records: list[Record], rules: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """For each dataset and method: the dataset, and the cells that follow its name."""
    for dataset in distinct(records, "dataset"):
        for method in distinct(records, "method"):
            scores = (values(records, rule, dataset=dataset, method=method) for rule in rules)
            yield dataset, [method, *means_and_spread(scores)]


def seeds(count: int, quick: bool) -> range:
    return range(1 if quick else count)
