"""Promises that every registered method keeps, tested through its stages."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    METHODS,
    accuracies,
    encoder_of,
    of_kind,
    plan_for,
    run_without_ray,
    small_encoder,
    stop_halfway,
)
from safetensors.torch import load_file

from fsray import InputError, Learner, StageError
from fsray.engine.execute import Order, execute
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.sampling import split_20_80
from fsray.fewshot.methods.adaptation.startup import StartupTrainer
from fsray.fewshot.methods.episodic.matchingnet import MatchingNet
from fsray.fewshot.methods.loops.learner_episodes import validate
from fsray.fewshot.methods.loops.on_episodes import Domain
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.stages import job
from fsray.fewshot.stages.job import TorchJob
from fsray.fewshot.stages.train_episodes import HEAD_FILE
from fsray.presets import AUTHORS_FORMS
from fsray.store.store import Store

VALIDATED = {"source": "parted", "episodic.validation_episodes": 2, "episodic.epochs": 4}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"))


def predictor_of(node, store):
    parents = {role: store.get(parent.key) for role, parent in node.parents.items()}
    return node.stage.predictor(TorchJob(node.key, store, parents, store.root, "cpu", print))


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": name, "transductive": each} for name in METHODS for each in (False, True)),
        {"method": "adam_head"},
        {"method": "fine_affine", "fine_affine.statistics": "support"},
    ],
    ids=str,
)
def test_a_query_depends_on_no_other_query_unless_declared_nor_on_another_episode(
    settings, data, store
):
    node = run_without_ray(data, store.root, settings).cells[0].node
    predictor = predictor_of(node, store)
    episodes = predictor.episodes[:2]
    logits = predictor.logits(episodes)
    others = np.hstack([episodes.query[:, :1], predictor.episodes.query[2:4, 1:]])
    changed = predictor.logits(dataclasses.replace(episodes, query=others))

    declared = store.get(node.key).manifest.facts.get("transductive", False)
    has_the_form = settings.get("method") in ("maml", "relationnet", "gnn")
    always = settings.get("method") in ("tim", "alpha_tim", "laplacianshot", "pt_map")
    assert declared == (always or (has_the_form and settings["transductive"]))
    assert torch.allclose(changed[:, 0], logits[:, 0], atol=1e-5) != declared
    assert not torch.allclose(changed[:, 1:], logits[:, 1:], atol=1e-5)
    torch.testing.assert_close(predictor_of(node, store).logits(episodes[1:]), logits[1:])


def test_all_methods_meet_the_same_episodes_and_share_base_trainings(data, store):
    plan = run_without_ray(data, store.root, {"method": list(METHODS)})
    digests = {store.get(cell.node.key).manifest.facts["episodes_digest"] for cell in plan.cells}
    assert len(digests) == 1
    trainings = [node.stage for node in of_kind(plan, "pretrain")]
    assert sorted(each.cosine for each in trainings if each.step.name == "supervised") == [
        False,
        True,
    ]
    assert len(trainings) == 1 + len({each.step.name for each in trainings})


def test_the_student_reads_only_the_unlabelled_fifth_of_the_target(data, tmp_path, monkeypatch):
    plan, seen, request = plan_for(data, tmp_path, {"method": "startup"}), set(), ImageBank.request

    def recording_request(bank, indices):
        seen.update(indices.tolist() if len(bank) == 90 and node.stage.kind == "adapt" else [])
        return request(bank, indices)

    monkeypatch.setattr(ImageBank, "request", recording_request)
    for node in plan.nodes.values():
        execute(Order.of(node), Store(tmp_path), CPU)
    assert seen == set(split_20_80(90, None)[0])


def test_episodic_training_is_shared_by_targets_and_by_the_ways_of_the_test(data, tmp_path):
    settings = {"method": "protonet", "target": ["novel", "digits"], "shots": [1, 2]}
    plan = plan_for(data, tmp_path, settings | {"ways": [2, 3], "episodic.ways": 3})
    assert (len(plan.cells), plan.counts()["adapt"]["total"]) == (8, 2)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"method": "startup", "startup.epochs": 4}, "adapt"),
        ({"method": "maml", "maml.steps": 1, "episodic.steps": 1, **VALIDATED}, "adapt"),
        ({**VALIDATED, "method": "gnn", "source": "parted+other", "feature_wise": "lft"}, "adapt"),
        (
            {**VALIDATED, **AUTHORS_FORMS, "method": "matchingnet"}
            | {"source": "parted+other", "feature_wise": "lft"},
            "adapt",
        ),
        (
            {
                "validation": "holdout",
                "source": "novel",
                "target": "digits",
                "train.epochs": 4,
                "train.stream": True,
            }
            | {"train.optimiser": "sgd", "train.decay_every": 3},
            "pretrain",
        ),
    ],
    ids=["startup", "maml", "lft", "authors lft", "sgd"],
)
def test_interrupted_training_ends_as_if_undisturbed(settings, kind, data, store, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    (node,) = of_kind(run_without_ray(data, store.root, settings), kind)
    whole = store.get(node.key).manifest
    store.withdraw(node.key)

    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(node), store, CPU, progress=stop_halfway)
    shares = []
    resumed = execute(Order.of(node), store, CPU, progress=shares.append).manifest
    assert shares == [0, 0.75, 1]
    assert (resumed.checksums, resumed.curves, resumed.facts, resumed.work) == (
        whole.checksums,
        whole.curves,
        whole.facts,
        whole.work,
    )


def test_the_stored_learner_is_the_best_on_the_validation_classes(data, store):
    settings = VALIDATED | {"method": "relationnet", "episodic.epochs": 6, "episodic.lr": 0.03}
    (node,) = of_kind(run_without_ray(data, store.root, settings), "adapt")
    stage, stored = node.stage, store.get(node.key)
    curve, kept = stored.manifest.curves["val_accuracy"], stored.manifest.facts["kept_epoch"]
    assert kept == np.argmax(curve) + 1 < 6
    assert node.parents["validation"].stage.dataset.classes == ["class4", "class5", "class6"]

    learner = stage.step.step.model(Encoder.load(stage.architecture, stored.folder, CPU), 16, 1)
    learner.head.load_state_dict(load_file(stored.folder / HEAD_FILE))
    domain = Domain.of(ImageBank.open(store.get(node.parents["validation"].key).folder, CPU))
    assert validate(learner, domain, stage.validation_sampler, 16, kept - 1) == max(curve)


def test_the_authors_matchingnet_starts_from_base_training_but_for_its_last_block(
    data, tmp_path, monkeypatch
):
    starts = []
    monkeypatch.setattr(
        MatchingNet,
        "model",
        lambda self, encoder, *rest: (
            starts.append(copy.deepcopy(encoder.state_dict()))
            or Learner.model(self, encoder, *rest)
        ),
    )
    plan = run_without_ray(data, tmp_path, {"method": "matchingnet", **AUTHORS_FORMS})
    trained, untrained = encoder_of(plan, tmp_path, "pretrain"), small_encoder()
    for name, tensor in starts[-1].items():
        origin = untrained if name.startswith("network.blocks.3.") else trained
        assert torch.equal(tensor, origin.state_dict()[name]), name


def test_the_stored_student_is_that_of_the_lowest_validation_loss(data, store, monkeypatch):
    losses = iter([3, 2, 1, 4, 1, 3, 2, 1])
    monkeypatch.setattr(StartupTrainer, "validate", lambda *_: {"val_loss": next(losses)})
    settings = {"method": "startup", "startup.lr": 0.02, "startup.epochs": [8, 4]}
    longer, shorter = of_kind(plan_for(data, store.root, settings), "adapt")
    for epochs in (8, 4):
        run_without_ray(data, store.root, settings | {"startup.epochs": epochs})
    manifest = store.get(longer.key).manifest
    assert (manifest.curves["val_epoch"], manifest.facts["kept_epoch"]) == ([1, 2, 4, 6, 8], 4)
    assert store.get(shorter.key).manifest.checksums == manifest.checksums


@pytest.mark.parametrize(
    "settings",
    [{"method": "startup", "startup.lr": 1e30}, {"method": "protonet", "episodic.lr": 1e30}],
)
def test_diverged_training_fails_and_is_not_stored(settings, data, store):
    with pytest.raises(StageError, match=r"lr.* may be too high"):
        run_without_ray(data, store.root, settings)
    assert plan_for(data, store.root, settings).counts()["adapt"]["cached"] == 0


def test_counted_work_grows_with_what_a_method_does(data, store):
    def work(**settings):
        plan = run_without_ray(
            data, store.root, {key.replace("__", "."): settings[key] for key in settings}
        )
        return store.get(of_kind(plan, "adapt")[0].key).manifest.work

    proto, first, second = (
        work(method="protonet"),
        work(method="maml", maml__first_order=True),
        work(method="maml"),
    )
    assert (proto.images_forward, proto.images_backward) == (2 * 2 * 12, 2 * 2 * 12)
    (base,) = of_kind(run_without_ray(data, store.root), "pretrain")
    supervised = store.get(base.key).manifest.work
    assert proto.flops / 48 == pytest.approx(supervised.flops / 128, rel=0.02)
    # Two tasks, each with two steps on 6 images, their statistics, and 6 queries.
    assert first.images_forward == 2 * 2 * 2 * (2 * 6 + 6 + 6)
    assert 3.9 * proto.flops < first.flops < 0.7 * second.flops
    # Seven probes and two epochs of two steps, each on 8 source images and 2 views of 8 others.
    assert work(method="startup").images_backward == (7 + 2) * 2 * 3 * 8


VARIABLE = {"ways": "variable", "shots": "variable", "method": "adam_head"}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"method": "startup", "source": "none"}, "needs a teacher"),
        ({"method": "startup", "pool": "all"}, "would test on those images"),
        ({"method": "startup", "target_size": 20}, "at one size"),
        ({"method": "maml", "episodic.ways": 2}, "trained for 2 ways cannot be tested on 3"),
        ({"method": "gnn", "episodic.ways": 2}, "trained for 2 ways cannot be tested on 3"),
        ({"method": "maml", "measure": "activations"}, "running statistics"),
        ({"method": "protonet", "backbone": "timm:resnet18"}, "has fixed weights"),
        ({"method": "protonet", "episodic.validation_episodes": 1}, "base has no val classes"),
        ({"method": "protonet", "episodic.queries": 11}, "need 3 classes of 13 images"),
        ({"feature_wise": "ft"}, "method=baseline is not one"),
        (
            {"method": "gnn", "feature_wise": "ft", "source": "none"},
            "with source=none there is no such training",
        ),
        ({"method": "gnn", "feature_wise": "lft"}, "source=base has one"),
        ({"method": "gnn", "source": "base+novel"}, "among the training domains"),
        ({"method": "gnn", "source": "base+base"}, "each of its domains once"),
        ({"source": "base+other"}, "trains on one"),
        ({"ways": "variable"}, "set both to variable"),
        (VARIABLE | {"method": "baseline"}, "adam_head"),
        (VARIABLE | {"target": "other"}, "variable size need 5"),
        ({"validation": "base"}, "no images but those found in base"),
        ({"validation": "other"}, "none of 'class4', 'class5'"),
        ({"validation": "novel"}, "chooses the training's best epoch"),
        ({"novel_classes": True, "source": "none"}, "no source is trained on"),
        ({"novel_classes": True, "target": "digits"}, "none of its names"),
        ({"novel_classes": True}, "no class that the source lacks"),
        (VALIDATED | {"method": "gnn", "target": "parted", "novel_classes": True}, "best epoch"),
    ],
    ids=str,
)
def test_a_combination_with_no_meaning_is_refused_with_the_reason(settings, reason, data, tmp_path):
    with pytest.raises(InputError, match=reason):
        plan_for(data, tmp_path, settings)


def test_a_target_is_among_the_seen_domains_under_any_name(data, tmp_path):
    settings = {"method": "gnn", "source": "base+parted", "pool": "test_classes"}
    with pytest.raises(InputError, match="among the training domains"):
        plan_for(data, tmp_path, settings | {"target": data / "parted"})


def test_timing_alone_redoes_only_what_shared_its_device_and_keeps_the_rest(data, tmp_path):
    store, settings = Store(tmp_path), {"method": ["baseline", "protonet"]}
    shared = plan_for(data, tmp_path, settings)
    for node in shared.nodes.values():
        execute(Order.of(node), store, CPU, sharing=2 if node.stage.kind == "pretrain" else 1)

    alone = plan_for(data, tmp_path, settings, timed_alone=True)
    assert [node.stage.kind for node in alone.pending.values()] == [
        "pretrain",
        "features",
        "evaluate",
    ]
    for node in alone.pending.values():
        execute(Order.of(node), store, CPU)
    assert not plan_for(data, tmp_path, settings, timed_alone=True).pending
    assert not plan_for(data, tmp_path, settings).pending
    assert accuracies(alone, tmp_path) == accuracies(shared, tmp_path)


@pytest.mark.parametrize("alone", [False, True])
def test_seconds_from_a_shared_device_do_not_pass_for_ones_timed_alone(
    alone, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    (node,), store, shares = of_kind(plan_for(data, tmp_path), "pretrain"), Store(tmp_path), []
    execute(Order.of(node.parents["images"]), store, CPU)
    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(node), store, CPU, 4, stop_halfway)
    made = execute(Order.of(node), store, CPU, 1, shares.append, alone=alone).manifest.provenance
    assert (shares, made.sharing) == (([0, 0.5, 1], 1) if alone else ([0, 1], 4))
