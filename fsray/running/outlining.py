"""From a plan to the outline that is kept of it."""

from collections.abc import Container, Mapping, Sequence

from fsray.engine.stage import Node
from fsray.fewshot.methods.method import is_default_training
from fsray.fewshot.planning.cell import FewShotCell, cells_of
from fsray.fewshot.planning.names_read import names_read
from fsray.fewshot.results.image_sampling import TargetImages
from fsray.fewshot.settings import ALL
from fsray.fewshot.stages.adapt import Adapt
from fsray.fewshot.stages.head_inputs import HeadInput
from fsray.fewshot.stages.intake import Images
from fsray.fewshot.stages.stage import StepStage
from fsray.fewshot.stages.train_episodes import EpisodicTraining
from fsray.results.outline import Outline, OutlineCell, OutlineStage
from fsray.results.record import Heading
from fsray.search.records import SearchRecord
from fsray.settings import Value
from fsray.study.plan import Plan


def outline_of(plan: Plan, heading: Heading, searches: Sequence[SearchRecord] = ()) -> Outline:
    fixed, cells = plan.grid.fixed, []
    names = ["backbone", "norm"] if len(plan.grid.values("backbone")) > 1 else ["norm"]
    stages: dict[str, OutlineStage] = {}
    targets: dict[str, TargetImages] = {}
    given = {key for key, node in plan.nodes.items() if _gives_weights(node)}
    for cell in cells_of(plan):
        own, lineage = plan.grid.own_settings(cell.axes), cell.lineage
        for key, node in lineage.items():
            if key not in stages:
                stages[key] = OutlineStage(node.stage.kind, _identity(node, fixed | own, names))
        if cell.experiment.ways == ALL or not given.isdisjoint(lineage):
            targets |= _target_of(cell, known=targets)
        baseline = cell.baseline.lineage if cell.baseline else ()
        untuned = cell.untuned.node.lineage if cell.untuned else {}
        reads = names_read(cell)
        cells.append(OutlineCell(own, list(lineage), list(baseline), list(untuned), reads))
    for cell, outlined in zip(cells_of(plan), cells, strict=True):
        for key, node in cell.untuned.node.lineage.items() if cell.untuned else ():
            if key not in stages:
                identity = _identity(node, fixed | outlined.settings, names) or cell.axes
                stages[key] = OutlineStage(node.stage.kind, identity | {"tuned": False})
    words = plan.notes, plan.warnings
    return Outline(
        heading, plan.grid.axes, fixed, cells, stages, *words, list(searches), targets=targets
    )


def _gives_weights(node: Node) -> bool:
    return node.stage.kind == "weights" and "seed" not in node.stage.keyed_settings


def _target_of(cell: FewShotCell, known: Container[str]) -> dict[str, TargetImages]:
    target, lineage = cell.datasets.target.dataset, cell.lineage.items()
    key = next((k for k, node in lineage if getattr(node.stage, "dataset", None) is target), "")
    if target is None or not key or key in known:
        return {}
    groups = None if target.groups is None else target.groups.tolist()
    return {key: TargetImages(target.labels.tolist(), groups, target.classes)}


def _identity(node: Node, settings: Mapping[str, Value], model: list[str]) -> dict[str, Value]:
    kind = node.stage.kind
    if kind == "evaluate":
        return {}
    if isinstance(node.stage, Images) and node.stage.dataset:
        return {"data": node.stage.dataset.name}
    if kind == "weights":
        return {"backbone": settings["backbone"]}
    lineage = [each.stage for each in node.lineage.values()]
    is_episodic = any(isinstance(stage, EpisodicTraining) for stage in lineage)
    names = [*model, "method", *("feature_wise", "source", "shots") * is_episodic]
    if ("images" in node.parents and kind != "pretrain") or isinstance(node.stage, HeadInput):
        names += ["source" if getattr(node.stage, "domain", "") == "source" else "target"]
    # Methods share a stage, so it is named by the steps that have led to it.
    steps = (step for stage in lineage if isinstance(stage, StepStage) for step in stage.steps)
    method = "+".join(step.name for step in steps if not is_default_training(step))
    values = {**settings, "method": method}
    identity = {name: values[name] for name in (*names, "seed") if values[name] != ""}
    adapted = kind != "adapt" and any(isinstance(stage, Adapt) for stage in lineage)
    content = {"gives": node.stage.gives} if isinstance(node.stage, HeadInput) else {}
    return identity | ({"adapted": True} if adapted else {}) | content
