"""A user's weights file as the backbone, and a study's encoder as such a file."""

import argparse
import re
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import (
    BRIEF,
    TINY,
    accuracies,
    encoder_of,
    fsray_command,
    of_kind,
    plan_for,
    run_without_ray,
    scramble_norms,
    small_encoder,
)
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models.resnet import BasicBlock

from fsray import InputError, Study, evaluate, export_encoder
from fsray.fewshot import register
from fsray.fewshot.models import hubs
from fsray.fewshot.models.architecture import ARCHITECTURE_KEY, Architecture
from fsray.fewshot.models.checkpoints import load_checkpoint
from fsray.fewshot.models.dinov2 import Dinov2
from fsray.fewshot.models.hubs import published
from fsray.fewshot.parts.registry import REGISTRY
from fsray.fewshot.settings import Experiment

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class PapersBlock(nn.Module):
    """With the attribute names of CloserLookFewShot's residual block."""

    def __init__(self, before, after):
        super().__init__()
        stride = 1 if before == after else 2
        self.C1, self.BN1 = (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.C2, self.BN2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        self.BN2.gamma, self.BN2.beta = (nn.Parameter(torch.ones(1, after, 1, 1)) for _ in "γβ")
        self.shortcut = self.BNshortcut = nn.Identity()
        if stride == 2:
            self.shortcut = nn.Conv2d(before, after, 1, 2, bias=False)
            self.BNshortcut = nn.BatchNorm2d(after)

    def forward(self, maps):
        branch = self.BN2(self.C2(self.BN1(self.C1(maps)).relu()))
        return (branch + self.BNshortcut(self.shortcut(maps))).relu()


class PapersConvBlock(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.C, self.BN = nn.Conv2d(before, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.trunk = nn.Sequential(self.C, self.BN, nn.ReLU(), nn.MaxPool2d(2))

    def forward(self, maps):
        return self.trunk(maps)


class OptionsDict(dict):
    pass


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.path))


def with_trunk(*layers):
    network = nn.Sequential()
    network.add_module("trunk", nn.Sequential(*layers, nn.Flatten()))
    return scramble_norms(network).eval()


def papers_resnet(widths):
    stem = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = map(PapersBlock, [4, *widths], widths)
    return with_trunk(*stem, *blocks, nn.AdaptiveAvgPool2d(1))


def torchvisions_resnet():
    network = scramble_norms(torchvision.models.resnet18()).eval()
    network.fc = nn.Identity()
    return network


def prefixed(prefix, state):
    return {prefix + name: each for name, each in state.items()}


def loaded(data, tmp_path, backbone):
    plan = run_without_ray(data, tmp_path, {"backbone": str(backbone), "episodes": 1})
    return encoder_of(plan, tmp_path, "weights").network


@pytest.fixture
def network():
    return scramble_norms(small_encoder()).network


@pytest.mark.parametrize(
    "make",
    [
        lambda: papers_resnet([4, 8, 16, 32]),
        lambda: papers_resnet([4, 4, 8, 8, 16, 16, 32, 32]),
        lambda: with_trunk(*map(PapersConvBlock, [3, 4, 4, 4])),
        torchvisions_resnet,
    ],
)
def test_other_authors_layouts_give_their_features(make, data, tmp_path):
    theirs = make()
    state = prefixed("feature.", theirs.state_dict()) | {"classifier.weight": torch.ones(3, 32)}
    torch.save({"epoch": 399, "state": state}, tmp_path / "399.tar")
    ours = loaded(data, tmp_path, tmp_path / "399.tar")
    torch.testing.assert_close(ours(IMAGES), theirs(IMAGES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state | {"fc.weight": torch.ones(2, 32)},
        lambda state: {"state_dict": prefixed("module._orig_mod.backbone.", state)},
        lambda state: {"model": state, "args": argparse.Namespace(lr=1), "best": np.float64(0.5)},
        lambda state: {"model": state, "same": state, "opt": {"state": {0: {"m": torch.ones(1)}}}},
        lambda state: {name: state[name] for name in state if "num_batches" not in name},
        lambda state: {"model": state, "hyper": OptionsDict(to=Path("runs"), loss=nn.MSELoss())},
        lambda state: OptionsDict(model=state, random=np.random.RandomState(0).get_state()),
    ],
)
def test_wrappers_and_prefixes_are_seen_through(wrap, network, data, tmp_path):
    torch.save(wrap(network.state_dict()), tmp_path / "model.pth")
    assert torch.equal(
        loaded(data, tmp_path, tmp_path / "model.pth").stem[1].bias, network.stem[1].bias
    )


def test_what_lies_beside_the_weights_is_never_run(network, tmp_path):
    torch.save({"model": network.state_dict(), "hook": Trap(tmp_path / "ran")}, tmp_path / "a.pt")
    load_checkpoint(ours := small_encoder(seed=1).network, tmp_path / "a.pt")
    assert torch.equal(ours.stem[0].weight, network.stem[0].weight)
    assert not (tmp_path / "ran").exists()


def narrow_resnet(stem):
    """The layers of torchvision's ResNet18, at a width of 4."""

    def block(before, after):
        stride = 1 if before == after else 2
        shortcut = nn.Sequential(nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after))
        return BasicBlock(before, after, stride, shortcut if stride == 2 else None)

    widths = [4, 4, 8, 16, 32]
    stages = [nn.Sequential(block(a, b), block(b, b)) for a, b in pairwise(widths)]
    network = nn.Sequential(*stem, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return scramble_norms(network).eval()


@pytest.mark.parametrize("nested", [False, True])
def test_a_resnet_with_numbered_layers_gives_its_features(nested, data, tmp_path):
    stem = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    theirs = narrow_resnet([nn.Sequential(*stem)] if nested else stem)
    torch.save(prefixed("trunk.", theirs.state_dict()), tmp_path / "a.pt")
    ours = loaded(data, tmp_path, tmp_path / "a.pt")
    torch.testing.assert_close(ours(IMAGES), theirs(IMAGES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("stem", "stride"), [("cifar", 1), ("small", 2)])
def test_the_stride_of_a_small_stem_is_never_guessed(stem, stride, data, tmp_path):
    theirs = narrow_resnet(
        [nn.Conv2d(3, 4, 3, stride, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()]
    )
    torch.save(theirs.state_dict(), file := tmp_path / "a.pt")
    with pytest.raises(InputError, match="does not hold its stride"):
        plan_for(data, tmp_path, {"backbone": str(file)})
    ours = loaded(data, tmp_path, f"{file}#stem={stem}")
    torch.testing.assert_close(ours(IMAGES), theirs(IMAGES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("named", ["", "resnet10@"])
def test_an_exported_file_knows_its_stride(named, network, data, tmp_path):
    about = '{"backbone": "resnet10", "shape": {"width": 4, "stem": "cifar"}}'
    save_file(network.state_dict(), file := tmp_path / "a.safetensors", {ARCHITECTURE_KEY: about})
    assert loaded(data, tmp_path, f"{named}{file}").stem[0].stride == (1, 1)


def test_a_dinov2_teacher_keeps_its_chunks_and_its_own_grid(tmp_path, monkeypatch):
    monkeypatch.setitem(hubs._DINOV2, "facebook/dinov2-small", (64, 4))
    theirs = Dinov2(64, 4, grid=3).eval()
    state = {
        re.sub(r"blocks\.(\d)", lambda n: f"blocks.{int(n[1]) // 2}.{n[1]}", name): each
        for name, each in theirs.state_dict().items()
    }
    torch.save({"teacher": prefixed("backbone.", state)}, file := tmp_path / "teacher.pth")
    ours = Architecture.of(Experiment(backbone=f"hf:facebook/dinov2-small@{file}")).build().eval()
    load_checkpoint(ours, file)
    assert torch.equal(ours(IMAGES[..., :28, :28]), theirs(IMAGES[..., :28, :28]))


def test_torchvisions_models_with_versions_or_sizes_of_their_own(tmp_path):
    theirs = torchvision.models.mnasnet0_5()
    torch.save(dict(theirs.state_dict()), tmp_path / "a.pth")
    ours = published("torchvision:mnasnet0_5").network(tmp_path / "a.pth")
    assert torch.equal(ours.layers[0].weight, theirs.layers[0].weight)
    names = "vit_b_16", "vit_b_16.IMAGENET1K_SWAG_E2E_V1", "vit_h_14"
    with torch.device("meta"):
        sides = [published(f"torchvision:{name}").network().image_size for name in names]
    assert sides == [224, 384, 518]


def test_a_file_without_any_affines_has_them_at_their_start(network, data, tmp_path):
    state = {n: e for n, e in network.state_dict().items() if e.ndim != 1 or "running" in n}
    save_file(state, tmp_path / "fn.safetensors")
    layer = loaded(data, tmp_path, f"resnet10@{tmp_path}/fn.safetensors").stem[1]
    assert (layer.weight.tolist(), layer.bias.tolist()) == ([1] * 4, [0] * 4)
    assert torch.equal(layer.running_var, network.stem[1].running_var)


def test_missing_unexpected_and_misshapen_tensors_are_listed(network, data, tmp_path):
    state = network.state_dict() | {"extra.weight": torch.ones(1), "stem.1.bias": torch.ones(5)}
    del state["blocks.1.norm2.weight"], state["blocks.3.conv1.weight"]
    torch.save({"model": state}, tmp_path / "model.pt")
    with pytest.raises(InputError) as refusal:
        plan_for(data, tmp_path, {"backbone": str(tmp_path / "model.pt")})
    first, *lists = str(refusal.value).splitlines()
    assert "under model, does not fit resnet10" in first
    assert lists == [
        "Missing (2): blocks.1.norm2.weight, blocks.3.conv1.weight.",
        "Unexpected (1): extra.weight.",
        "Of another shape (1): stem.1.bias is [5], not [4].",
    ]


def test_of_two_networks_in_a_file_the_user_chooses(network, data, tmp_path):
    file, other = tmp_path / "dino.pth", small_encoder(seed=1).network
    torch.save({"student": other.state_dict(), "teacher": network.state_dict()}, file)
    with pytest.raises(InputError, match=r"under student, teacher. Choose one, as in dino.pth#"):
        plan_for(data, tmp_path, {"backbone": str(file)})
    for name, expected in (("teacher", network), ("student", other)):
        assert torch.equal(
            loaded(data, tmp_path, f"{file}#{name}").stem[0].weight, expected.stem[0].weight
        )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file, network: None, "No such file"),
        (lambda file, network: file.write_text("<html>Sign in</html>"), "neither safetensors"),
        (lambda file, network: file.write_bytes(b""), "neither safetensors"),
        (lambda file, network: torch.save(network, file), "could run code"),
        (lambda file, network: torch.save({"epoch": 1}, file), "no tensors"),
        (lambda file, network: torch.save({"a": torch.ones(1)}, file), "does not fit"),
        (
            lambda file, network: torch.save(
                network.state_dict() | {"stem.1.bias": torch.full([4], torch.nan)}, file
            ),
            "not finite: stem.1.bias",
        ),
    ],
)
def test_a_file_that_is_no_checkpoint_is_refused(write, message, network, data, tmp_path):
    write(tmp_path / "model.pt", network)
    with pytest.raises(InputError, match=message):
        plan_for(data, tmp_path, {"backbone": str(tmp_path / "model.pt")})


def test_weights_are_known_by_their_content(network, data, tmp_path):
    def key(file):
        return plan_for(data, tmp_path, {"backbone": str(file)}).cells[0].node.key

    save_file(network.state_dict(), file := tmp_path / "model.safetensors")
    first = key(file)
    assert key(shutil.copy(file, tmp_path / "me@lab copy.safetensors")) == first
    save_file(small_encoder(seed=1).network.state_dict(), file)
    assert key(file) != first


def test_dinov2_in_the_layout_of_transformers_fills_timms_network(tmp_path):
    names = {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "blocks": "encoder.layer",
        "attn.proj": "attention.output.dense",
        "ls1.gamma": "layer_scale1.lambda1",
        "ls2.gamma": "layer_scale2.lambda1",
        "norm.": "layernorm.",
    }
    source, target = (published("hf:facebook/dinov2-small").network() for _ in range(2))
    theirs = {"embeddings.mask_token": torch.zeros(1, 384)}
    for name, tensor in source.state_dict().items():
        for ours, other in names.items():
            name = name.replace(ours, other)
        parts = ("query", "key", "value") if "qkv" in name else ("",)
        for part, rows in zip(parts, tensor.chunk(len(parts)), strict=True):
            theirs[name.replace("attn.qkv", f"attention.attention.{part}")] = rows.clone()
    save_file(theirs, tmp_path / "model.safetensors")
    load_checkpoint(target, tmp_path / "model.safetensors")
    torch.testing.assert_close(target.state_dict(), source.state_dict())

    positions = target.pos_embed[:, 1:].unflatten(1, (37, 37)).permute(0, 3, 1, 2)
    resized = nn.functional.interpolate(positions, size=2, mode="bicubic").flatten(2).mT
    entering = []
    target.blocks[0].register_forward_pre_hook(lambda _, tokens: entering.extend(tokens))
    target.eval()(images := IMAGES[..., :28, :28])
    torch.testing.assert_close(
        entering[0][:, 1:], target.patch_embed(images).flatten(1, 2) + resized
    )


@pytest.mark.parametrize("name", ["blocks.0.conv1.lora_A.default.weight", "adapters.lora_down"])
def test_a_file_with_lora_adapters_is_refused_wherever_they_lie(name, tmp_path):
    network = small_encoder().network
    torch.save({"model": network.state_dict(), name: torch.ones(2, 4)}, tmp_path / "tuned.pth")
    with pytest.raises(InputError, match="Merge them"):
        load_checkpoint(network, tmp_path / "tuned.pth")
    load_checkpoint(network, tmp_path / "tuned.pth", within="model")


def test_an_exported_encoder_is_plain_and_gives_the_same_accuracy(data, tmp_path):
    @register.norm
    def grouped(channels, groups: int = 1):
        return nn.GroupNorm(groups, channels)

    settings = TINY | BRIEF | {"norm": ["fn", "grouped"], "grouped.groups": 2, "shots": [1, 2]}
    settings |= {"zoom": 1.5}
    run_without_ray(data, tmp_path / "store", settings)
    results = Study("trained", presets={"demo": settings}).run(data=data, out=tmp_path)
    file = tmp_path / "fn.safetensors"
    unclear = fsray_command("export", results.folder, file)
    assert (unclear.exit_code, file.exists()) == (2, False)
    assert "2 encoders. Choose one with --where, by norm." in unclear.stderr
    assert fsray_command("export", results.folder, file, "--where", "norm=fn").exit_code == 0
    small_encoder().network.load_state_dict(load_file(file))
    with pytest.raises(InputError, match="exists already"):
        export_encoder(results.folder, file, where={"norm": "grouped"})

    own = export_encoder(results.folder, tmp_path / "own.safetensors", where={"norm": "grouped"})
    saved = {"backbone": [file, own], "shots": [1, 2], "zoom": 1.5}
    again = run_without_ray(data, tmp_path / "b", saved)
    assert accuracies(again, tmp_path / "b") == results.cells["accuracy"].tolist()
    # With no size and no zoom given, the file's own apply.
    episodes = {"ways": 3, "shots": [1, 2], "queries": 4, "episodes": 6}
    same = {"pool": "labelled80", "head.epochs": 3}
    alone = evaluate(data / "novel", backbone=file, **episodes, set=same, out=tmp_path / "c")
    assert alone["accuracy"].tolist() == results.cells["accuracy"].tolist()[:2]

    from_scratch = {"backbone": own, "weights": "scratch", "norm": ["bn", "grouped"]}
    trainings = of_kind(plan_for(data, tmp_path, from_scratch), "pretrain")
    assert [bool(node.stage.architecture.own_norm) for node in trainings] == [False, True]
    with pytest.raises(InputError, match="has the norm 'grouped'"):
        plan_for(data, tmp_path, {"backbone": own, "weights": "tuned"})

    assert not any("edited" in note for note in again.notes)
    REGISTRY.clear()
    register.norm("grouped")(lambda channels, groups=1: nn.GroupNorm(1, channels))
    assert any("edited" in note for note in plan_for(data, tmp_path, {"backbone": own}).notes)
