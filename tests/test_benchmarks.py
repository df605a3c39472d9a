"""That the benchmarks run and judge rightly. How fast anything is, only they say."""

import itertools

import pytest
import torch
from bare_machine import rehearse
from helpers import CPU

from benchmarks import agreement
from benchmarks.bench import Bench
from benchmarks.paper_size import LOADS
from benchmarks.rows import Check, Row, Target, run_and_report
from fsray.fewshot.methods.loops import on_batches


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


@pytest.mark.slow
def test_the_gpu_benchmark_rehearses_on_a_bare_machine(tmp_path):
    items = ["base_training", "fine_affine", "episodes", "heads", "episodic_step"]
    items += [f"{name}_224" for name in LOADS]
    rehearsal = rehearse(tmp_path, "--seconds", "10000", "--out", tmp_path / "table.md", *items)
    assert rehearsal.returncode == 0, rehearsal.stderr
    assert (tmp_path / "table.md").read_text() == rehearsal.stdout
    assert "linear heads" in rehearsal.stdout
    for load, precision in itertools.product(LOADS.values(), ("fp32", "tf32", "bf16")):
        assert f"| {load.name} at 16 px in {precision}, a step |" in rehearsal.stdout


@pytest.mark.slow
def test_the_gpu_benchmark_stops_what_outlasts_its_budget(tmp_path):
    rehearsal = rehearse(tmp_path, "--seconds", "0", "episodes", "heads")
    assert rehearsal.returncode == 1
    assert rehearsal.stdout.count("did not finish: TimeoutError") == 2


def test_the_agreement_check_sees_a_device_that_computes_something_else(tmp_path, monkeypatch):
    monkeypatch.setitem(agreement._TOLERANCES, "bf16", agreement._TOLERANCES["fp32"])
    (row,) = agreement.compare(Bench(tmp_path, tmp_path), "bf16", [{"method": "protonet"}])
    assert row.verdict == "CHECK FAILED"
    assert "features" in row.check.text


def test_no_precisions_tolerance_passes_a_device_that_learns_nothing(tmp_path, monkeypatch):
    def descend(optimiser, loss, original=on_batches.descend):
        if not torch.backends.cuda.matmul.allow_tf32:  # which marks the device's side here
            original(optimiser, loss)

    monkeypatch.setattr(on_batches, "descend", descend)
    (row,) = agreement.compare(Bench(tmp_path, tmp_path), "tf32", [{"method": "centroid"}])
    assert (row.verdict, row.check.text[:11]) == ("CHECK FAILED", "learning 1 ")
    assert max(limits["learning"] for limits in agreement._TOLERANCES.values()) <= 0.5
