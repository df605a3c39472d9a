"""Reads a plan's results from the store, while it runs and afterwards."""

from collections.abc import Iterator, Mapping

from fsray.analysis.cells import CellResult
from fsray.config.dotted import Value, flatten
from fsray.engine.schedule import Schedule
from fsray.stages.inputs import Images
from fsray.stages.stage import Task
from fsray.store.disk import Artifact, Store
from fsray.store.episodes import read_accuracies
from fsray.store.manifest import Manifest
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
            for key, task in cell.task.lineage.items():
                if key not in seen and (artifact := self._artifact(key)):
                    yield artifact.manifest, _identity(task, cell)
                seen.add(key)

    def warnings(self) -> list[str]:
        """The plan's, and those that only decoding could give."""
        upsampled = [
            f"{identity['data']} is upsampled from about {stage.facts['native_size']} px to {side}."
            for stage, identity in self.shared_stages()
            if (side := stage.settings.get("side"))
            and side > _UPSAMPLING_LIMIT * stage.facts["native_size"]
        ]
        blank = [
            f"{identity['data']}: {count:,} images are of one colour or nearly black; "
            f"`fsray data check` names them."
            for stage, identity in self.shared_stages()
            if (count := stage.facts.get("blank_images"))
        ]
        return self._plan.warnings + upsampled + blank

    def _result(self, index: int, cell: Cell, errors: Mapping[str, str]) -> CellResult:
        key = cell.task.key
        stages = self._lineage(cell.task)
        if not stages:
            failures = [errors[stage] for stage in cell.task.lineage if stage in errors]
            if failures:
                return CellResult(cell.axes, cell.experiment, key, "failed", failures[0])
            return CellResult(cell.axes, cell.experiment, key, "unfinished")
        baseline = self._lineage(cell.baseline) if cell.baseline else []
        accuracies = read_accuracies(self._artifacts[key].folder)
        result = CellResult(
            cell.axes, cell.experiment, key, "finished", "", stages, baseline, accuracies
        )
        if baseline or not cell.baseline or cell.baseline.key not in self._plan.tasks:
            self._final[index] = result
        return result

    def _lineage(self, task: Task) -> list[Manifest]:
        """The manifests of a task and its ancestors, or none unless all are finished."""
        artifacts = [self._artifact(key) for key in task.lineage]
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
    names = ["norm", "seed"] if kind == "pretrain" else ["norm", "target", "seed"]
    adapted = kind == "features" and task.parents["encoder"].stage.kind == "adapt"
    return {name: settings[name] for name in names} | ({"adapted": True} if adapted else {})
