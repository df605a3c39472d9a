"""Where tensors are, on a device that has real values and refuses one that was left on the CPU."""

import json
import subprocess
import sys

import pytest
from bare_machine import ROOT, rehearse

from benchmarks import agreement
from fsray.fewshot.dotted import experiment_from
from fsray.fewshot.methods.method import STEP_AXES, method_of
from fsray.fewshot.parts.registry import built_in

# It gives the device so little memory that images stay on the host, and work goes in chunks.
TRIALS = """
import importlib, json, sys, tempfile, torch
from pathlib import Path
from unittest import mock
from benchmarks import agreement, pretend_device
from benchmarks.bench import Bench
from fsray.errors import Stopped
from fsray.fewshot.stages import job
from fsray.engine.execute import Order, execute

torch.set_num_threads(1)
pretend_device.MEMORY_BYTES, job.CHECKPOINT_INTERVAL_SECONDS = 2**16, 0
folder = Path(sys.argv[1])
bench = Bench(agreement.made_data(folder), folder, pretend_device.pretend_device())
brief = {"model.width": 4, "image_size": 16, "head.epochs": 1, "episodic.epochs": 2}

def stop(share):
    if 0 < share < 1:
        raise Stopped

def error_of(variant):
    node = bench.cell(agreement.SETTINGS, brief, variant).node
    bench.store.withdraw(node.key)
    try:
        for each in node.lineage.values():
            try:
                if not each.stage.runs_in_driver:
                    execute(Order.of(each), bench.store, bench.device, progress=stop)
            except Stopped:
                pass
            bench.finish(each)
    except RuntimeError as error:
        return str(error)
    return ""

for module, variant in json.loads(sys.argv[2]):
    with mock.patch(f"fsray.fewshot.{module}.upload", lambda values, _: torch.as_tensor(values)):
        planted = error_of(variant)
    print(json.dumps([planted, error_of(variant)]))
"""
# A module whose copies to the device are left out, and a cell that needs them.
PLANTED = {
    "data.feed": {"train.epochs": 2},
    "data.augment": {"seed": 1},
    "methods.heads.linear": {},
    "methods.loops.predicting": {"method": "centroid"},
    "methods.heads.centroid": {"method": "cosine"},
    "models.feature_wise": {"method": "protonet", "source": "first+second", "feature_wise": "lft"},
}


@pytest.mark.slow
def test_every_step_gives_there_what_it_gives_on_the_cpu(tmp_path):
    rehearsal = rehearse(tmp_path, "--seconds", "10000", "agreement", device="pretend")
    assert rehearsal.returncode == 0, rehearsal.stderr
    assert rehearsal.stdout.count("logits ") == len(agreement.VARIANTS)


def test_that_check_covers_every_built_in_step():
    named = (each.get("method", "baseline") for each in agreement.VARIANTS)
    methods = (method_of(experiment_from({"method": name})) for name in named)
    covered = {step.name for method in methods for step in method.steps}
    assert {name for name, each in built_in().items() if each.kind in STEP_AXES} <= covered


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    words = [tmp_path_factory.mktemp("planted"), json.dumps(list(PLANTED.items()))]
    command = [sys.executable, "-c", TRIALS, *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(PLANTED, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("module", PLANTED)
@pytest.mark.slow
def test_a_planted_fault_is_caught_and_without_it_stopped_stages_go_on(module, errors):
    planted, sound = errors[module]
    assert ("is on the CPU" in planted, sound) == (True, ""), planted
