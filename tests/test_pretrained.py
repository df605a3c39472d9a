"""timm backbones, from a Hugging Face cache that the tests fill with random weights."""

import json

import huggingface_hub.constants
import pytest
import timm
import torch
from helpers import CPU, plan_for, run_without_ray
from safetensors.torch import save_file
from typer.testing import CliRunner

from fsray import InputError
from fsray.cli.app import app
from fsray.models.encoder import Encoder
from fsray.store.store import Store

RESNET = "test_resnet.r160_in1k"
SETTINGS = {"backbone": f"timm:{RESNET}", "image_size": 32}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(name, seed=0):
        repository, commit = tmp_path / "hub" / f"models--timm--{name}", "0" * 40
        for folder in (repository / "refs", repository / "snapshots" / commit):
            folder.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        torch.manual_seed(seed)
        model = timm.create_model(name).eval()
        save_file(model.state_dict(), repository / "snapshots" / commit / "model.safetensors")
        return model

    return publish


def test_every_method_runs_on_the_published_weights_without_training(publish, data, tmp_path):
    model = publish(RESNET)
    methods = ["baseline", "fine_affine", "adabn", "adabn_fine_affine"]
    plan = run_without_ray(data, tmp_path, SETTINGS | {"method": methods, "seed": [0, 1]})
    assert "pretrain" not in plan.counts()
    assert any("seeds measure episode noise only" in note for note in plan.notes)

    (weights,) = (task for task in plan.tasks.values() if task.stage.kind == "weights")
    encoder = Encoder.load(weights.stage.architecture, Store(tmp_path).get(weights.key).folder, CPU)
    images = torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    model.reset_classifier(0)
    torch.testing.assert_close(encoder(images), model((images - mean) / std))


def test_other_weights_under_the_same_name_get_other_keys(publish, data, tmp_path):
    keys = set()
    for seed in (0, 1):
        publish(RESNET, seed)
        keys.add(plan_for(data, tmp_path, SETTINGS).cells[0].task.key)
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "timm:resnet18.a1_in1"}, "Did you mean 'timm:resnet18.a1_in1k'"),
        (SETTINGS | {"norm": "fn"}, "--set norm=bn"),
        (
            {"backbone": "timm:vit_tiny_patch16_224", "image_size": 32},
            "cannot run at image_size=32",
        ),
        ({"backbone": "timm:test_vit", "image_size": 160, "method": "adabn"}, "has none"),
    ],
)
def test_what_has_no_meaning_for_a_pretrained_backbone_is_refused(
    publish, data, tmp_path, settings, message
):
    with pytest.raises(InputError, match=message):
        plan_for(data, tmp_path, settings)


def test_evaluate_prints_json_and_refuses_weights_it_cannot_get(publish, data, tmp_path):
    command = ["evaluate", str(data / "novel"), "--backbone", f"timm:{RESNET}", "--json"]
    command += ["--image-size", "32", "--shots", "1,11", "--queries", "4", "--episodes", "5"]
    command += ["--out", str(tmp_path / "out")]
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code == 2
    assert "not in the Hugging Face cache" in refused.stderr

    publish(RESNET)
    rows = json.loads(CliRunner().invoke(app, command).stdout)  # 11 + 4 takes all 15 of a class
    assert [list(row) for row in rows] == [["shots", "accuracy", "ci95", "episodes"]] * 2
    assert [(row["shots"], row["episodes"]) for row in rows] == [(1, 5), (11, 5)]
