"""Reasons in an experiment's network to refuse it before anything is trained."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch

from fsray.config.settings import NORMS, Experiment
from fsray.errors import InputError
from fsray.models.architecture import Architecture
from fsray.models.encoder import Encoder
from fsray.models.feature_wise import transformed_layers
from fsray.models.norms import (
    affines,
    batch_norms,
    is_plain_batch_norm,
    keeps_statistics,
    norm_layers,
    use_batch_statistics,
)
from fsray.stages.evaluate import FineAffineEvaluation, TuningEvaluation
from fsray.stages.recipes import adabn, method_of
from fsray.stages.stage import Task


@dataclass(frozen=True)
class _Traits:
    batch_norm: bool
    statistics: bool
    affines: bool
    transformable: bool
    maps: bool
    suits_maml: bool


def check_network(experiment: Experiment, task: Task) -> None:
    architecture, size = Architecture.of(experiment), experiment.on_target.image_size
    for side in (experiment.image_size, size):
        if failure := _forward_failure(architecture, side, training=False):
            raise InputError(f"{experiment.backbone} cannot run at image_size={side}: {failure}")
    own_norm = f" with norm={experiment.norm}" * bool(architecture.own_norm)
    for need in _unmet_needs(experiment, task, _traits(architecture)):
        raise InputError(f"{need}, and {experiment.backbone}{own_norm} has none.")

    stage = task.stage
    if isinstance(stage, TuningEvaluation) and stage.tuning.statistics == "support":
        support, batch_size = stage.sampler.ways * stage.sampler.shots, stage.head.batch_size
        has_lone_image = (support - 1) % batch_size == 0
        if has_lone_image and _forward_failure(architecture, size, training=True):
            group = "fine_affine" if isinstance(stage, FineAffineEvaluation) else "finetune"
            raise InputError(
                f"{group}.statistics=support cannot normalise one image at 1×1, which "
                f"{support} support images in batches of {batch_size} come to at "
                f"image_size={size}. Change head.batch_size."
            )


def _unmet_needs(experiment: Experiment, task: Task, has: _Traits) -> Iterator[str]:
    method, name = method_of(experiment), f"method={experiment.method}"
    if experiment.norm in NORMS[1:] and not has.batch_norm:
        yield f"norm={experiment.norm} changes batch norm layers"
    if method.adapt is adabn and not has.statistics:
        yield f"{name} works on norm layers with running statistics"
    if isinstance(task.stage, FineAffineEvaluation) and not has.affines:
        yield f"{name} works on norm layers with parameters"
    if experiment.feature_wise != "none" and not has.transformable:
        yield f"feature_wise={experiment.feature_wise} follows batch norm layers"
    if experiment.measure == "activations" and not has.batch_norm:
        yield "measure=activations needs batch norm"
    if not has.maps and experiment.measure == "activations":
        yield "measure=activations needs a forward_features method that gives the last maps"
    if not has.maps and method.design and method.design.reads == "maps":
        yield f"{name} needs a forward_features method that gives the last maps"
    if experiment.method == "maml" and not has.suits_maml:
        yield f"{name} needs a form of each norm layer without running statistics"


@cache
def _traits(architecture: Architecture) -> _Traits:
    encoder = Encoder(architecture)
    return _Traits(
        batch_norm=bool(batch_norms(encoder)),
        statistics=keeps_statistics(encoder),
        affines=bool(list(affines(encoder))),
        transformable=bool(transformed_layers(encoder)),
        maps=hasattr(encoder.network, "forward_features"),
        suits_maml=all(
            is_plain_batch_norm(layer) or not (keeps_statistics(layer) or batch_norms(layer))
            for layer in norm_layers(encoder).values()
        ),
    )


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
