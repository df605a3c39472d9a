"""A cell's steps, tried on a few made-up images before anything is trained."""

import sys
from bdb import BdbQuit
from collections.abc import Callable, Hashable, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fsray.errors import InputError
from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.sampling import EpisodeSampler
from fsray.fewshot.methods.choice import Choice
from fsray.fewshot.methods.loops.batches import Batches, SourceBatches
from fsray.fewshot.methods.loops.on_batches import BatchTrainer
from fsray.fewshot.methods.loops.on_episodes import Domain, EpisodicTrainer, Routine
from fsray.fewshot.methods.loops.on_target import TargetScene, TargetTrainer
from fsray.fewshot.methods.loops.one_episode import require_inductive, shuffled_logits, with_extras
from fsray.fewshot.methods.loops.trainer import Trainer
from fsray.fewshot.methods.prompts import TextTower
from fsray.fewshot.methods.steps.step import Situation
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.classifiers import initial_classifier
from fsray.fewshot.models.encoder import Encoder, initial_encoder
from fsray.fewshot.models.traits import bare_encoder
from fsray.fewshot.models.weights import savable
from fsray.fewshot.planning.network_checks import are_close, made_up
from fsray.fewshot.settings import Augment, Train
from fsray.fewshot.stages.stage import require_disabled_affines
from fsray.host.output import silenced
from fsray.parts.code import bundle_of
from fsray.parts.copies import copies_of
from fsray.streams import stream

_CPU = torch.device("cpu")
_QUERIES = 2  # of each class
_FEW_IMAGES, _MOST_PIXELS = 8, 2**21  # of a batch
_MOST_PASSES = 32  # of an adaptation's epoch, through the encoder
_USUAL_CLASSES = 64  # while the source is missing


@dataclass(frozen=True)
class Size:
    architecture: Architecture
    image_size: int
    norm: str = "bn"
    batch_size: int = 0
    classes: int = 0
    ways: int = 0
    shots: int = 0

    def encoder(self) -> Encoder:
        return initial_encoder(self.architecture, seed=0).on(_CPU)

    def bank(self, labels: np.ndarray[Any, Any]) -> ImageBank:
        shape = len(labels), self.image_size, self.image_size, 3
        pixels = (255 * made_up(*shape)).to(torch.uint8).numpy()
        return ImageBank(pixels, labels, np.full((len(labels), 2), self.image_size), _CPU)

    def source(self) -> ImageBank:
        """One batch, with the highest label in it."""
        return self.bank(np.arange(-self.batch_size, 0) % self.classes)

    @property
    def augment(self) -> Augmenter:
        return Augmenter(Augment(), self.image_size)


def check_steps_on_made_up_images(cell: Situation, source_classes: int | None) -> None:
    """Tries a user's steps, and built-in trainings, whose needs show only as they run."""
    experiment, method = cell.experiment, cell.method
    size = Size(Architecture.of(experiment), experiment.image_size, experiment.norm)
    on_batches = replace(
        size, batch_size=experiment.train.batch_size, classes=source_classes or _USUAL_CLASSES
    )
    target_size, has_classifier = experiment.on_target.image_size, not method.learner
    if learner := method.learner:
        sampler = Routine.of(experiment, learner.step).sampler
        episodic = replace(size, ways=sampler.ways, shots=sampler.shots)
        if learner.is_own:
            _tried(_try_learner, learner, episodic)
        if method.wrapper and method.wrapper.is_own:
            _tried(_try_wrapper, method.wrapper, episodic, learner)
    elif not method.has_default_training:
        classifier = _tried(_try_training, method.training, on_batches)
        has_classifier = classifier == "usual"
        if classifier == "untrained" and experiment.validation != "none":
            raise InputError(
                f"validation={experiment.validation} chooses an epoch by the accuracy of "
                f"model.classifier, which {method.training.name} does not train. Add a loss for "
                "the classifier, on detached features if that loss must not change the encoder."
            )
    if adaptation := method.adaptation:
        if adaptation.is_own:
            batch_size = adaptation.step.batch_size or on_batches.batch_size
            on_target = replace(on_batches, image_size=target_size, batch_size=batch_size)
            _tried(_try_adaptation, adaptation, on_target, has_classifier)
        elif adaptation.step.sees_source and not has_classifier:
            raise InputError(
                f"In {cell.name}, {adaptation.name} needs a linear classifier of the source's "
                f"classes, and {method.training.name} trains none."
            )
    if method.head.is_own:
        given = {"ways": experiment.ways, "shots": experiment.shots}
        episode = {name: each if isinstance(each, int) else 3 for name, each in given.items()}
        _tried(try_head, method.head, Size(size.architecture, target_size, "bn", **episode))


@cache
def _tried(
    attempt: Callable[..., object], choice: Choice[Any], size: Size, *more: Hashable
) -> object:
    """Tries a step on few images and, if that fails, at its batch size with its prints shown."""
    codes = (code for each in (choice, *more) for code in getattr(each, "own_code", ()))
    parts = bundle_of(*size.architecture.own_code, *codes)
    few = replace(size, batch_size=min(size.batch_size, _FEW_IMAGES))
    with choice.part.blamed():
        try:
            with silenced(), copies_of(parts):
                return attempt(choice, few, *more)
        except (Exception, SystemExit) as error:
            first_error = error
    most = max(_MOST_PIXELS // size.image_size**2, _FEW_IMAGES)
    size = replace(size, batch_size=min(size.batch_size, most))
    inputs = (
        f"a {size.ways}-way {size.shots}-shot episode"
        if size.ways
        else f"{size.batch_size} made-up images"
    )
    with choice.part.blamed(f"on {inputs}"), redirect_stdout(sys.stderr):
        with suppress(BdbQuit), copies_of(parts):
            return attempt(choice, size, *more)
        raise first_error


def _try_training(choice: Choice[Any], size: Size) -> Literal["usual", "another", "untrained"]:
    """Tries a training, and says what becomes of its classifier."""
    # Unlike Adam, SGD does not make a whole step of a rounding error.
    settings = Train(epochs=2, batch_size=size.batch_size, optimiser="sgd", lr=0.01)

    def trainer() -> BatchTrainer:
        images = size.source(), size.augment
        return BatchTrainer(choice.new(0), size.encoder(), *images, settings, size.norm, 0)

    first = trainer()
    classifier = first.given.classifier
    before = savable(classifier.state_dict())
    if not first.seeded_epoch(0)[0]["train_loss"].isfinite().all():
        raise InputError("It gives a loss that is not finite.")
    _require_resumable(first, trainer(), lambda each: each.seeded_epoch(1))
    _require_loadable(first.given.encoder, size)
    if before and all(map(torch.equal, before.values(), classifier.state_dict().values())):
        return "untrained"
    return "usual" if type(classifier) is nn.Linear and classifier.bias is not None else "another"


def _try_episodes(choice: Choice[Any], size: Size, wrapper: Choice[Any] | None) -> EpisodicTrainer:
    episode = {"ways": size.ways, "shots": size.shots, "queries": _QUERIES}
    sampler = EpisodeSampler(**episode, episodes=1, min_class_size=0, seed=0)
    domain = Domain.of(size.bank(np.arange(size.ways).repeat(size.shots + _QUERIES)))

    def trainer() -> EpisodicTrainer:
        design, routine = choice.new(0), Routine(sampler=sampler, steps=1, lr=1e-6)
        model = design.model(size.encoder(), size.image_size, 0)
        around = wrapper.new(0) if wrapper else None
        return EpisodicTrainer(design, model, [domain], size.augment, routine, None, 2, around)

    first = trainer()
    first.seeded_epoch(0)
    _require_resumable(first, trainer(), lambda each: each.seeded_epoch(1))
    return first


def _try_wrapper(choice: Choice[Any], size: Size, learner: Choice[Any]) -> None:
    _try_episodes(learner, size, choice)


def _try_learner(choice: Choice[Any], size: Size) -> None:
    first = _try_episodes(choice, size, None)

    @torch.no_grad()
    def classify(support: Tensor, _: Tensor, query: Tensor) -> object:
        return first.learner.eval()(support.unflatten(0, (size.ways, -1)), query)

    _try_logits(classify, choice, None, (3, size.image_size, size.image_size), size)


def _try_adaptation(choice: Choice[Any], size: Size, has_classifier: bool) -> None:
    # The second try is for a step that needs many images, as one that clusters them does.
    pool = size.batch_size * (2 if size.batch_size <= _FEW_IMAGES else 6)

    def trainer() -> TargetTrainer:
        step, encoder, count = choice.new(0), size.encoder(), size.batch_size
        passes = size.augment, count, 0
        classifier: Any = initial_classifier(encoder.feature_size(size.image_size), size.classes, 0)
        source = SourceBatches(size.source(), *passes, classifier if has_classifier else None)
        batches = Batches(size.bank(np.zeros(pool, int)), np.arange(pool), *passes)
        scene = TargetScene(encoder, batches, source if step.sees_source else None, size.norm, 0)
        return TargetTrainer(step, scene)

    first = trainer()
    if first.try_out(0, _MOST_PASSES):
        # With one epoch there is nothing to resume, but a second run must give the same.
        if first.step.epochs > 1:
            _require_resumable(first, trainer(), lambda each: each.try_out(1, _MOST_PASSES))
        else:
            (second := trainer()).try_out(0, _MOST_PASSES)
            _require_equal(first, second)
    first.meter.limit(_MOST_PASSES)
    _require_loadable(first.scene.encoder, size)


def try_head(choice: Choice[Any], size: Size) -> None:
    head = choice.new(0)
    encoder = size.encoder() if head.runs_network else bare_encoder(size.architecture)
    names = [f"thing {number}" for number in range(size.ways)]
    shape: tuple[int, ...] = 3, size.image_size, size.image_size
    if not head.sees_images:
        shape = (encoder.feature_size(size.image_size),)
    extras = {
        "names": lambda: list(names),
        "text": lambda: _QuickTower(encoder, names, shape[0]),
        "validation": lambda: (made_up(size.ways, *shape), torch.arange(size.ways)),
    }

    def call(*inputs: object) -> object:
        given = [extras[name]() for name in head.extras]  # type: ignore[no-untyped-call]
        return with_extras(head.afresh, given, {})(*inputs)

    _try_logits(call, choice, encoder if head.sees_images else None, shape, size)


class _QuickTower(TextTower):
    """Gives features of the right shape without the transformer, which would take minutes."""

    def __init__(self, encoder: Encoder, names: list[str], size: int) -> None:
        super().__init__(encoder, names)
        self._projection = made_up(self.width, size) - 0.5

    def features(self, texts: Sequence[str], context: Tensor | None = None) -> Tensor:
        means = torch.stack([self.tokens(each).mean(dim=0) for each in texts])
        return (means if context is None else means + context.mean(dim=0)) @ self._projection


def _try_logits(
    head: Callable[..., Any],
    choice: Choice[Any],
    encoder: Encoder | None,
    shape: tuple[int, ...],
    size: Size,
) -> None:
    ways, shots = size.ways, size.shots
    means, noise = made_up(ways, 1, *shape), made_up(ways, shots + _QUERIES, *shape).flip(0)
    support, query = (e.flatten(0, 1) for e in means.lerp(noise, 0.3).split([shots, _QUERIES], 1))
    labels = torch.arange(ways).repeat_interleave(shots)

    def logits(query: Tensor) -> Tensor:
        return shuffled_logits(
            head, choice.name, encoder, support, labels, query, stream(0, "check")
        )

    if not (plain := logits(query)).amax(dim=-1).isfinite().all():  # -inf rules a class out
        raise InputError("It gives logits that are not finite.")
    if not choice.step.is_transductive:
        require_inductive(choice.name, logits, query, plain)


def _require_resumable(first: Any, second: Trainer, go_on: Callable[[Any], object]) -> None:
    second.restore(savable(first.state()))
    for trainer in (first, second):
        for _ in range(2):  # what one update does to its state shows in the next
            go_on(trainer)
    _require_equal(first, second)


def _require_equal(first: Trainer, second: Trainer) -> None:
    pairs = zip(first.model.state_dict().values(), second.model.state_dict().values(), strict=True)
    if not all(torch.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True) for pair in pairs):
        raise InputError(
            "Run again, or resumed from a checkpoint, it gives other weights. Keep what changes "
            "in the attributes of a class, and draw from self.random or the global generators."
        )


@torch.no_grad()
def _require_loadable(encoder: Encoder, size: Size) -> None:
    """Refuses an encoder that a new backbone with its weights would not reproduce."""
    require_disabled_affines(encoder, size.norm)
    fresh, images = size.encoder(), made_up(2, 3, size.image_size, size.image_size)
    with suppress(RuntimeError):
        fresh.load_state_dict(encoder.state_dict())
        features = encoder.eval()(images)
        if are_close(fresh(images), features) or not features.isfinite().all():
            return
    raise InputError(
        "It changes the encoder's layers, and only their weights and buffers are kept. A layer "
        "that is to stay belongs in a backbone or a norm."
    )
