"""Runs benchmarks, and writes their tables into docs/results/. Finished jobs are kept."""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import multiprocessing
import os
import re
from contextlib import AbstractContextManager, nullcontext
from multiprocessing.pool import Pool
from pathlib import Path

from tqdm import tqdm

from benchmarks.harness import RECORDS, Record, kept_records, load, run_job

ROOT = Path(__file__).parents[1]
NAMES = (
    "covtype",
    "steps",
    "table1",
    "suite",
    "floor",
    "masks",
    "tags",
    "mask_floors",
    "estimator",
    "promises",
    "leaks",
    "coverage",
    "bounds",
    "budget",
    "context",
    "wrong_scores",
    "poster",
    "production",
    "calibration",
    "ascent",
    "scaling",
    "training_cost",
    "mask_cost",
    "omma_cost",
    "groups",
    "service",
    "repeats",
)
# These need KerasHub, and so an environment of their own.
HUB_NAMES = ("pretrained", "fine_tuning")
THREAD_LIMITS = (
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)


@functools.cache
def shared_pool(workers: int) -> Pool:
    # TensorFlow keeps old graphs, and a process slows as they pile up.
    return multiprocessing.get_context("spawn").Pool(workers, maxtasksperchild=40)


def pool_for(timed: bool, workers: int) -> AbstractContextManager[Pool]:
    """A timed job gets a new process, and the machine."""
    for variable in THREAD_LIMITS:
        if timed:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = "1"
    if not timed:
        return nullcontext(shared_pool(workers))
    return multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)


def measure(name: str, folder: Path, quick: bool, workers: int, kept: Path | None) -> list[Record]:
    """`kept` gets the finished jobs, also if the run is interrupted."""
    benchmark = load(name)
    jobs = {path_of(folder / name, job): job for job in benchmark.jobs(quick)}
    todo = [(name, job, quick, path) for path, job in jobs.items() if not path.exists()]
    try:
        with pool_for(benchmark.timed and not quick, workers) as pool:
            running = [pool.apply_async(run_job, arguments) for arguments in todo]
            for job in tqdm(running, name, total=len(jobs), initial=len(jobs) - len(todo)):
                job.get()
    finally:
        if kept:
            kept.parent.mkdir(exist_ok=True)
            kept.write_text("".join(f"{path.read_text()}\n" for path in jobs if path.exists()))
    return [json.loads(path.read_text()) for path in jobs]


def path_of(folder: Path, job: Record) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{hashlib.sha256(json.dumps(job).encode()).hexdigest()[:16]}.json"


def reuse(name: str, folder: Path) -> None:
    keys = load(name).jobs(False)[0]
    for record in kept_records(name):
        path_of(folder / name, {key: record[key] for key in keys}).write_text(json.dumps(record))


def publish(name: str, report: str) -> None:
    """Rewrites the block of that name, on each page that has one."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    block = f"{start}\n{report}\n{end}"
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        page.write_text(re.sub(f"(?s){start}.*?{end}", lambda _: block, page.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = ", ".join(NAMES + HUB_NAMES)
    parser.add_argument(
        "names", nargs="*", help=f"any of {known}; all but the last two unless given"
    )
    default = Path(os.environ.get("KERAS_EUM_DATA", "../shared")) / "data"
    parser.add_argument("--data", type=Path, default=default, help="the folder of .npz files")
    parser.add_argument(
        "--quick", action="store_true", help="a small run that leaves the docs alone"
    )
    parser.add_argument(
        "--holdout", action="store_true", help="for tuning: score on held-out training rows"
    )
    parser.add_argument(
        "--runs", type=Path, default=ROOT / "benchmarks" / "runs", help="where jobs are kept"
    )
    parser.add_argument(
        "--reuse", action="store_true", help="count the jobs in benchmarks/records as finished"
    )
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*NAMES, *HUB_NAMES}:
        parser.error(f"no benchmark is called {', '.join(unknown)}. Choose from {known}.")
    mode = "quick" if arguments.quick else "full"
    source = hashlib.sha256(str(arguments.data.resolve()).encode()).hexdigest()[:8]
    folder = arguments.runs / f"{mode}{'-holdout' * arguments.holdout}-{source}"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["BENCHMARK_DATA"], os.environ["BENCHMARK_RUNS"] = str(arguments.data), str(folder)
    os.environ["BENCHMARK_HOLDOUT"] = "1" * arguments.holdout
    for_docs = not (arguments.quick or arguments.holdout)
    images = ROOT / "docs" / "results" / "images" if for_docs else folder
    images.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NAMES:
        kept = RECORDS / f"{name}.jsonl" if for_docs else None
        if kept and arguments.reuse:
            reuse(name, folder)
        records = measure(name, folder, arguments.quick, arguments.workers, kept)
        report = load(name).report(records, images)
        print(f"\n## {name}\n\n{report}\n")
        if for_docs:
            publish(name, report)
    if for_docs:
        from benchmarks import headlines  # imports TensorFlow, which `--help` need not wait for

        if summary := headlines.report():
            publish("headlines", summary)


if __name__ == "__main__":
    main()
