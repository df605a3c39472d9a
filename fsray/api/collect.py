"""Reads a plan's results from the store, while it runs and afterwards."""

from collections.abc import Iterable, Iterator, Mapping

from fsray.analysis.cells import CellResult, spell_all
from fsray.config.dotted import Value, flatten
from fsray.engine.schedule import Schedule
from fsray.stages.adapt import AdaptStatistics
from fsray.stages.episodic import EpisodicTraining
from fsray.stages.inputs import Images
from fsray.stages.stage import Task
from fsray.stages.startup import Student
from fsray.store.episodes import read_accuracies
from fsray.store.manifest import Manifest
from fsray.store.store import Artifact, Store
from fsray.study.plan import Cell, Plan

_UPSAMPLING_LIMIT = 1.2  # the protocol's own resize enlarges by 1.15


class Collector:
    """Remembers what is final, so that looking again costs little."""

    def __init__(self, plan: Plan, store: Store, schedule: Schedule) -> None:
        self._plan, self._store, self._schedule = plan, store, schedule
        self._artifacts: dict[str, Artifact] = {}
        self._final: dict[int, CellResult] = {}

    def cells(self) -> list[CellResult]:
        errors = dict(self._schedule.errors)
        return [
            self._final.get(index) or self._result(index, cell, errors)
            for index, cell in enumerate(self._plan.cells)
        ]

    def shared_stages(self) -> Iterator[tuple[Manifest, dict[str, Value]]]:
        """Each finished stage before `evaluate`, with the settings that name it."""
        seen = {cell.task.key for cell in self._plan.cells}
        for cell in self._plan.cells:
            for key, task in cell.lineage.items():
                if key not in seen and (artifact := self._artifact(key)):
                    yield artifact.manifest, _identity(task, cell)
                seen.add(key)

    def warnings(self) -> list[str]:
        """The plan's, and those that only decoding or training could give."""
        stages = list(self.shared_stages())
        upsampled = [
            f"{identity['data']} is upsampled from about {stage.facts['native_size']} px to {side}."
            for stage, identity in stages
            if (side := stage.settings.get("side"))
            and side > _UPSAMPLING_LIMIT * stage.facts["native_size"]
        ]
        blank = [
            f"{identity['data']}: {count:,} images are of one colour or nearly black; "
            f"`fsray data check` names them."
            for stage, identity in stages
            if (count := stage.facts.get("blank_images"))
        ]
        at_chance = [
            f"The training of {spell_all(identity)} stayed at "
            "chance, so its cells say nothing about the method. It may need more steps, or "
            "episodic.start=pretrained."
            for stage, identity in stages
            if stage.facts.get("at_chance")
        ]
        return self._plan.warnings + upsampled + blank + at_chance

    def _result(self, index: int, cell: Cell, errors: Mapping[str, str]) -> CellResult:
        key = cell.task.key
        stages = self._manifests(cell.lineage)
        if not stages:
            failures = [errors[stage] for stage in cell.lineage if stage in errors]
            if failures:
                return CellResult(cell.axes, cell.experiment, key, "failed", failures[0])
            return CellResult(cell.axes, cell.experiment, key, "unfinished")
        baseline = self._manifests(cell.baseline.lineage) if cell.baseline else []
        accuracies = read_accuracies(self._artifacts[key].folder)
        result = CellResult(
            cell.axes, cell.experiment, key, "finished", "", stages, baseline, accuracies
        )
        if baseline or not cell.baseline or cell.baseline.key not in self._plan.tasks:
            self._final[index] = result
        return result

    def _manifests(self, keys: Iterable[str]) -> list[Manifest]:
        """None, unless all the stages are finished."""
        artifacts = [self._artifact(key) for key in keys]
        return [artifact.manifest for artifact in artifacts if artifact] if all(artifacts) else []

    def _artifact(self, key: str) -> Artifact | None:
        if key in self._plan.pending and key not in self._schedule.finished:
            return None  # what the store has for it may be outdated
        if key not in self._artifacts and (artifact := self._store.find(key)):
            self._artifacts[key] = artifact
        return self._artifacts.get(key)


def _identity(task: Task, cell: Cell) -> dict[str, Value]:
    settings, kind = flatten(cell.experiment), task.stage.kind
    if isinstance(task.stage, Images) and task.stage.dataset:
        return {"data": task.stage.dataset.name}
    if kind == "weights":
        return {"backbone": settings["backbone"]}
    if kind == "pretrain":
        return {name: settings[name] for name in ("norm", "seed")}
    lineage = [each.stage for each in task.lineage.values()]
    names = ["norm"]
    if any(isinstance(stage, EpisodicTraining) for stage in lineage):
        names += ["method", "feature_wise", "source", "shots"]
    elif any(isinstance(stage, Student) for stage in lineage):
        names += ["method"]
    if "images" in task.parents:
        names += ["source" if getattr(task.stage, "domain", "") == "source" else "target"]
    adapted = kind != "adapt" and any(isinstance(stage, AdaptStatistics) for stage in lineage)
    identity = {name: settings[name] for name in (*names, "seed")}
    return identity | ({"adapted": True} if adapted else {})
