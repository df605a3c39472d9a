"""That the benchmarks run and judge rightly. How fast anything is, only they say."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CPU, METHODS

from benchmarks import agreement
from benchmarks.bench import Bench
from benchmarks.rows import Check, Row, Target, run_and_report

ROOT = Path(__file__).parents[1]


def rehearse(folder, *arguments):
    """`gpu.py` on a machine that has none of the libraries that it can do without."""
    for name in ("ray", "mlflow", "optuna", "easyfsl", "timm"):
        (folder / f"{name}.py").write_text("raise ImportError")
    path = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
    return subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "gpu.py", "--device", "cpu", *arguments],
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(
    ("target", "passed", "verdict"),
    [
        (Target("speedup", 4), True, "met"),
        (Target("speedup", 4.1), True, "MISSED"),
        (Target("overhead", 0.25), True, "met"),
        (Target("overhead", 0.2), True, "MISSED"),
        (Target("seconds", 2), True, "met"),
        (Target("seconds", 1.9), True, "MISSED"),
        (Target("speedup", 1), False, "CHECK FAILED"),
    ],
)
def test_a_row_meets_its_target_only_with_its_check(target, passed, verdict):
    assert Row("work", 2, target, "other", 8, check=Check(passed, "")).verdict == verdict


def test_the_items_after_a_failure_still_run(capsys):
    assert run_and_report({"first": lambda: 1 / 0, "second": lambda: [Row("work", 2)]}, CPU) == 1
    printed = capsys.readouterr().out
    assert "| work |" in printed
    assert "first did not finish: ZeroDivisionError" in printed


def test_the_gpu_benchmark_rehearses_on_a_bare_machine(tmp_path):
    items = ["agreement", "base_training", "fine_affine", "episodes", "heads", "episodic_step"]
    rehearsal = rehearse(tmp_path, "--seconds", "10000", *items)
    assert rehearsal.returncode == 0, rehearsal.stderr
    for work in (*(f"method={name} in" for name in METHODS), "Fine-Affine", "linear heads"):
        assert work in rehearsal.stdout


def test_the_gpu_benchmark_stops_what_outlasts_its_budget(tmp_path):
    rehearsal = rehearse(tmp_path, "--seconds", "0", "episodes", "heads")
    assert rehearsal.returncode == 1
    assert rehearsal.stdout.count("did not finish: TimeoutError") == 2


def test_the_agreement_check_sees_a_device_that_computes_something_else(tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "VARIANTS", [{"method": "protonet"}])
    monkeypatch.setitem(agreement._TOLERANCES, "bf16", agreement._TOLERANCES["fp32"])
    (row,) = agreement.compare(Bench(tmp_path, tmp_path), "bf16")
    assert row.verdict == "CHECK FAILED"
    assert "features" in row.check.text
