"""Real worker processes, on loopback."""

import json
import os
import re
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest

from tests.replicated import CASES, assert_same, on_one_device
from tests.support import ROOT, environment, run_python

pytestmark = pytest.mark.slow

LAUNCH = ROOT / "examples" / "distributed" / "launch.py"


def test_two_workers_equal_one_device(tmp_path):
    run_python(LAUNCH, "--restarts=0", f"--script={ROOT / 'tests' / 'replicated.py'}", tmp_path)
    workers = [json.loads((tmp_path / f"{index}.json").read_text()) for index in (0, 1)]
    for name in CASES:
        for results in workers:
            assert_same(results[name], on_one_device(name))
    rows = np.array([results["rows"] for results in workers])
    assert sorted(rows.ravel()) == list(range(64))
    assert set((rows % 2).sum(-1).ravel()) <= {3, 4, 5}


def test_a_job_that_loses_a_worker_resumes(tmp_path):
    command = [sys.executable, "-u", LAUNCH, f"--output={tmp_path}", "--epochs=12", "--rows=4000"]
    epochs, pids = [], []
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment(PYTHONUNBUFFERED="1"), **options) as job:
        try:
            for line in job.stdout:
                pids += re.findall(r"process id (\d+)", line)
                if started := re.match(r"Epoch (\d+)/", line):
                    epochs.append((len(pids) // 2, int(started[1])))
                    if epochs[-1] == (1, 4):
                        os.kill(int(pids[1]), signal.SIGKILL)
            assert job.wait() == 0
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
    resumed = [epoch for attempt, epoch in epochs if attempt == 2]
    assert resumed[0] >= 3 and resumed[-1] == 12
    first, second = (keras.saving.load_model(tmp_path / f"worker_{i}.keras") for i in (0, 1))
    np.testing.assert_equal(first.get_weights(), second.get_weights())
