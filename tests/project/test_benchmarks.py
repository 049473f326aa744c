import numpy as np
import pytest

from tests.support import run_python, table

pytestmark = pytest.mark.slow


def test_a_quick_run_reports_and_resumes(tmp_path):
    x, y = table("binary", 1000)
    is_test = np.arange(1000) >= 700
    np.savez(tmp_path / "covtype.npz", x=x, y=4 * y, is_test=is_test)
    np.savez(tmp_path / "protein_homology.npz", x=x, y=y, is_test=is_test)
    command = "-m", "benchmarks", "floor", "--quick", "--workers=1"
    command += f"--data={tmp_path}", f"--runs={tmp_path}"
    report = run_python(*command)
    recalls = [float(line.split("|")[-2]) for line in report.splitlines() if "| ours |" in line]
    assert len(recalls) == 2 and min(recalls) > 0.75

    lost, *kept = sorted(tmp_path.glob("quick-*/floor/*.json"))
    lost.unlink()
    written = [path.stat().st_mtime_ns for path in kept]
    assert run_python(*command) == report
    assert lost.exists() and [path.stat().st_mtime_ns for path in kept] == written


def test_the_estimators_rival_trains_on_another_loss():
    estimator = pytest.importorskip("benchmarks.estimator")
    x, y = table("binary", 300)
    ours, theirs = (
        kind("f1", folds=1, max_epochs=1, random_state=0).fit(x, y).predict_proba(x)
        for kind in (estimator.EUMClassifier, estimator.OnCrossEntropy)
    )
    assert abs(ours - theirs).max() > 0.01
