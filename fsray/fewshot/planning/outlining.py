"""What a few-shot study's outline keeps of its plan: the stages' names and the targets' images."""

from collections.abc import Container, Mapping

from fsray.engine.stage import Node
from fsray.fewshot.methods.method import is_default_training
from fsray.fewshot.planning.cell import FewShotCell, cells_of
from fsray.fewshot.results.cell import TargetImages
from fsray.fewshot.settings import ALL
from fsray.fewshot.stages.adapt import Adapt
from fsray.fewshot.stages.head_inputs import HeadInput
from fsray.fewshot.stages.intake import Images
from fsray.fewshot.stages.stage import StepStage
from fsray.fewshot.stages.train_episodes import EpisodicTraining
from fsray.settings import Value
from fsray.study.plan import Plan


def targets_of(plan: Plan) -> dict[str, TargetImages]:
    """Of the cells with fixed weights or all classes, by the key of their `images` stage."""
    targets: dict[str, TargetImages] = {}
    given = {key for key, node in plan.nodes.items() if _gives_weights(node)}
    for cell in cells_of(plan):
        if cell.experiment.ways == ALL or not given.isdisjoint(cell.lineage):
            targets |= _target_of(cell, known=targets)
    return targets


def _gives_weights(node: Node) -> bool:
    return node.stage.kind == "weights" and "seed" not in node.stage.keyed_settings


def _target_of(cell: FewShotCell, known: Container[str]) -> dict[str, TargetImages]:
    target, lineage = cell.datasets.target.dataset, cell.lineage.items()
    key = next((k for k, node in lineage if getattr(node.stage, "dataset", None) is target), "")
    if target is None or not key or key in known:
        return {}
    return {key: TargetImages.of(target)}


def identity(node: Node, settings: Mapping[str, Value], model: list[str]) -> dict[str, Value]:
    kind = node.stage.kind
    if kind in ("evaluate", "metric"):
        return {}
    if isinstance(node.stage, Images) and node.stage.dataset:
        return {"data": node.stage.dataset.name}
    if kind == "weights":
        return {"backbone": settings["backbone"]}
    lineage = [each.stage for each in node.lineage.values()]
    is_episodic = any(isinstance(stage, EpisodicTraining) for stage in lineage)
    names = [*model, "method", *(("feature_wise", "source", "shots") if is_episodic else ())]
    if ("images" in node.parents and kind != "pretrain") or isinstance(node.stage, HeadInput):
        names += ["source" if getattr(node.stage, "domain", "") == "source" else "target"]
    # Methods share a stage, so it is named by the steps that have led to it.
    steps = (step for stage in lineage if isinstance(stage, StepStage) for step in stage.steps)
    method = "+".join(step.name for step in steps if not is_default_training(step))
    values = {**settings, "method": method}
    named = {name: values[name] for name in (*names, "seed") if values[name] != ""}
    adapted = kind != "adapt" and any(isinstance(stage, Adapt) for stage in lineage)
    content = {"gives": node.stage.gives} if isinstance(node.stage, HeadInput) else {}
    return named | ({"adapted": True} if adapted else {}) | content
