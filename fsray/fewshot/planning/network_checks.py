"""Reasons in an experiment's network to refuse it before anything is trained."""

from collections.abc import Iterator

from fsray.errors import InputError
from fsray.fewshot.methods.steps.step import Situation
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.traits import NEEDS, Traits, failure_on_one_image, traits_of
from fsray.fewshot.settings import NORMS, Experiment


def check_network(cell: Situation) -> None:
    experiment = cell.experiment
    architecture = Architecture.of(experiment)
    for side in (experiment.image_size, experiment.on_target.image_size):
        if failure := failure_on_one_image(architecture, side, False):
            raise InputError(f"{experiment.backbone} cannot run at image_size={side}: {failure}")
    own_norm = f" with norm={experiment.norm}" * bool(architecture.own_norm)
    network = traits_of(architecture, experiment.backbone + own_norm)
    for need in _unmet_needs(experiment, network, bool(own_norm)):
        raise InputError(network.lacks(need))
    for each in cell.method.steps:
        for trait in each.step.network_needs:
            if not getattr(network, trait):
                raise InputError(network.lacks(f"In {cell.name}, {each.name} {NEEDS[trait]}"))
        for reason in each.step.objections_to_network(cell, network):
            raise InputError(reason)


def _unmet_needs(experiment: Experiment, has: Traits, is_own_norm: bool) -> Iterator[str]:
    if experiment.norm in NORMS[1:] and not (has.batch_norm or is_own_norm):
        yield f"norm={experiment.norm} changes batch norm layers"
    if experiment.feature_wise != "none" and not has.transformable:
        yield f"feature_wise={experiment.feature_wise} follows batch norm layers"
    if experiment.measure == "activations" and not has.batch_norm:
        yield "measure=activations needs batch norm"
    if experiment.measure == "activations" and not has.maps:
        yield "measure=activations needs a forward_features method that gives the last maps"
