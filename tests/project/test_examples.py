import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import suppress

import httpx
import numpy as np
import pytest
from sklearn.datasets import make_classification

from benchmarks.postgres import free_port
from tests.support import ROOT, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example from an empty folder, and returns the figures that `pattern` finds."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run(name, *arguments, pattern=r": +(-?\d+\.\d{3})$"):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        run.lines = [line for line in capsys.readouterr().out.splitlines() if "/step" not in line]
        return [float(found[1]) for line in run.lines if (found := re.search(pattern, line))]

    return run


def test_quickstart(run, tmp_path):
    certified, online = run("quickstart.py", pattern=r"^recall +(\S+)")
    assert certified > 0.8 and online == pytest.approx(0.8, abs=0.02)
    assert (tmp_path / "saved_models" / "quickstart" / "saved_model.pb").exists()


def report_from(command):
    port, reports = free_port(), []
    server = subprocess.Popen([*shlex.split(command), f"--port={port}"])

    def has_answered():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            reports.append(httpx.get(f"http://127.0.0.1:{port}/report", trust_env=False).json())
        return reports

    try:
        wait_until(has_answered)
    finally:
        server.kill()
        server.wait()
    return reports[0]


def test_the_demo(run, tmp_path):
    (tmp_path / "saved_models").mkdir()
    (earlier := tmp_path / "saved_models" / "flights.sqlite").touch()  # as a failed start leaves it
    certified, _, online = run("flights.py", "--every=10", pattern=r"^recall +(\S+)")
    assert certified > 0.7 and online == pytest.approx(0.7, abs=0.04)
    assert (tmp_path / "saved_models" / "flights" / "stream.png").exists()
    (command,) = (line for line in run.lines if "keras-eum" in line)
    assert report_from(command)["recall"]["at_least"] == 0.7 and not earlier.stat().st_size


def adult_lines(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        job, hours = rng.choice(["Sales", "Craft-repair", "?"]), rng.integers(20, 60)
        income = ">50K." if job == "Sales" and hours > 35 else "<=50K"
        person = f"39, Private, 7751, HS-grad, 9, Divorced, {job}, Wife, White, Female"
        yield f"{person}, 0, 0, {hours}, Peru, {income}"


def test_adult_csv(run, tmp_path):
    (tmp_path / "adult.csv").write_text("\n".join(["|1x3 Cross validator", *adult_lines(1500), ""]))
    assert run("adult_csv.py", "adult.csv", "--epochs=15")[0] > 0.85


def test_adult_csv_as_a_spreadsheet_saves_it(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "adult_csv.py"))
    read, lines, path = example["read_adult"], list(adult_lines(9)), tmp_path / "adult.csv"
    path.write_text("\n".join(lines))
    expected = read(path)
    saved = "\r\n".join([", ".join([*example["COLUMNS"], "income"]), "", *lines]).replace(", ", ";")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(saved.encode(encoding))
        np.testing.assert_equal(read(path), expected)
    path.write_text("\n".join([*lines, lines[0].replace("39", "?")]))
    with pytest.raises(SystemExit, match="line 10"):
        read(path)


def test_recall_floor(run):
    x, y = make_classification(12_000, 6, weights=[0.95], flip_y=0, class_sep=1.5, random_state=0)
    np.savez("rare.npz", x=x, y=y)
    precision, recall = run("recall_floor.py", "--data=rare.npz", "--epochs=4")
    assert precision > 0.15 and recall >= 0.9


def test_tagging(run):
    most_probable, omma = run("tagging.py", "--rows=5000")
    assert omma > most_probable > 0.2


def test_segmentation(run, tmp_path):
    (dice,) = run("segmentation.py", "--images=400", "--epochs=4", pattern=r"^dice_samples +(\S+)")
    assert dice > 0.7 and (tmp_path / "saved_models" / "segmentation" / "decisions.png").exists()


def test_cost_matrix(run):
    usual, ours = run("cost_matrix.py", "--rows=6000")
    assert ours > usual


def test_fraud_amounts(run):
    shared, offline, online = run("fraud_amounts.py")
    assert min(offline, online) > 1.5 * shared


def test_group_recall(run):
    _, shared_south, _, north, south, _ = run("group_recall.py")
    assert shared_south < 0.7 and 0.8 <= min(north, south) <= max(north, south) < 0.85
