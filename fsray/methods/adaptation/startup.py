"""STARTUP (Phoo and Hariharan, 2021): a student learns the source's labels, the teacher's soft
labels for unlabelled target images, and to tell those images apart."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from fsray import register
from fsray.config.ranges import Range
from fsray.config.settings import NormBatch, Share, Value
from fsray.data.augment import Augmenter
from fsray.data.bank import ImageBank
from fsray.data.dataset import Indices
from fsray.data.sampling import full_batches
from fsray.errors import DivergenceError
from fsray.host.device import upload
from fsray.methods.features import extract_features
from fsray.methods.flops import count_work
from fsray.methods.loops.endless import EndlessBatches
from fsray.methods.loops.on_target import TargetScene
from fsray.methods.loops.trainer import Adapter, Curves, Steps, Validation, descend, stack_steps
from fsray.methods.steps.adaptation import Adaptation
from fsray.methods.steps.step import Situation
from fsray.models.encoder import Encoder
from fsray.models.norms import freeze_disabled_affines
from fsray.models.weights import draw_weights, learned_parameters
from fsray.store.manifest import Work
from fsray.streams import stream

PROBED_RATES = (0.1, 0.05, 0.03, 0.01, 0.005, 0.003, 0.001)
_LABEL_FLOOR = 1e-6
PROJECTION = 128


@register.adaptation("startup")
class Startup(Adaptation):
    """A student trained on the source and on a teacher's labels for the target."""

    uses = ("features",)
    added_settings = ("validation",)
    sees_source = True
    fewest_images = 4  # two to train on and two to validate on

    epochs: PositiveInt = 1000
    batch_size: NormBatch = 256
    lr: PositiveFloat | Literal["probe"] = "probe"
    probe_steps: PositiveInt = 50
    temperature: Annotated[PositiveFloat, Range(0.1, 2, log=True)] = 1.0
    source_holdout: Share = 0.05
    target_holdout: Share = 0.1
    validation: Literal["steady", "authors"] = "steady"

    def trainer(self, scene: TargetScene) -> Adapter:
        source, target = scene.source, scene.batches
        assert source is not None
        assert scene.norm
        images = source.bank, target.bank, target.indices, target.augment
        return StartupTrainer(
            scene.encoder, source.classifier, *images, self, scene.norm, scene.seed
        )

    def effort(self, images: int, batch_size: int) -> float:
        unlabelled = images / 5 * (1 - self.target_holdout)
        steps = max(unlabelled // batch_size, 1)  # an epoch drops the rest
        probing = len(PROBED_RATES) * math.ceil(self.probe_steps / steps)
        epochs = self.epochs + probing * (self.lr == "probe")
        return 3 * epochs * steps * (batch_size + 2 * min(batch_size, unlabelled))

    def briefly(self) -> Mapping[str, Value]:
        return {"epochs": 2, "lr": 1e-3}  # it validates after every other, and need not probe

    def objections(self, cell: Situation) -> Iterator[str]:
        need = f"{cell.name} needs a teacher that has learned the classes of a source."
        if not cell.domains:
            yield f"{need} It cannot go with source=none or fixed weights."
        if learner := cell.method.learner:
            yield f"{need} {learner.name} is trained on episodes, and has no classifier of them."
        yield from super().objections(cell)


def soft_labels(teacher_logits: Tensor) -> Tensor:
    return teacher_logits.softmax(dim=1) + _LABEL_FLOOR


def teacher_divergence(logits: Tensor, labels: Tensor) -> Tensor:
    """KL(teacher ‖ student), summed over classes and averaged over images."""
    return F.kl_div(logits.log_softmax(dim=1), labels, reduction="batchmean")


def contrastive_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """NT-Xent over two projections [images, d] of the same images."""
    projections = F.normalize(torch.cat([first, second]))
    itself = torch.eye(len(projections), dtype=torch.bool, device=first.device)
    similarity = (projections @ projections.T / temperature).masked_fill(itself, -math.inf)
    partners = torch.arange(len(projections), device=first.device).roll(len(first))
    return F.cross_entropy(similarity, partners)


@dataclass(frozen=True)
class Part:
    """Images of one domain, in random order, with a share held out for validation."""

    bank: ImageBank
    train: Indices
    held_out: Indices

    @classmethod
    def of(
        cls,
        bank: ImageBank,
        indices: Indices,
        share: float,
        random: np.random.RandomState,
        rounded_up: bool,
    ) -> "Part":
        order, total = random.permutation(indices), len(indices)
        count = total - int((1 - share) * total) if rounded_up else int(share * total)
        count = min(max(count, 2), total - 2)
        return cls(bank, order[count:], order[:count])


class StartupTrainer(Adapter):
    """`encoder` comes as the teacher's, and is trained in place into the student's."""

    rate = "startup.lr"
    optimiser: torch.optim.Optimizer

    def __init__(
        self,
        encoder: Encoder,
        teacher: nn.Linear,
        source: ImageBank,
        target: ImageBank,
        unlabelled: Indices,
        augment: Augmenter,
        settings: Startup,
        norm: str,
        seed: int,
    ) -> None:
        self.encoder, self.augment, self.settings, self.seed = encoder, augment, settings, seed
        self._as_authors = settings.validation == "authors"
        split = partial(
            Part.of, random=stream(seed, "startup holdout"), rounded_up=self._as_authors
        )
        self.source = split(source, np.arange(len(source)), settings.source_holdout)
        self.target = split(target, unlabelled, settings.target_holdout)
        self._unlabelled = np.sort(unlabelled)
        with torch.no_grad():
            features = extract_features(encoder, target, self._unlabelled, augment.size)
            self._teacher_labels = soft_labels(teacher(features))

        freeze_disabled_affines(encoder, norm)
        d = teacher.in_features
        self.classifier = nn.Linear(d, teacher.out_features)
        self.projector = nn.Sequential(nn.Linear(d, d), nn.ReLU(), nn.Linear(d, PROJECTION))
        heads = {"classifier": self.classifier, "projector": self.projector}
        draw_weights(nn.ModuleDict(heads), stream(seed, "startup heads")).to(features)
        self.model = nn.ModuleDict({"encoder": encoder, **heads})
        self._source_batches = EndlessBatches(
            self.source.train, settings.batch_size, seed, "startup source order"
        )
        # After the first epoch, and after every even one.
        self.validation = Validation(self.validate, lambda at: at % 2 == 1 or not at)
        self.begin(PROBED_RATES[0] if settings.lr == "probe" else settings.lr)

    @property
    def steps_per_epoch(self) -> int:
        return max(len(self.target.train) // self.settings.batch_size, 1)

    @property
    def probe_epochs(self) -> int:
        return math.ceil(self.settings.probe_steps / self.steps_per_epoch)

    def begin(self, lr: float) -> None:
        """Start the optimiser and its schedule afresh."""
        learned = learned_parameters(self.model).values()
        self.optimiser = torch.optim.SGD(learned, lr, 0.9, weight_decay=1e-4, foreach=True)
        self._schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimiser, factor=0.5, patience=10, threshold=1e-4, cooldown=10, min_lr=1e-5
        )
        self.first_lr = lr
        self._losses: list[float] = []

    def prepare(self) -> dict[float, float]:
        """Each rate's validation loss after a short run. Training then starts with the best."""
        if self.settings.lr != "probe":
            return {}
        initial, losses = copy.deepcopy(self.model.state_dict()), {}
        for probe, lr in enumerate(PROBED_RATES, 1):
            self.begin(lr)
            for epoch in range(self.probe_epochs):
                self._steps(epoch)
            losses[lr] = self.validate(-probe)["val_loss"]
            self.model.load_state_dict(initial)
        finite = {lr: loss for lr, loss in losses.items() if math.isfinite(loss)}
        if not finite:
            raise DivergenceError("STARTUP diverged at every probed learning rate. Set startup.lr.")
        self.begin(min(finite, key=finite.__getitem__))
        return losses

    def run_epoch(self, epoch: int) -> Steps:
        lr = torch.tensor([self.optimiser.param_groups[0]["lr"]], dtype=torch.float64)
        steps = self._steps(epoch)
        self._end_epoch(steps["train_loss"].mean().item())
        return steps | {"lr": lr}

    def losses(self, images: Tensor, labels: Tensor, views: list[Tensor], soft: Tensor) -> Steps:
        """Of a source batch and two views of a target batch, in three separate passes."""
        cross_entropy = F.cross_entropy(self.classifier(self.encoder(images)), labels)
        first, second = map(self.encoder, views)
        kl = teacher_divergence(self.classifier(torch.cat([first, second])), soft.repeat(2, 1))
        return {"cross_entropy": cross_entropy, "kl": kl, "contrastive": self._apart(first, second)}

    @torch.no_grad()
    def validate(self, occasion: int = 0) -> dict[str, float]:
        """The three losses on the held-out images, after an epoch or, if negative, a probe.

        The authors draw new views on each occasion, and count a short batch as much as a full one.
        """
        source, target, size = self.source, self.target, self.augment.size
        features = extract_features(self.encoder, source.bank, source.held_out, size)
        cross_entropy = F.cross_entropy(self.classifier(features), self._labels(source.held_out))
        plain = extract_features(self.encoder, target.bank, target.held_out, size)
        kl = teacher_divergence(self.classifier(plain), self._soft(target.held_out))

        views = stream(self.seed, "startup validation", *[occasion] * self._as_authors)
        starts, contrastive = range(0, len(plain), self.settings.batch_size), plain.new_zeros(())
        for start in starts:
            part = slice(start, start + self.settings.batch_size)
            augmented = self.encoder(self.augment(target.bank, target.held_out[part], views))
            weight, total = (1, len(starts)) if self._as_authors else (len(augmented), len(plain))
            contrastive += self._apart(plain[part], augmented) * weight / total
        terms = {"val_cross_entropy": cross_entropy, "val_kl": kl, "val_contrastive": contrastive}
        losses = {name: term.item() for name, term in terms.items()}
        return {"val_loss": sum(losses.values()), **losses}

    def facts(self) -> dict[str, Any]:
        return {"first_lr": self.first_lr}

    def work(self, curves: Curves, spare: Callable[[], Adapter]) -> Work:
        source, target, settings = self.source, self.target, self.settings
        probes = len(PROBED_RATES) * (settings.lr == "probe")
        steps = (settings.epochs + probes * self.probe_epochs) * self.steps_per_epoch
        views = 2 * min(settings.batch_size, len(target.train))
        trained = steps * (min(settings.batch_size, len(source.train)) + views)
        validations = len(curves["val_loss"]) + probes
        validated = validations * (len(source.held_out) + 2 * len(target.held_out))
        forward_only = len(target.train) + len(target.held_out) + validated

        projector = sum(each.numel() for each in self.projector.parameters() if each.ndim == 2)
        contrast = steps * views * (projector + views * PROJECTION)
        classifier = self.classifier.weight.numel() * (3 * trained + forward_only)
        return count_work(
            self.encoder,
            self.augment.size,
            forward_only=forward_only,
            trained=trained,
            head_flops=2 * (classifier + 3 * contrast),
        )

    def state(self) -> dict[str, Tensor]:
        history = torch.tensor([self.first_lr, *self._losses], dtype=torch.float64)
        return super().state() | {"schedule": history}

    def restore(self, state: dict[str, Tensor]) -> None:
        first_lr, *losses = state["schedule"].tolist()
        self.begin(first_lr)
        super().restore(state)
        for loss in losses:
            self._end_epoch(loss)

    def _steps(self, epoch: int) -> Steps:
        order = stream(self.seed, "startup target order", epoch)
        random = stream(self.seed, "startup augmentation", epoch)
        batches, steps = full_batches(self.target.train, self.settings.batch_size, order), []
        self.model.train()
        for step, batch in enumerate(batches, epoch * len(batches)):
            labelled = self._source_batches.at(step)
            images = self.augment(self.source.bank, labelled, random)
            views = [self.augment(self.target.bank, batch, random) for _ in range(2)]
            terms = self.losses(images, self._labels(labelled), views, self._soft(batch))
            loss = torch.stack(list(terms.values())).sum()
            descend(self.optimiser, loss)
            steps.append({"train_loss": loss.detach()})
        self.model.eval()
        return stack_steps(steps)

    def _end_epoch(self, loss: float) -> None:
        self._losses.append(loss)
        self._schedule.step(loss)

    def _apart(self, first: Tensor, second: Tensor) -> Tensor:
        temperature = self.settings.temperature
        return contrastive_loss(self.projector(first), self.projector(second), temperature)

    def _labels(self, indices: Indices) -> Tensor:
        return upload(self.source.bank.labels[indices], self.source.bank.device)

    def _soft(self, indices: Indices) -> Tensor:
        rows = self._unlabelled.searchsorted(indices)
        return self._teacher_labels[upload(rows, self._teacher_labels.device)]
