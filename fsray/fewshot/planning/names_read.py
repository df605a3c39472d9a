"""The groups of settings that a cell's stages take."""

from collections.abc import Iterator
from typing import Any

from fsray.engine.stage import Stage
from fsray.fewshot.dotted import GROUPS
from fsray.fewshot.methods.choice import Choice
from fsray.fewshot.planning.cell import FewShotCell
from fsray.fewshot.settings import NO_SOURCE
from fsray.fewshot.stages.adapt import Adapt
from fsray.fewshot.stages.stage import StepStage
from fsray.fewshot.stages.train_episodes import EpisodicTraining


def names_read(cell: FewShotCell) -> list[str]:
    """The groups, such as `train`, and the single settings that only some cells read."""
    experiment, materials = cell.experiment, cell.materials
    names = {name for node in cell.lineage.values() for name in _of_stage(node.stage)}
    parts = [experiment.backbone.partition("@")[0], experiment.norm, experiment.target]
    if materials.sources:
        names.add("train.stream")
        parts += experiment.source.split("+")
    if materials.sources or experiment.source == NO_SOURCE or experiment.novel_classes:
        names.add("source")
    if materials.validation:
        names.add("validation")
        parts.append(experiment.validation)
    if materials.architecture.shape:
        names.add("model")
    if materials.wording:
        names |= {"class_names", "prompts"}
    groups = {key.partition(".")[0] for key, _ in experiment.of_parts}
    return sorted(names | groups.intersection(parts))


def _of_stage(stage: Stage) -> Iterator[str]:
    yield from (name for name in GROUPS if vars(stage).get(name))
    for step in stage.steps if isinstance(stage, StepStage) else ():
        yield from _of_step(step)
    if isinstance(stage, Adapt) and stage.lent_batch_size:
        yield "train.batch_size"
    if isinstance(stage, EpisodicTraining):
        yield "episodic"
        if stage.noise:
            yield from ("ft", "lft") if stage.noise.lft else ("ft",)


def _of_step(step: Choice[Any]) -> Iterator[str]:
    if step.settings:
        yield step.name
    for name, value in step.borrowed:
        yield from _of_step(value) if isinstance(value, Choice) else (name,)
