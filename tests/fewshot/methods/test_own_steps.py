"""A user's trainings, adaptations and heads get what fsray's get."""

import copy
import itertools
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BRIEF,
    CPU,
    TINY,
    accuracies,
    of_kind,
    plan_for,
    run_without_ray,
    small_encoder,
    stop_halfway,
)
from torch import nn

import fsray
from fsray import InputError, StageError, Study
from fsray.engine.execute import Order, execute
from fsray.fewshot import register
from fsray.fewshot.methods.flops import count_work
from fsray.fewshot.stages import job
from fsray.store.store import Store


def manifests(plan, store, kind):
    return [Store(store).get(node.key).manifest for node in of_kind(plan, kind)]


def plain(model, images, labels):
    return F.cross_entropy(model(images), labels)


@pytest.mark.parametrize(
    "more",
    [{}, {"norm": "fn", "train.optimiser": "sgd", "train.decay_every": 1, "validation": "holdout"}],
    ids=str,
)
def test_plain_cross_entropy_and_no_adaptation_are_exactly_the_baseline(more, data, tmp_path):
    register.training(plain)
    register.adaptation("idle")(lambda encoder, batches: None)

    @register.training
    class AsModule(nn.Module):
        def forward(self, model, images, labels):
            return F.cross_entropy(model.classifier(model.encoder(images)), labels)

    methods = ["baseline", "plain", "AsModule", "idle", "plain+idle"]
    plan = run_without_ray(data, tmp_path, {"method": methods, "source": "digits"} | more)
    built_in, *own = manifests(plan, tmp_path, "pretrain")
    assert len(own) == 2
    for each in own:
        assert (each.checksums, each.curves) == (built_in.checksums, built_in.curves)
        assert (each.work, each.facts) == (built_in.work, built_in.facts)
    results = manifests(plan, tmp_path, "evaluate")
    assert len(results) == 5
    assert all(each.checksums == results[0].checksums for each in results)
    assert [each.work.flops for each in manifests(plan, tmp_path, "adapt")] == [0, 0]


def test_an_own_adabn_is_fsrays_in_its_encoder_and_its_counted_work(data, tmp_path):
    @register.adaptation
    def twice(encoder, batches, passes: int = 2, batch_size: int = 4):
        with torch.no_grad():
            for _ in range(passes):
                for views in batches.views(2):
                    for images in views:
                        encoder.train()(images)

    plan = run_without_ray(data, tmp_path, {"method": ["adabn", "twice"], "adabn.batch_size": 4})
    built_in, own = manifests(plan, tmp_path, "adapt")
    assert (own.checksums, own.work) == (built_in.checksums, built_in.work)
    assert own.work.images_forward == 2 * 2 * 16


def test_what_a_step_is_given(data, tmp_path, capsys):
    @register.training
    def looks(model, images, labels):
        print("training", list(images.shape), bool(0 <= images.min() <= images.max() <= 1))
        print("classes", model.classes)
        return plain(model, images, labels)

    @register.adaptation
    def counts(encoder, batches, source):
        print("target", [len(each) for each in batches], sum(map(len, batches.plain())))
        print("source", len(source), source.classifier.out_features)
        print("labels", *set(batches.bank.labels))

    run_without_ray(data, tmp_path, {"method": "looks+counts"})
    assert set(capsys.readouterr().out.splitlines()) == {
        *("training [16, 3, 16, 16] True", "classes 6"),
        *("target [16] 18", "source 4 6", "labels 0"),
    }


class Memory:
    def __init__(self):
        self.recent, self.random = deque(maxlen=3), np.random.default_rng(0)


class Distilled(fsray.Training):
    """Every sort of state at once."""

    views = 2
    weight: float = 0.5

    def setup(self, model):
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.projector = nn.Sequential(nn.Linear(model.features, 4), nn.BatchNorm1d(4))
        self.scale, self.centre = nn.Parameter(torch.ones(())), torch.zeros(model.classes)
        self.memory, self.updates = Memory(), 0
        self.gap, self.later_gap, self.device = F.mse_loss, F.l1_loss, model.device
        weights = (each.classifier.state_dict()["weight"] for each in (self.teacher, model))
        self.pairs = [tuple(weights)]
        channels = model.block_shape(2)[0]
        model.after_block(2, nn.Conv2d(channels, channels, 1))

    def make_optimiser(self, parameters):
        self.optimiser = torch.optim.AdamW(parameters, 0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimiser, 0.9)
        return self.optimiser

    def __call__(self, model, images, labels):
        first, second = images
        assert not torch.equal(first, second)
        taught = self.teacher(second)
        self.centre = self.centre.lerp(taught.mean(0), 0.5)
        logits = model(first) * self.scale
        self.memory.recent.append(logits.mean().item() + self.memory.random.random())
        apart = self.gap(logits, taught - self.centre) * np.mean(self.memory.recent)
        spread = self.projector(model.encoder(second))[0].mean() / (1 + self.updates)
        loss = F.cross_entropy(logits, labels) + self.weight * (apart + spread)
        return {"loss": loss, "apart": apart, "progress": self.progress}

    def after_update(self, model):
        self.updates += 1
        self.schedule.step()
        for old, new in self.pairs:
            old.lerp_(new, 0.1)
        self.optimiser.param_groups[0]["eps"] = np.float64(1e-8) * self.updates
        if self.updates == 3:
            self.gap, self.device = self.later_gap, model.device
            next(model.encoder.parameters()).requires_grad_(False)


class Entropy(fsray.Adaptation):
    epochs: int = 4
    batch_size: int = 8

    def setup(self, encoder, batches, source):
        self.model = nn.Sequential(encoder, source.classifier)
        self.optimiser = torch.optim.Adam(self.model.parameters())

    def __call__(self, encoder, batches, source):
        for images, (labelled, labels) in zip(batches, source, strict=False):
            logits = self.model.train()(images)
            loss = F.cross_entropy(logits, logits.softmax(1)) + plain(self.model, labelled, labels)
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
            yield loss

    def validate(self, encoder, batches, source):
        return {"val_loss": abs(self.epoch - 2)}


class Scaled(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.weights = nn.Parameter(torch.rand(d))

    def forward(self, support, query):
        return -((query[:, None] - support.mean(1)).square() * self.weights).sum(2)


class Weighted(fsray.Learner):
    warm_start = False
    smoothing: float = 0.1

    def head(self, shape):
        return Scaled(shape[0])

    def loss(self, model, support, query, labels):
        self.calls = getattr(self, "calls", 0) + 1
        return F.cross_entropy(
            model(support, query), labels, label_smoothing=self.smoothing / self.calls
        )


class Late(fsray.Training):
    """No checkpoint can take its module back, and planning does not get as far."""

    def after_update(self, model):
        if self.epoch == 1 and self.progress == 0.25:
            self.average = copy.deepcopy(model.classifier)


@pytest.mark.parametrize(
    ("decorator", "step", "kind", "curves"),
    [
        (register.training, Distilled, "pretrain", {"train_accuracy", "apart", "progress"}),
        (register.adaptation, Entropy, "adapt", {"val_epoch", "val_loss"}),
        (register.training, Weighted, "adapt", {"train_accuracy"}),
        (register.training, Late, "pretrain", {"train_accuracy"}),
    ],
)
def test_a_class_resumes_with_all_its_state(
    decorator, step, kind, curves, data, tmp_path, monkeypatch
):
    decorator("mine")(step)
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    settings = {"method": "mine", "train.epochs": 4, "episodic.epochs": 4}
    (node,), store = of_kind(run_without_ray(data, tmp_path, settings), kind), Store(tmp_path)
    whole = store.get(node.key).manifest
    store.withdraw(node.key)
    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(node), store, CPU, progress=stop_halfway)
    shares = []
    resumed = execute(Order.of(node), store, CPU, progress=shares.append).manifest
    assert shares == ([0, 0.25, 0.5, 0.75, 1] if step is Late else [0, 0.75, 1])
    assert (resumed.checksums, resumed.curves, resumed.work) == (
        whole.checksums,
        whole.curves,
        whole.work,
    )
    assert whole.curves.keys() == {"train_loss", *curves}
    assert whole.facts["kept_epoch"] == (3 if step is Entropy else 4)


@pytest.mark.slow
def test_classes_keep_the_contract():
    register.training(Distilled)
    register.adaptation(Entropy)
    register.training(Weighted)
    rows = fsray.check_steps()
    assert list(rows["step"].unique()) == ["Distilled", "Entropy", "Weighted"]
    assert rows[~rows["kept"]].to_dict("records") == []


def test_a_trainings_own_modules_are_learned_and_its_work_is_counted(data, tmp_path):
    made = []

    @register.training
    class Watched(Distilled):
        def setup(self, model):
            super().setup(model)
            own = self.scale, self.projector[0].weight, model.inserted[0].weight
            made[:] = [(each, each.detach().clone()) for each in own]

    plan = run_without_ray(data, tmp_path, {"method": ["baseline", "Watched"]})
    assert not any(torch.equal(*pair) for pair in made)
    base, own = manifests(plan, tmp_path, "pretrain")
    # Two passes with gradients and the teacher's without, against one with.
    assert own.work.flops / base.work.flops == pytest.approx(2.35, abs=0.1)
    assert own.curves["progress"] == pytest.approx([1.5 / 8, 5.5 / 8])


def test_a_head_starts_each_episode_afresh_and_can_borrow_a_setting(data, tmp_path):
    @register.head
    class Once(fsray.Head):
        ways: int

        def __call__(self, support, labels, query):
            assert not hasattr(self, "means")
            self.means = support.unflatten(0, (self.ways, -1)).mean(1)
            return -torch.cdist(query, self.means)

    built_in, own = accuracies(
        run_without_ray(data, tmp_path, {"head": ["centroid", "Once"]}), tmp_path
    )
    assert own == built_in


def test_a_borrowed_setting_follows_each_cell_into_its_key(data, tmp_path):
    @register.training
    class Seeded(fsray.Training):
        seed: int
        shots: int

    plan = plan_for(data, tmp_path, {"method": "Seeded", "seed": [3, 4], "shots": [1, 2]})
    steps = [node.stage.step.step for node in of_kind(plan, "pretrain")]
    assert [(each.shots, each.seed) for each in steps] == [(1, 3), (1, 4), (2, 3), (2, 4)]


def test_own_steps_are_estimated(data, tmp_path):
    register.training(plain)
    register.adaptation(Entropy)
    study = Study("costed", presets={"demo": TINY | BRIEF | {"method": "plain+Entropy"}})

    def seconds(epochs):
        overrides = {"train.epochs": epochs, "Entropy.epochs": epochs}
        plan = study.plan(set=overrides, data=data, out=tmp_path, estimate=True, workers=1)
        return np.array([plan["estimate"]["stages"][k]["seconds"] for k in ("pretrain", "adapt")])

    assert all(seconds(10**6) > 1000 * seconds(1))


def test_a_step_that_needs_the_real_batch_size_is_not_refused(data, tmp_path):
    @register.training
    def hardest(model, images, labels):
        return F.cross_entropy(model(images), labels, reduction="none").topk(12).values.mean()

    assert plan_for(data, tmp_path, {"method": "hardest"}).pending


@pytest.mark.parametrize(("from_epoch", "error"), [(0, InputError), (2, StageError)])
def test_a_step_cannot_learn_an_affine_that_the_norm_disables(from_epoch, error, data, tmp_path):
    @register.adaptation
    class Everything(fsray.Adaptation):
        epochs = 3

        def __call__(self, encoder, batches):
            if self.epoch >= from_epoch:
                optimiser = torch.optim.SGD(encoder.requires_grad_().parameters(), 0.1)
                optimiser.zero_grad()
                encoder(next(iter(batches))).mean().backward()
                optimiser.step()

    run_without_ray(data, tmp_path, {"method": "Everything"})
    with pytest.raises(error, match="that norm=fn disables"):
        run_without_ray(data, tmp_path, {"method": "Everything", "norm": "fn"})


def test_a_subclass_can_change_a_default_and_be_a_dataclass(data, tmp_path):
    @register.training
    class Gentler(Weighted):
        smoothing = 0.5

    @register.training
    @dataclass
    class Listing(fsray.Training):
        rate: float = 2.0
        seen: list = field(default_factory=list, init=False)

    plan = plan_for(data, tmp_path, {"method": ["Gentler", "Listing"]})
    gentler, listing = (cell.node.parents["features"].parents["encoder"] for cell in plan.cells)
    assert gentler.stage.step.step.smoothing == 0.5
    assert (listing.stage.step.settings, listing.stage.step.step.seen) == ((("rate", 2.0),), [])


@pytest.mark.parametrize("more", [{"validation": "holdout"}, {"adaptation": "startup"}])
def test_an_untrained_classifier_chooses_no_epoch_and_teaches_nobody(more, data, tmp_path):
    register.training("spread")(lambda model, images, labels: -model.encoder(images).std())
    assert plan_for(data, tmp_path, {"method": "spread"}).pending
    with pytest.raises(InputError, match=r"spread (does not train|trains none)"):
        plan_for(data, tmp_path, {"method": "spread", "source": "digits"} | more)


def test_an_adaptations_work_goes_by_its_passes_however_it_draws_its_batches(data, tmp_path):
    @register.adaptation
    def cycling(encoder, batches, updates: int = 30, batch_size: int = 2):
        with torch.no_grad():
            bank = torch.cat([encoder(images) for images in batches.plain()])
        bank.topk(17, dim=0)
        for images in itertools.islice(itertools.cycle(batches), updates):
            (encoder(images) + encoder(images)).sum().backward()

    plan = run_without_ray(data, tmp_path, {"method": "cycling", "cycling.batch_size": 9})
    (stored,) = manifests(plan, tmp_path, "adapt")
    assert stored.work == count_work(small_encoder(), 16, forward_only=18, trained=30 * 2 * 9)


def test_an_adaptation_keeps_the_modes_that_its_setup_gave_the_encoder(data, tmp_path):
    @register.adaptation
    class Configured(fsray.Adaptation):
        epochs: int = 2
        batch_size = 256

        def setup(self, encoder, batches):
            encoder.train()

        def __call__(self, encoder, batches):
            return [{"nothing": encoder(e)[:0].mean()} for each in batches.views(2) for e in each]

    settings = {"method": ["adabn", "Configured"], "Configured.epochs": [2, 0]}
    built_in, own, idle = manifests(run_without_ray(data, tmp_path, settings), tmp_path, "adapt")
    assert built_in.checksums == own.checksums != idle.checksums
    assert (own.curves, idle.work.flops) == ({}, 0)


@pytest.mark.parametrize("adaptation", ["startup", "Entropy"])
def test_an_adaptation_that_needs_the_classifier_refuses_another_sort(adaptation, data, tmp_path):
    @register.training
    class Deep(fsray.Training):
        def setup(self, model):
            model.classifier = nn.Sequential(
                nn.Linear(model.features, 8), nn.Linear(8, model.classes)
            )

    register.adaptation(Entropy)
    assert accuracies(run_without_ray(data, tmp_path, {"method": "Deep+adabn"}), tmp_path)
    with pytest.raises(InputError, match="needs a linear classifier"):
        plan_for(data, tmp_path, {"method": f"Deep+{adaptation}"})
