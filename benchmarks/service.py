"""What the ledger adds to a call, through a real server on loopback."""

from __future__ import annotations

import http.client
import itertools
import json
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_eum as eum
from benchmarks import postgres, timing
from benchmarks.harness import Benchmark, Record, table

FEATURES, CLIENTS, REQUEST, SIZES = 30, 8, 100, (100_000, 1_000_000)
GOAL = eum.utilities.Constrained("recall", at_most={"positive_rate": 0.1})


def export(folder: Path) -> None:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    layers = [keras.Input((FEATURES,), name="features"), *hidden, keras.layers.Dense(1, "sigmoid")]
    omma = eum.layers.OMMA(GOAL)
    omma.decide(keras.Sequential(layers)(np.random.default_rng(0).normal(size=(2000, FEATURES))))
    eum.export_saved_model(keras.Sequential([*layers, omma]), folder)


@contextmanager
def server(folder: Path, database: str) -> Iterator[int]:
    port, program = postgres.free_port(), Path(sys.executable).with_name("keras-eum")
    process = subprocess.Popen([program, "serve", folder, f"--port={port}", "--database", database])
    try:
        while process.poll() is None:
            with suppress(ConnectionError):
                send(port, "/predict", bodies("/predict", 1, 1))
                break
            time.sleep(0.2)
        yield port
    finally:
        process.kill()
        process.wait()


def bodies(path: str, calls: int, rows: int) -> list[bytes]:
    """Made beforehand, since the clients share the server's cores. Ids are random, as at worst."""
    x = np.random.default_rng().normal(size=(rows, FEATURES)).round(3)
    inputs = json.dumps({"features": x.tolist()})

    def ids() -> str:
        return f'"ids": {json.dumps([uuid.uuid4().hex for _ in range(rows)])}, '

    return [f'{{{ids() * (path == "/decide")}"inputs": {inputs}}}'.encode() for _ in range(calls)]


def send(port: int, path: str, each: list[bytes]) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in each:
            connection.request("POST", path, body)
            answer = connection.getresponse()
            text = answer.read()
            assert answer.status == 200, text


def load(port: int, path: str, clients: int, calls: int, rows: int, rounds: int) -> Callable:
    ready = [[bodies(path, calls, rows) for _ in range(clients)] for _ in range(1 + rounds)]

    def one_round() -> None:
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(partial(send, port, path), ready.pop()))

    return one_round


def run(database: str, quick: bool) -> Record:
    singles, several, rounds = (2, 1, 1) if quick else (200, 5, 9)
    shapes = {"one": (1, singles, 1), "many": (CLIENTS, several, REQUEST)}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        export(folder / "export")
        cluster = stack.enter_context(postgres.cluster()) if database == "PostgreSQL" else None
        ports = {}
        for size in [1000] if quick else SIZES:
            url = cluster.new_database(f"rows_{size}") if cluster else f"sqlite:///{folder}/{size}"
            ports[size] = stack.enter_context(server(folder / "export", url))
            for _ in range(size // 1000):
                send(ports[size], "/decide", bodies("/decide", 1, 1000))
        cases = itertools.product(ports, shapes, ("/predict", "/decide"))
        rivals = {
            f"{size} {shape} {path}": load(ports[size], path, *shapes[shape], rounds)
            for size, shape, path in cases
        }
        took = timing.seconds(rivals, rounds)
    rows = {"one": singles, "many": CLIENTS * several * REQUEST}
    return {"sizes": list(ports), **{k: rows[k.split()[1]] / one for k, one in took.items()}}


def report(records: list[Record], images: Path) -> str:
    def line(record: Record, size: int) -> list[Any]:
        (a, b), (c, d) = (
            [record[f"{size} {shape} {path}"] for path in ("/predict", "/decide")]
            for shape in ("one", "many")
        )
        times = f"{1000 / a:.2f} ms", f"{a / b:.2f}"
        return [record["database"], f"{size:,}", *times, f"{c:,.0f}", f"{d / c:.2f}"]

    header = ["Database", "Rows in it", "One row: `/predict`", "`/decide` ÷ that"]
    header += [f"{CLIENTS} clients, {REQUEST} rows a call: `/predict`, rows a second"]
    lines = (line(record, size) for record in records for size in record["sizes"])
    return table([*header, "`/decide` ÷ that"], lines)


BENCHMARK = Benchmark(
    lambda quick: [{"database": one} for one in ("SQLite", "PostgreSQL")[: 1 if quick else 2]],
    run,
    report,
    timed=True,
)
