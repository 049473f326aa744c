"""Two real servers on loopback, which are killed while clients retry and repeat."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from scipy import special

from benchmarks.postgres import free_port
from tests.online.cases import scores_and_labels
from tests.service.cases import capped, replayed, select
from tests.support import assert_same_course, cells, counts_in, wait_until

pytestmark = pytest.mark.slow
P, Y = scores_and_labels(200_000)
LOGITS, CLIENTS, TOKEN = special.logit(P.clip(1e-6, 0.999)), 4, "sesame"


class Replica:
    def __init__(self, export, database):
        port, program = free_port(), Path(sys.executable).with_name("keras-eum")
        self._command = [program, "serve", export, f"--port={port}", f"--database={database}"]
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False
        )
        self.start()

    def start(self):
        variables = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
        self.process = subprocess.Popen(self._command, env=variables | {"KERAS_EUM_TOKEN": TOKEN})

    def kill(self):
        self.process.kill()
        self.process.wait()

    def is_ready(self):
        assert self.process.poll() is None
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success


def test_every_acknowledged_row_counts_once(with_cap, database, request, capfd):
    replicas, answers, labels, done = [Replica(with_cap, database) for _ in range(2)], {}, {}, []
    request.addfinalizer(lambda: [one.kill() for one in replicas])

    def send(rng, path, **body):
        """Sometimes gives up waiting, and sometimes delivers twice."""
        found, deadline = [], time.monotonic() + 300
        while len(found) < 1 + (rng.random() < 0.2):
            assert time.monotonic() < deadline
            with suppress(httpx.TransportError):
                timeout = 0.002 if rng.random() < 0.1 else 60
                answer = replicas[rng.integers(2)].http.post(path, json=body, timeout=timeout)
                assert answer.status_code in (200, 503), answer.text
                found += [answer.json()] if answer.is_success else []
            time.sleep(0.01)
        return found

    def client(seed):
        rng, rest, waiting = np.random.default_rng(seed), np.arange(seed, len(P), CLIENTS), []
        while not done:
            ids, rest = np.split(rest, [rng.choice([1, 20])])
            inputs = {"logit": LOGITS[ids].tolist()}
            first, *again = send(rng, "/decide", ids=ids.tolist(), inputs=inputs)
            assert all(one == first for one in again)
            answers.update(zip(ids.tolist(), np.ravel(first["decisions"]), strict=True))
            waiting += ids.tolist()
            due = [waiting.pop(rng.integers(len(waiting))) for _ in range(len(waiting) // 4)]
            send(rng, "/feedback", ids=due, labels=Y[due].tolist())
            labels.update(zip(due, Y[due], strict=True))
            time.sleep(0.05)

    def goes_on(rows):
        target = len(answers) + rows
        wait_until(lambda: len(answers) > target or any(one.done() for one in clients))

    wait_until(lambda: all(one.is_ready() for one in replicas))
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        try:
            goes_on(300)
            if database.startswith("postgresql"):
                cluster = request.getfixturevalue("cluster")
                cluster.crash()
                cluster.start()
            for replica, rows in zip(
                replicas, np.random.default_rng(0).integers(200, 400, 2), strict=True
            ):
                goes_on(rows)
                replica.kill()
            replicas[0].start()
            wait_until(replicas[0].is_ready)
            goes_on(300)
        finally:
            done.append(True)
    for one in clients:
        one.result()

    rows = select(database, "SELECT id, record FROM eum_decisions ORDER BY number")
    stored = {int(one): json.loads(record)["decisions"][0] for one, record in rows}
    assert stored == answers and len(rows) > 1000
    assert (np.cumsum(list(stored.values())) <= 0.1 * np.arange(1, len(rows) + 1) + 5).all()
    state = replayed(omma := capped(), database)
    assert_same_course(state, omma.get_state())
    truth = np.array([[label, answers[one]] for one, label in labels.items()], int).T
    np.testing.assert_allclose(counts_in(state, 1)[0, :, 0], cells(*truth).sum(1))
    refused = {"ids": ["private"], "inputs": {"logit": [None]}}
    assert replicas[0].http.post("/decide", json=refused, timeout=60).status_code == 400
    log = capfd.readouterr().err
    assert "Serving" in log and "private" not in log and "holds NaN" not in log
    report = replicas[0].http.get("/report", timeout=60).json()
    assert (report["rows"], report["awaiting_labels"]) == (len(answers), len(answers) - len(labels))
