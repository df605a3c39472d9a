"""The stages that each method needs, and what each of them reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from fsray.config.settings import VARIABLE, Experiment, Settings
from fsray.data.sampling import EpisodeSampler
from fsray.data.variable_episodes import VariableSampler
from fsray.errors import unknown
from fsray.methods.learners.gnn import GnnDesign
from fsray.methods.learners.learner import Design
from fsray.methods.learners.maml import MamlDesign
from fsray.methods.learners.matchingnet import MatchingNet
from fsray.methods.learners.protonet import ProtoNet
from fsray.methods.learners.relationnet import RelationNet
from fsray.models.architecture import Architecture, starts_from_given_weights
from fsray.parts.registry import registered
from fsray.stages.adapt import AdaptStatistics
from fsray.stages.designs import noise_of, routine_of, starts_pretrained
from fsray.stages.episodic import EpisodicTraining, source_role
from fsray.stages.evaluate import (
    AdamHeadEvaluation,
    FineAffineEvaluation,
    FinetuneEvaluation,
    LinearHeadEvaluation,
)
from fsray.stages.evaluate_convex import CentroidEvaluation, LogisticEvaluation
from fsray.stages.evaluate_learner import ImageEvaluation, MetricEvaluation
from fsray.stages.evaluate_own import OwnFeatureEvaluation, OwnImageEvaluation
from fsray.stages.evaluation import Evaluation
from fsray.stages.features import Features
from fsray.stages.measure import MeasureActivations, MeasureDomains
from fsray.stages.pretrain import Pretrain
from fsray.stages.stage import Stage, Task
from fsray.stages.startup import Student

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Materials:
    """The tasks that bring an experiment's images and fixed weights into the store."""

    weights: Task  # published, or as training would start
    sources: Sequence[Task]  # none if the weights are to stay as they are
    validation: Task | None  # other images of the first source's classes
    validation_classes: Task | None
    target: Task
    alphabets: tuple[int, ...]

    @property
    def sources_by_role(self) -> dict[str, Task]:
        return {source_role(position): task for position, task in enumerate(self.sources)}


# From an experiment, the task that gives its encoder so far, and its materials.
Step = Callable[[Experiment, Task, Materials], Task]


def settings_for(model: type[S], experiment: Experiment, **given: object) -> S:
    """Give a stage the settings that it declares as fields, and no others."""

    def value(name: str) -> object:
        if name == "architecture":
            return Architecture.of(experiment)
        if name == "sampler":
            return settings_for(EpisodeSampler, experiment)
        return getattr(experiment, name)

    return model.model_validate(
        {name: value(name) for name in _derived(model) if name not in given} | given
    )


@cache
def _derived(model: type[Settings]) -> list[str]:
    known = {"architecture", "sampler", *Experiment.model_fields}
    return [name for name in model.model_fields if name in known]


def pretrain(experiment: Experiment, materials: Materials, cosine: bool = False) -> Task:
    validation = {"validation": materials.validation} if materials.validation else {}
    start = {"encoder": materials.weights} if starts_from_given_weights(experiment) else {}
    stage = settings_for(Pretrain, experiment, cosine=cosine)
    return Task(stage, {"images": materials.sources[0], **validation, **start})


def episodic_training(experiment: Experiment, materials: Materials, design: Design) -> Task:
    start = materials.weights
    if starts_pretrained(experiment, type(design)):
        start = pretrain(experiment, materials, design.cosine)
    stage = settings_for(
        EpisodicTraining,
        experiment,
        design=design,
        routine=routine_of(experiment),
        epochs=experiment.episodic.epochs,
        validation_episodes=experiment.episodic.validation_episodes,
        noise=noise_of(experiment),
        domains=len(materials.sources),
    )
    classes = materials.validation_classes
    validation = {"validation": classes} if classes else {}
    return Task(stage, {"encoder": start, **materials.sources_by_role, **validation})


def startup(experiment: Experiment, encoder: Task, materials: Materials) -> Task:
    parents = {"encoder": encoder, "source": materials.sources[0], "images": materials.target}
    return Task(settings_for(Student, experiment), parents)


def linear_head(experiment: Experiment, encoder: Task, materials: Materials) -> Task:
    parents = {"features": features(experiment, encoder, materials)}
    if experiment.classifier == "sgd":
        return Task(settings_for(LinearHeadEvaluation, experiment), parents)
    sampler = sampler_of(experiment, materials.alphabets)
    return Task(settings_for(AdamHeadEvaluation, experiment, sampler=sampler), parents)


def on_features(stage: type[Evaluation], **given: object) -> Step:
    def step(experiment: Experiment, encoder: Task, materials: Materials) -> Task:
        parents = {"features": features(experiment, encoder, materials)}
        return Task(settings_for(stage, experiment, **given), parents)

    return step


def on_images(stage: type[Stage], **given: object) -> Step:
    def step(experiment: Experiment, encoder: Task, materials: Materials) -> Task:
        parents = {"encoder": encoder, "images": materials.target}
        return Task(settings_for(stage, experiment, **given), parents)

    return step


adabn, features = on_images(AdaptStatistics), on_images(Features)
fine_affine = on_images(FineAffineEvaluation)


def learned_head(experiment: Experiment, encoder: Task, materials: Materials) -> Task:
    design = design_of(experiment)
    head = {"head": encoder} if materials.sources else {}
    if design.reads != "features":
        stage = settings_for(ImageEvaluation, experiment, design=design)
        return Task(stage, {"encoder": encoder, "images": materials.target, **head})
    encoded = features(experiment, encoder, materials)
    return Task(
        settings_for(MetricEvaluation, experiment, design=design), {"features": encoded, **head}
    )


def measures(experiment: Experiment, encoder: Task, materials: Materials) -> list[Task]:
    on_target = {"encoder": encoder, "images": materials.target}
    if experiment.measure == "domains":
        stage = settings_for(MeasureDomains, experiment, domains=len(materials.sources))
        return [Task(stage, on_target | materials.sources_by_role)]
    if experiment.measure == "none":
        return []
    of_source = settings_for(MeasureActivations, experiment, domain="source", pool="all")
    return [
        *(Task(of_source, {"encoder": encoder, "images": each}) for each in materials.sources[:1]),
        Task(settings_for(MeasureActivations, experiment.on_target, domain="target"), on_target),
    ]


@dataclass(frozen=True)
class Method:
    evaluate: Step
    adapt: Step | None = None  # on the unlabelled fifth of the target
    design: type[Design] | None = None  # if it is trained on episodes

    def tasks(self, experiment: Experiment, materials: Materials) -> tuple[Task, list[Task]]:
        """The `evaluate` task, and those that measure the encoder that it meets."""
        if not materials.sources:
            encoder = materials.weights
        elif self.design:
            encoder = episodic_training(experiment, materials, design_of(experiment))
        else:
            encoder = pretrain(experiment, materials)
        if self.adapt:
            encoder = self.adapt(experiment.on_target, encoder, materials)
        evaluation = self.evaluate(experiment.on_target, encoder, materials)
        return evaluation, measures(experiment, encoder, materials)


METHODS = {
    "baseline": Method(linear_head),
    "fine_affine": Method(fine_affine),
    "adabn": Method(linear_head, adapt=adabn),
    "adabn_fine_affine": Method(fine_affine, adapt=adabn),
    "startup": Method(linear_head, adapt=startup),
    "centroid": Method(on_features(CentroidEvaluation, metric="euclidean")),
    "cosine": Method(on_features(CentroidEvaluation, metric="cosine")),
    "logistic": Method(on_features(LogisticEvaluation)),
    "finetune": Method(on_images(FinetuneEvaluation)),
    "protonet": Method(learned_head, design=ProtoNet),
    "maml": Method(learned_head, design=MamlDesign),
    "matchingnet": Method(learned_head, design=MatchingNet),
    "relationnet": Method(learned_head, design=RelationNet),
    "gnn": Method(learned_head, design=GnnDesign),
}


def method_of(experiment: Experiment) -> Method:
    if experiment.method in METHODS:
        return METHODS[experiment.method]
    if not (own := registered("method").get(experiment.method)):
        raise unknown("method", experiment.method, [*METHODS, *registered("method")])
    part = own.part(own.settings_in(experiment))
    given = {"own_method": part, "declared_transductive": own.transductive}
    if "encoder" in own.inputs:
        return Method(on_images(OwnImageEvaluation, **given))
    return Method(on_features(OwnFeatureEvaluation, **given))


def design_of(experiment: Experiment) -> Design:
    design = method_of(experiment).design
    assert design, f"{experiment.method} is not trained on episodes"
    return settings_for(design, experiment)


def sampler_of(
    experiment: Experiment, alphabets: tuple[int, ...]
) -> EpisodeSampler | VariableSampler:
    if experiment.ways == VARIABLE:
        return settings_for(VariableSampler, experiment, alphabets=alphabets)
    return settings_for(EpisodeSampler, experiment)
