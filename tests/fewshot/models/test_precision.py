"""What each `precision` rounds, and what it leaves alone."""

import pytest
import torch
from helpers import (
    BRIEF,
    CPU,
    METHODS,
    TINY,
    plan_for,
    run_without_ray,
    scramble_norms,
    small_encoder,
)
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from fsray import Search, Study
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.models.precision import scaled_and_shifted
from fsray.fewshot.planning import precision as choosing
from fsray.fewshot.planning.planner import FewShotPlanner
from fsray.store.store import Store
from fsray.study.grid import Grid

aten = torch.ops.aten


class RoundedOperations(TorchDispatchMode):
    """Notes the operations that give bfloat16, and the convolutions of images that do not."""

    def __init__(self):
        super().__init__()
        self.rounded, self.whole_passes, self.promoted = set(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) else result
        if getattr(first, "dtype", None) == torch.bfloat16:
            self.rounded.add(func.overloadpacket)
        elif func.overloadpacket == aten.convolution and args[1].shape[:2] == (4, 3):  # the stem
            self.whole_passes += len(args[0]) > 2  # two blank images show a network's shapes
        elif func.overloadpacket == aten.relu_ and first.ndim == 4:
            self.promoted += len(first) > 2
        return result


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": name} for name in METHODS if name != "adabn_fine_affine"),
        {"method": "fine_affine", "fine_affine.statistics": "support"},
        {"method": "protonet", "source": "base+other", "feature_wise": "lft"},
        {"measure": "activations"},
    ],
    ids=str,
)
def test_every_pass_is_rounded_but_no_head_loss_statistic_or_stored_tensor(
    settings, data, tmp_path
):
    once = {"train.epochs": 1, "startup.lr": 0.01, "episodic.epochs": 1, "episodes": 2}
    settings = settings | once | {"precision": "bf16"}
    plan_for(data, tmp_path, settings)  # which tries a training on made-up images, once
    with RoundedOperations() as seen:
        run_without_ray(data, tmp_path, settings)
    assert aten.convolution in seen.rounded
    assert seen.whole_passes == 0
    if settings.get("method") in ("fine_affine", "protonet", "maml"):
        assert seen.promoted == 0
    heads = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._softmax, aten._log_softmax}
    assert not seen.rounded & (heads | {aten.var_mean, aten.nll_loss_forward})
    files = [load_file(path) for path in tmp_path.rglob("*.safetensors")]
    assert {each.dtype for file in files for each in file.values()} == {torch.float32, torch.int64}


@pytest.mark.parametrize("backbone", ["resnet10", "conv4"])
def test_rounded_features_are_near_the_whole_ones(backbone):
    encoder = scramble_norms(small_encoder(backbone)).on(CPU)
    images = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    whole = encoder(images)
    encoder.precision = "bf16"
    assert 1e-4 < (encoder(images) - whole).norm() / whole.norm() < 2e-2


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_only_tf32_allows_tf32_and_only_in_stages_with_a_backbone(precision, data, tmp_path):
    seen = {aten.convolution: set(), aten.bmm: set()}

    class Switches(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in seen and len(args[0]) > 2:
                on = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
                seen[func.overloadpacket].update(on)
            return func(*args, **kwargs or {})

    with Switches():
        plan = run_without_ray(data, tmp_path, {"precision": precision})
    assert seen == {aten.convolution: {precision == "tf32"}, aten.bmm: {False}}
    assert not torch.backends.cuda.matmul.allow_tf32
    plain = plan_for(data, tmp_path)
    assert (plan.cells[0].node.key == plain.cells[0].node.key) == (precision == "fp32")


def test_bf16_gives_the_same_twice(data, tmp_path):
    def content(store):
        node = run_without_ray(data, store, {"precision": "bf16"}).cells[0].node
        return Store(store).get(node.parents["features"].key).content

    assert content(tmp_path / "first") == content(tmp_path / "second")


def test_an_affine_rounds_its_result_and_not_its_scale():
    maps = torch.linspace(1, 2, 4096).bfloat16()
    scale, shift = torch.tensor([1.003]), torch.tensor([0.0])  # bf16 has no number near 1.003
    scaled = scaled_and_shifted(maps, scale, shift)
    assert scaled.dtype == torch.bfloat16
    assert torch.equal(scaled, (maps.float() * 1.003).bfloat16())
    assert not torch.equal(scaled, maps)


WIDE = TINY | BRIEF | {"model.width": 32, "image_size": 32, "train.epochs": 1, "seed": 0}


@pytest.fixture
def with_bf16(monkeypatch):
    monkeypatch.delenv("FSRAY_PRECISION")
    monkeypatch.setattr(choosing, "has_native_bf16", lambda _: True)


@pytest.mark.parametrize(
    ("device", "settings", "chosen"),
    [
        ("cpu", {}, "bf16"),
        ("cpu", {"model.width": 8}, "fp32"),
        ("cpu", {"method": ["baseline", "protonet"]}, "fp32"),
        ("cuda", {"model.width": 8}, "bf16"),
        ("cuda", {"method": ["baseline", "protonet"]}, "tf32"),
        ("cuda", {"method": "fine_affine"}, "bf16"),
        ("cuda", {"method": ["baseline", "finetune"]}, "tf32"),
        ("cuda", {"method": "coop"}, "tf32"),
        ("cluster", {}, "tf32"),
        ("cluster_cpu", {}, "fp32"),
        ("cuda", {"precision": "fp32"}, "fp32"),
    ],
)
def test_a_study_takes_one_format_the_fastest_that_suits_all_its_cells(
    device, settings, chosen, with_bf16, data, tmp_path
):
    inputs = FewShotPlanner(data, Workspace(tmp_path), download=False)
    grid = inputs.completed(Grid.of(WIDE, settings), Store(tmp_path / "store"), device)
    assert {grid.settings(point)["precision"] for point in grid.points()} == {chosen}


def test_a_study_goes_on_in_the_format_that_it_began_in(with_bf16, data, tmp_path, monkeypatch):
    def run(out, **settings):
        study = Study("formats", presets={"demo": WIDE | settings}, baseline=baseline)
        return study.run(data=data, out=out, in_process=True, progress=False)

    baseline = {"precision": "fp32"}
    mixed = run(tmp_path / "mixed", precision=["fp32", "bf16"])
    assert "‡" in mixed.table.markdown()
    baseline = {}
    monkeypatch.setenv("FSRAY_PRECISION", "fp32")
    run(tmp_path)
    monkeypatch.delenv("FSRAY_PRECISION")
    again = run(tmp_path, seed=[0, 1])
    assert again.summary["stages"]["pretrain"] == {"computed": 1, "reused": 1}
    assert list(again.cells["precision"]) == ["fp32", "fp32"]
    assert "Computed in bf16." in run(tmp_path / "new").table.notes


@pytest.mark.parametrize(
    ("stored", "device", "settings", "chosen"),
    [
        ("bf16", "cuda", {"method": ["baseline", "protonet"]}, "tf32"),
        ("bf16", "cpu", {"seed": range(5)}, "bf16"),
        ("fp32", "cuda", {"seed": range(5)}, "bf16"),
        ("fp32", "cuda", {"seed": range(2)}, "fp32"),
        ("fp32", "cpu", {"seed": range(5)}, "fp32"),
    ],
)
def test_stored_work_sets_no_unsafe_format_and_a_try_on_a_cpu_none_for_a_gpu(
    stored, device, settings, chosen, with_bf16, data, tmp_path
):
    small = TINY | BRIEF | {"train.epochs": 1, "seed": 0}
    study = Study("tried", presets={"demo": small | {"precision": stored}})
    study.run(data=data, out=tmp_path, in_process=True, progress=False)
    inputs = FewShotPlanner(data, Workspace(tmp_path / "cache"), download=False)
    grid = inputs.completed(Grid.of(small, settings), Store(tmp_path / "store"), device)
    assert grid.fixed["precision"] == chosen


def test_a_study_keeps_the_format_of_most_of_its_work_and_of_its_search(
    data, tmp_path, monkeypatch
):
    small, places = TINY | {"train.epochs": 1}, {"data": data, "out": tmp_path / "grid"}
    grid = Study("grid", presets={"demo": small | {"seed": [0, 1, 2]}})
    grid.run(**places, in_process=True)
    other = grid.run(**places, in_process=True, set={"seed": 0, "precision": "tf32"})
    assert "Computed in fp32." in other.table.notes  # as a CPU computes tf32
    search = Search({"train.lr": [0.01, 0.02]}, trials=2, scored_on="other", untuned=False)
    tuned = Study("tuned", presets={"demo": small | {"seed": 0, "pool": "all"}}, search=search)
    tuned.run(data=data, out=tmp_path, in_process=True)
    monkeypatch.setenv("FSRAY_PRECISION", "tf32")
    assert grid.plan(**places)["stages"]["pretrain"] == {"total": 3, "cached": 3}
    assert tuned.plan(data=data, out=tmp_path)["stages"]["pretrain"] == {"total": 1, "cached": 1}
