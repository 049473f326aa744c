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
