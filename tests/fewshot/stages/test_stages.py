import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    FITTED,
    accuracies,
    draw_episodes,
    of_kind,
    plan_for,
    run_without_ray,
    small_encoder,
    stop_halfway,
)
from PIL import Image
from plain_loops import fit_episode
from torchvision import transforms

from fsray import StageError
from fsray.engine.execute import Order, execute
from fsray.fewshot import register
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.sampling import split_20_80
from fsray.fewshot.methods.flops import count_work
from fsray.fewshot.methods.heads import finetune, linear
from fsray.fewshot.methods.heads.linear import HeadDraws
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.models.norms import affines
from fsray.fewshot.results.accuracies import read_accuracies
from fsray.fewshot.stages import job
from fsray.store.store import Store


@pytest.mark.parametrize("method", FITTED)
def test_a_cell_matches_the_papers_loop_from_the_image_files(method, data, tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "CHUNK_FLOATS", 2000)  # so that there are chunks
    monkeypatch.setattr(finetune, "images_per_pass", lambda *_: 16)
    monkeypatch.setattr("fsray.fewshot.methods.features.images_per_pass", lambda *_: 2)
    settings = {"method": method, "head.lr": 0.1, "fine_affine.lr": 0.05, "feature_length": "same"}
    plan, store = run_without_ray(data, tmp_path, settings), Store(tmp_path)
    node, experiment = plan.cells[0].node, plan.cells[0].experiment
    weights = (of_kind(plan, "adapt") or of_kind(plan, "pretrain"))[0]
    encoder = Encoder.load(weights.stage.architecture, store.get(weights.key).folder, CPU)

    files = np.array(sorted((data / "novel").glob("*/*")))[split_20_80(90, None)[1]]
    steps = [transforms.Resize([18, 18]), transforms.CenterCrop(16), transforms.ToTensor()]
    images = torch.stack([transforms.Compose(steps)(Image.open(file)) for file in files])
    episodes = draw_episodes(np.array([file.parent.name for file in files]), episodes=6)
    draws, head = HeadDraws.of(episodes, 32, 3, 0, CPU), experiment.head
    fine_affine = node.stage.step.step if "fine_affine" in method else None
    expected = []
    for i in range(6):
        support, query = images[episodes.support[i]], images[episodes.query[i]]
        labels, random = torch.arange(6) // 2, (draws.weights[i], draws.orders[i])
        logits = fit_episode(encoder, support, labels, query, *random, head, fine_affine)
        expected.append(100 * (logits.argmax(1) == torch.arange(12) // 4).sum().item() / 12)

    assert len(set(expected)) > 1
    np.testing.assert_allclose(read_accuracies(store.get(node.key).folder), expected)


def test_the_default_head_does_not_depend_on_the_length_of_a_backbones_features(data, tmp_path):
    @register.backbone
    class Pooled(torch.nn.Module):
        def __init__(self, gain: float = 1.0):
            super().__init__()
            self.gain = gain

        def forward(self, images):
            return self.gain * torch.nn.functional.adaptive_avg_pool2d(images, 2).flatten(1)

    def scores(length):
        settings = {"source": "none", "backbone": "Pooled", "Pooled.gain": [1 / 64, 1, 64]}
        settings |= {"head.epochs": 100, "shots": 1, **length}
        return accuracies(run_without_ray(data, tmp_path, settings), tmp_path)

    assert scores({}) == scores({"feature_length": 5}) == [scores({})[0]] * 3
    assert scores({})[0] > scores({"feature_length": "same"})[0] + 20


def test_adaptation_sees_the_unlabelled_fifth_and_evaluation_the_rest(data, tmp_path, monkeypatch):
    plan, store = plan_for(data, tmp_path, {"method": FITTED}), Store(tmp_path)
    seen, request = {}, ImageBank.request

    def recording_request(bank, indices):
        seen.setdefault(node.stage.kind, set()).update(indices.tolist())
        return request(bank, indices)

    monkeypatch.setattr(ImageBank, "request", recording_request)
    for node in plan.nodes.values():
        execute(Order.of(node), store, CPU)
    unlabelled, labelled = map(set, split_20_80(90, None))
    assert seen["adapt"] == unlabelled
    assert seen["evaluate"] <= seen["features"] == labelled
    digests = {store.get(cell.node.key).manifest.facts["episodes_digest"] for cell in plan.cells}
    assert len(digests) == 1


@pytest.mark.parametrize("damaged", [False, True])
def test_interrupted_training_ends_with_the_same_weights(data, tmp_path, monkeypatch, damaged):
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    plan = run_without_ray(data, tmp_path / "whole", {"train.epochs": 4, "norm": "bn_gamma"})
    (pretrain,), store = of_kind(plan, "pretrain"), Store(tmp_path / "broken")
    execute(Order.of(pretrain.parents["images"]), store, CPU)

    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(pretrain), store, CPU, progress=stop_halfway)
    assert store.find(pretrain.key) is None
    if damaged:
        store.write_checkpoint(pretrain.key, store.read_checkpoint(pretrain.key)[:-1] + b"?")

    shares = []
    resumed = execute(Order.of(pretrain), store, CPU, progress=shares.append).manifest
    whole = Store(tmp_path / "whole").get(pretrain.key).manifest
    assert shares == ([0, 0.25, 0.5, 0.75, 1] if damaged else [0, 0.75, 1])
    assert (resumed.checksums, resumed.curves) == (whole.checksums, whole.curves)


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"train.lr": 1e30}, "pretrain", r"at step \d of epoch 1"),
        ({"head.lr": 1e30}, "evaluate", "not finite"),
        ({"method": "fine_affine", "fine_affine.lr": 1e30}, "evaluate", "not finite"),
    ],
)
def test_a_diverged_stage_fails_and_is_not_stored(data, tmp_path, settings, kind, message):
    with pytest.raises(StageError, match=message):
        run_without_ray(data, tmp_path, settings)
    assert plan_for(data, tmp_path, settings).counts()[kind]["cached"] == 0


def test_interrupted_episodes_go_on_where_they_were(data, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(finetune, "images_per_pass", lambda *_: 4)
    node, store = (
        run_without_ray(data, tmp_path, {"method": "fine_affine"}).cells[0].node,
        Store(tmp_path),
    )
    whole = store.get(node.key)
    store.withdraw(node.key)
    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(node), store, CPU, progress=stop_halfway)
    shares = []
    assert execute(Order.of(node), store, CPU, progress=shares.append).content == whole.content
    assert shares == [0, 4 / 6, 5 / 6, 1]


@pytest.mark.parametrize("comes_out_the_same", [True, False])
def test_what_follows_a_damaged_artifact_is_kept_only_if_that_comes_out_the_same(
    data, tmp_path, monkeypatch, comes_out_the_same
):
    plan, store = run_without_ray(data, tmp_path), Store(tmp_path)
    before = {node.stage.kind: store.get(key) for key, node in plan.nodes.items()}
    (before["pretrain"].folder / "encoder.safetensors").write_bytes(b"")
    if not comes_out_the_same:  # as on other hardware
        monkeypatch.setattr(
            "fsray.fewshot.stages.pretrain.initial_encoder", lambda *_: small_encoder(seed=1)
        )

    assert len(run_without_ray(data, tmp_path, {"method": "adabn"}).damaged) == 1
    assert len(run_without_ray(data, tmp_path).pending) == (0 if comes_out_the_same else 2)
    kept = store.get(plan.cells[0].node.key) == before["evaluate"]
    assert kept == comes_out_the_same
    assert not plan_for(data, tmp_path).pending


def test_flops_match_a_count_by_hand():
    first, others = 2 * 9 * 3 * 4 * 16**2, 2 * 9 * 4 * 4 * (8**2 + 4**2 + 2**2)
    encoder = small_encoder("conv4")
    assert count_work(encoder, 16, forward_only=10).flops == 10 * (first + others)
    assert count_work(encoder, 16, trained=1).flops == 2 * first + 3 * others
    affines_only = count_work(encoder, 16, trained=1, learned=affines)
    assert affines_only.flops == first + 2 * others


def test_the_manifest_records_the_work_done(data, tmp_path):
    plan = run_without_ray(data, tmp_path, {"method": "adabn_fine_affine"})
    manifests = {
        node.stage.kind: Store(tmp_path).get(key).manifest for key, node in plan.nodes.items()
    }
    assert manifests["pretrain"].work.images_backward == 2 * 64  # 4 full batches of 72 images
    assert manifests["adapt"].work.images_forward == 2 * 2 * 18
    assert manifests["adapt"].facts["batch_size"] == 18
    assert manifests["evaluate"].work.images_forward == 6 * (3 * 6 + 12)
    assert all(manifest.seconds > 0 for manifest in manifests.values())


def test_stages_load_without_ray_optuna_and_mlflow():
    code = (
        "import sys; sys.modules.update(ray=None, optuna=None, mlflow=None, timm=None)\n"
        "import fsray.engine.execute, fsray.running.planning; from fsray import evaluate"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_callers_no_grad_changes_no_stage(data, tmp_path):
    expected = accuracies(plan := run_without_ray(data, tmp_path / "plain"), tmp_path / "plain")
    with torch.no_grad():
        run_without_ray(data, tmp_path / "within")
    assert accuracies(plan, tmp_path / "within") == expected
