"""From a plan to the outline that is kept of it."""

from collections.abc import Mapping, Sequence

from fsray.analysis.outline import Outline, OutlineCell, OutlineStage
from fsray.analysis.record import Heading
from fsray.analysis.search_records import SearchRecord
from fsray.config.dotted import Value
from fsray.stages.adapt import AdaptStatistics
from fsray.stages.episodic import EpisodicTraining
from fsray.stages.intake import Images
from fsray.stages.stage import Task
from fsray.stages.startup import Student
from fsray.study.plan import Plan


def outline_of(plan: Plan, heading: Heading, searches: Sequence[SearchRecord] = ()) -> Outline:
    fixed, cells = plan.grid.fixed, []
    names = ["backbone", "norm"] if len(plan.grid.values("backbone")) > 1 else ["norm"]
    stages: dict[str, OutlineStage] = {}
    for cell in plan.cells:
        own, lineage = plan.grid.own_settings(cell.axes), cell.lineage
        for key, task in lineage.items():
            if key not in stages:
                stages[key] = OutlineStage(task.stage.kind, _identity(task, fixed | own, names))
        baseline = cell.baseline.lineage if cell.baseline else ()
        cells.append(OutlineCell(own, list(lineage), list(baseline)))
    return Outline(
        heading, plan.grid.axes, fixed, cells, stages, plan.notes, plan.warnings, list(searches)
    )


def _identity(task: Task, settings: Mapping[str, Value], model: list[str]) -> dict[str, Value]:
    kind = task.stage.kind
    if kind == "evaluate":
        return {}
    if isinstance(task.stage, Images) and task.stage.dataset:
        return {"data": task.stage.dataset.name}
    if kind == "weights":
        return {"backbone": settings["backbone"]}
    if kind == "pretrain":
        return {name: settings[name] for name in (*model, "seed")}
    lineage = [each.stage for each in task.lineage.values()]
    names = [*model]
    if any(isinstance(stage, EpisodicTraining) for stage in lineage):
        names += ["method", "feature_wise", "source", "shots"]
    elif any(isinstance(stage, Student) for stage in lineage):
        names += ["method"]
    if "images" in task.parents:
        names += ["source" if getattr(task.stage, "domain", "") == "source" else "target"]
    adapted = kind != "adapt" and any(isinstance(stage, AdaptStatistics) for stage in lineage)
    identity = {name: settings[name] for name in (*names, "seed")}
    return identity | ({"adapted": True} if adapted else {})
