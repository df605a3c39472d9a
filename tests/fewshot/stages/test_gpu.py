"""On a real GPU: `pytest -m gpu`."""

import pytest
import torch
from helpers import TINY

from benchmarks import agreement
from benchmarks.bench import Bench
from fsray import Study
from fsray.store.store import Store

pytestmark = pytest.mark.gpu


@pytest.fixture
def bench(tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    return Bench(tmp_path, tmp_path, torch.device("cuda"))


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_every_step_agrees_with_the_cpu(precision, bench):
    assert [str(row) for row in agreement.compare(bench, precision) if not row.is_sound] == []


@pytest.mark.filterwarnings("error:Going on without a CUDA graph")
def test_so_do_the_cuda_graphs(bench, monkeypatch):
    monkeypatch.setenv("FSRAY_CUDA_GRAPHS", "1")
    rows = agreement.compare(bench, "fp32", agreement.REPLAYED)
    assert [str(row) for row in rows if not row.is_sound] == []


def test_ray_puts_a_studys_trials_on_the_gpu(bench, data, tmp_path):
    study = Study("on_a_gpu", presets={"demo": TINY | {"norm": ["bn", "fn"], "seed": 0}})
    assert study.run(data=data, out=tmp_path, gpus_per_trial=0.5).finished
    stages = [each.manifest for each in Store(tmp_path / "store").find_all().values()]
    on_workers = [each for each in stages if each.kind != "images"]
    assert {each.provenance.device for each in on_workers} == {torch.cuda.get_device_name()}
    assert all(each.peak_bytes for each in on_workers)
