"""From a plan to the outline that is kept of it."""

from collections.abc import Mapping, Sequence

from fsray.analysis.outline import Outline, OutlineCell, OutlineStage
from fsray.analysis.record import Heading
from fsray.analysis.search_records import SearchRecord
from fsray.config.dotted import Value
from fsray.methods.method import is_default_training
from fsray.stages.adapt import Adapt
from fsray.stages.intake import Images
from fsray.stages.stage import StepStage, Task
from fsray.stages.train_episodes import EpisodicTraining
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
    lineage = [each.stage for each in task.lineage.values()]
    is_episodic = any(isinstance(stage, EpisodicTraining) for stage in lineage)
    names = [*model, "method", *("feature_wise", "source", "shots") * is_episodic]
    if "images" in task.parents and kind != "pretrain":
        names += ["source" if getattr(task.stage, "domain", "") == "source" else "target"]
    # Methods share a stage, so it is named by the steps that have led to it.
    steps = (stage.step for stage in lineage if isinstance(stage, StepStage))
    method = "+".join(step.name for step in steps if not is_default_training(step))
    values = {**settings, "method": method}
    identity = {name: values[name] for name in (*names, "seed") if values[name] != ""}
    adapted = kind != "adapt" and any(isinstance(stage, Adapt) for stage in lineage)
    return identity | ({"adapted": True} if adapted else {})
