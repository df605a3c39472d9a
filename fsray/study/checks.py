"""Reasons to refuse an experiment before anything is trained."""

from functools import cache, lru_cache

import torch

from fsray.config.errors import InputError, StageError, first_few
from fsray.config.settings import Experiment, Pool
from fsray.data.dataset import Dataset
from fsray.data.health import inspect, unreadable, unreadable_error
from fsray.data.sampling import POOL_WORDS, EpisodePool, EpisodeSampler, class_sizes
from fsray.models.encoder import Architecture, Encoder
from fsray.models.norms import norm_layers, use_batch_statistics
from fsray.models.pretrained import is_pretrained
from fsray.stages.evaluate import FineAffineEvaluation
from fsray.stages.recipes import method_of, settings_for
from fsray.stages.stage import Task


def check_settings(experiment: Experiment, task: Task) -> None:
    method = method_of(experiment)
    if is_pretrained(experiment.backbone) and experiment.norm != "bn":
        raise InputError(
            f"norm={experiment.norm} needs base training, but {experiment.backbone} comes "
            "with its γ and β already learned. Add --set norm=bn."
        )
    if method.adapt and experiment.pool != "labelled80":
        raise InputError(
            f"method={experiment.method} adapts to the unlabelled 20% of the target, and "
            f"pool={experiment.pool} would test on those images. Use pool=labelled80."
        )

    architecture, size = Architecture.of(experiment), experiment.image_size
    if failure := _forward_failure(architecture, size, training=False):
        raise InputError(f"{experiment.backbone} cannot run at image_size={size}: {failure}")
    if method.needs_batch_norm and not _has_batch_norm(architecture):
        raise InputError(
            f"method={experiment.method} works on batch norm layers, and {experiment.backbone} "
            "has none."
        )
    stage = task.stage
    if isinstance(stage, FineAffineEvaluation) and stage.fine_affine.statistics == "support":
        support, batch_size = experiment.ways * experiment.shots, experiment.head.batch_size
        has_lone_image = (support - 1) % batch_size == 0
        if has_lone_image and _forward_failure(architecture, size, training=True):
            raise InputError(
                f"fine_affine.statistics=support cannot normalise one image at 1×1, which "
                f"{support} support images in batches of {batch_size} come to at "
                f"image_size={size}. Change head.batch_size."
            )


def check_data(experiment: Experiment, source: Dataset | None, target: Dataset | None) -> None:
    for dataset in filter(None, (source, target)):
        if missing := _unopened(dataset):
            raise unreadable_error(dataset, missing)
    if source and len(source.classes) < 2:
        raise InputError(f"Base training needs 2 classes or more, and {source.name} has 1.")
    same_folder = source and target and source.location == target.location
    if same_folder and experiment.pool != "test_classes":
        raise InputError(
            f"{experiment.target} is both source and target, so episodes would test on training "
            "images. With a class split, --set pool=test_classes keeps them apart."
        )
    if target:
        _check_target(experiment, target)


def _check_target(experiment: Experiment, target: Dataset) -> None:
    where = f"{target.name} ({POOL_WORDS[experiment.pool]})"
    sizes = class_sizes(target, experiment.pool)
    kept = {name: size for name, size in sizes.items() if size >= experiment.min_class_size}
    if len(kept) < experiment.ways:
        floor = f" of {experiment.min_class_size} images or more" if kept != sizes else ""
        raise InputError(
            f"Too few classes in {where}: it has {len(kept)}{floor}, and ways={experiment.ways} "
            f"needs {experiment.ways}. Found: {first_few(map(repr, sizes))}."
        )
    needed = experiment.shots + experiment.queries
    if small := [f"{name!r} has {size}" for name, size in kept.items() if size < needed]:
        advice = f"--set min_class_size={needed} leaves such classes out"
        if len(kept) - len(small) < experiment.ways:
            advice += ", but too few would remain"
        raise InputError(
            f"Too few images in {where}: {experiment.shots} shots and {experiment.queries} "
            f"queries need {needed} a class, but {first_few(small, 3)}. "
            f"Lower shots or queries. {advice}."
        )
    if target.groups is not None:
        sampler = settings_for(EpisodeSampler, experiment)
        if failure := _drawing_failure(sampler, target, experiment.pool):
            raise InputError(f"Too few groups in {where}. {failure} Lower shots or queries.")
    unlabelled = len(target.items) - sum(class_sizes(target, "labelled80").values())
    if method_of(experiment).adapt and unlabelled < 2:
        raise InputError(
            f"method={experiment.method} could take no step on {target.name}: the unlabelled "
            f"20% of {len(target.items)} images does not make a batch of 2."
        )


@lru_cache(maxsize=64)
def _unopened(dataset: Dataset) -> list[str]:
    items = [item for item in dataset.items if not item.digest]
    return unreadable(items, (inspect(item)[1] for item in items))


@lru_cache(maxsize=256)
def _drawing_failure(sampler: EpisodeSampler, target: Dataset, pool: Pool) -> str | None:
    try:
        sampler.draw(EpisodePool.of(target.labels, target.groups, pool))
    except StageError as error:
        return str(error)
    return None


@cache
def _forward_failure(architecture: Architecture, size: int, training: bool) -> str | None:
    try:
        encoder = Encoder(architecture)
        if training:
            use_batch_statistics(encoder)
        with torch.no_grad():
            encoder(torch.zeros(1, 3, size, size))
    except (RuntimeError, ValueError, AssertionError) as error:
        return str(error)
    return None


@cache
def _has_batch_norm(architecture: Architecture) -> bool:
    return bool(norm_layers(Encoder(architecture)))
