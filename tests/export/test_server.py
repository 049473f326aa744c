"""The serving example, as a real server on loopback."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest

import keras_eum as eum
from tests import contended
from tests.support import ROOT, counts_in, stream

pytestmark = pytest.mark.slow

SERVING = ROOT / "examples" / "serving"
snapshots = runpy.run_path(str(SERVING / "snapshots.py"))


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


@contextmanager
def server(folder):
    """Ends with SIGKILL, so that nothing is saved on the way out."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        SERVING / "serve.py",
        folder,
        f"--port={port}",
        "--snapshot-seconds=0.2",
    ]
    variables = {
        **os.environ,
        "BENTOML_HOME": str(folder / "bentoml"),
        "TF_NUM_INTEROP_THREADS": "8",
    }
    process = subprocess.Popen(command, env=variables, start_new_session=True)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False
        ) as client:

            def ready():
                assert process.poll() is None
                try:
                    return client.get("/readyz").is_success
                except httpx.TransportError:
                    return False

            wait_until(ready)
            yield client
    finally:
        parent = psutil.Process(process.pid)
        for one in [parent, *parent.children(recursive=True)]:
            one.kill()
        process.wait()


def test_the_server_counts_every_row_and_resumes_after_a_kill(tmp_path):
    p, y = stream("binary", 2000)
    omma = eum.layers.OMMA("f1", num_labels=1)
    eum.export_saved_model(omma, tmp_path)

    def post(route, **inputs):
        return client.post(route, json={"inputs": inputs})

    def request(rows):
        answer = post("/decide", probabilities=p[rows].tolist()).raise_for_status().json()
        post("/feedback", labels=y[rows, None].tolist(), **answer).raise_for_status()

    with server(tmp_path) as client:
        assert client.post("/report").json()["recall"]["value"] is None
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(request, np.split(np.arange(2000), 40)))
        refused = post("/decide", probabilities=[[1.5]])
        assert refused.status_code == 400 and "between 0 and 1" in refused.text
        assert post("/decide", wrong=[[0.5]]).status_code == 400
        assert post("/decide", probabilities=[]).json()["decisions"] == []
        report = client.post("/report").json()
        state = np.array(client.post("/state").json()["state"])
        assert counts_in(state, 1).sum((1, 2)).tolist() == [2000, 0]
        wait_until(lambda: np.array_equal(snapshots["read"](tmp_path / "omma_state.npy"), state))

    omma.set_state(state)
    assert report["rows"] == 2000 and report["f1"] == pytest.approx(omma.report()["f1"])
    with server(tmp_path) as client:
        np.testing.assert_array_equal(client.post("/state").json()["state"], state)
        np.testing.assert_array_equal(
            post("/decide", probabilities=p.tolist()).json()["decisions"], omma.decide(p)
        )


KILLED_WHILE_WRITING = """
import os, signal, sys, numpy, snapshots
def save_half(file, state):
    file.write(b"half of a file")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
numpy.save = save_half
snapshots.write(sys.argv[1], numpy.ones(9))
"""


def test_a_kill_during_a_snapshot_leaves_the_previous_one(tmp_path):
    path = tmp_path / "state.npy"
    snapshots["write"](path, np.arange(9.0))
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, path], cwd=SERVING)
    assert killed.returncode == -signal.SIGKILL
    np.testing.assert_array_equal(snapshots["read"](path), np.arange(9.0))


def test_refused_requests_cost_no_row_and_a_new_export_starts_afresh(tmp_path):
    def post(route, status, **inputs):
        body = json.dumps({"inputs": {name: rows.tolist() for name, rows in inputs.items()}})
        headers = {"content-type": "application/json"}

        def send():
            assert client.post(route, content=body, headers=headers).status_code == status

        return send

    def state():
        return client.post("/state").json()["state"]

    # Forgetting takes the slow loop, so that requests wait for the lock.
    contended.export(tmp_path, half_life=1e15)
    with server(tmp_path) as client:
        bad = [post("/feedback", 400, **request) for request in contended.BAD_FEEDBACK]
        calls = contended.beside(post("/decide", 200, features=contended.P[:5000]), bad, calls=4)
        last = state()
        assert contended.counted(last) == calls * 5000
        wait_until(lambda: np.array_equal(snapshots["read"](tmp_path / "omma_state.npy"), last))

    contended.export(tmp_path, half_life=1e15)
    with server(tmp_path) as client:
        assert contended.counted(state()) == 0
    (aside,) = tmp_path.glob("omma_state.*.npy")
    np.testing.assert_array_equal(np.load(aside), last)


def test_a_snapshot_that_names_no_export_is_resumed_unless_the_export_is_newer(tmp_path):
    (tmp_path / "variables").mkdir()
    for name in ("saved_model.pb", "variables/variables.index"):
        (tmp_path / name).write_text("an export")
    np.save(path := tmp_path / "state.npy", np.arange(9.0))
    np.testing.assert_array_equal(snapshots["resume"](path, tmp_path), np.arange(9.0))
    os.utime(path, (0, 0))
    assert snapshots["resume"](path, tmp_path) is None
