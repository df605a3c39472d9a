"""The stages that each method needs, and what each of them reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from fsray.config.errors import unknown
from fsray.config.settings import Experiment, Settings
from fsray.data.sampling import EpisodeSampler
from fsray.models.encoder import Architecture
from fsray.stages.adapt import AdaptStatistics
from fsray.stages.evaluate import FineAffineEvaluation, LinearHeadEvaluation
from fsray.stages.features import Features
from fsray.stages.pretrain import Pretrain
from fsray.stages.stage import Task

S = TypeVar("S", bound=Settings)

# From an experiment, the task that gives its encoder and the one that gives its target images.
Step = Callable[[Experiment, Task, Task], Task]


def settings_for(model: type[S], experiment: Experiment) -> S:
    """Give a stage the settings that it declares as fields, and no others."""

    def value(name: str) -> object:
        if name == "architecture":
            return Architecture.of(experiment)
        if name == "sampler":
            return settings_for(EpisodeSampler, experiment)
        return getattr(experiment, name)

    return model.model_validate({name: value(name) for name in model.model_fields})


def pretrain(experiment: Experiment, source: Task) -> Task:
    return Task(settings_for(Pretrain, experiment), {"images": source})


def adabn(experiment: Experiment, encoder: Task, target: Task) -> Task:
    return Task(settings_for(AdaptStatistics, experiment), {"encoder": encoder, "images": target})


def linear_head(experiment: Experiment, encoder: Task, target: Task) -> Task:
    features = Task(settings_for(Features, experiment), {"encoder": encoder, "images": target})
    return Task(settings_for(LinearHeadEvaluation, experiment), {"features": features})


def fine_affine(experiment: Experiment, encoder: Task, target: Task) -> Task:
    stage = settings_for(FineAffineEvaluation, experiment)
    return Task(stage, {"encoder": encoder, "images": target})


@dataclass(frozen=True)
class Method:
    evaluate: Step
    adapt: Step | None = None  # on the unlabelled fifth of the target
    needs_batch_norm: bool = False

    def task(self, experiment: Experiment, encoder: Task, target: Task) -> Task:
        if self.adapt:
            encoder = self.adapt(experiment, encoder, target)
        return self.evaluate(experiment, encoder, target)


METHODS = {
    "baseline": Method(linear_head),
    "fine_affine": Method(fine_affine, needs_batch_norm=True),
    "adabn": Method(linear_head, adapt=adabn, needs_batch_norm=True),
    "adabn_fine_affine": Method(fine_affine, adapt=adabn, needs_batch_norm=True),
}


def method_of(experiment: Experiment) -> Method:
    if experiment.method not in METHODS:
        raise unknown("method", experiment.method, METHODS)
    return METHODS[experiment.method]
