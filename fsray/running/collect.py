"""Reads an outline's results from the store, while its study runs and afterwards."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsray.engine.schedule import PRUNED
from fsray.errors import DamageError, counted
from fsray.fewshot.data.dataset import PIXELS_FILE
from fsray.fewshot.dotted import experiment_reader
from fsray.fewshot.results.accuracies import read_accuracies, read_scores
from fsray.fewshot.results.own_classes import standings
from fsray.results.cells import CellResult, spell_all, with_class_names
from fsray.results.outline import Outline
from fsray.results.record import StudyRecord
from fsray.settings import Value
from fsray.store.manifest import KINDS, Manifest
from fsray.store.store import Artifact, Store

_UPSAMPLING_LIMIT = 1.2  # the protocol's own resize enlarges by 1.15
_ODD_IMAGES = {
    "blank_images": (
        "image is of one colour or nearly black",
        "images are of one colour or nearly black",
    ),
    "strips": ("image is a thin strip", "images are thin strips"),
}


class Collector:
    """Remembers what is final, so that looking again costs little.

    What the store has for a key that `is_due` may be outdated, and is not read.
    """

    def __init__(
        self,
        outline: Outline,
        store: Store,
        is_due: Callable[[str], bool],
        errors: Mapping[str, str],
    ) -> None:
        self.outline, self.store, self._is_due, self._errors = outline, store, is_due, errors
        read = experiment_reader(outline.settings)
        self._experiments = [read(cell.settings) for cell in outline.cells]
        self._final: dict[int, CellResult] = {}
        # A baseline outside the grid is looked up once: this run will not make it.
        keys = {*outline.stages, *(key for cell in outline.cells for key in cell.baseline_stages)}
        self._artifacts = store.find_all(key for key in keys if not is_due(key))

    def cells(self) -> list[CellResult]:
        return self.some_cells(range(len(self.outline.cells)))

    def some_cells(self, indices: Sequence[int]) -> list[CellResult]:
        self._look_again()
        open_ones = [index for index in indices if index not in self._final]
        fresh = dict(zip(open_ones, self.store.files.map(self._result, open_ones), strict=True))
        return [fresh.get(index) or self._final[index] for index in indices]

    def shared_stages(self) -> Iterator[tuple[Manifest, dict[str, Value]]]:
        """Each finished stage before `evaluate`, with the settings that name it."""
        self._look_again()
        for key, stage in self.outline.stages.items():
            if (stage.kind != "evaluate" or stage.identity) and key in self._artifacts:
                yield self._artifacts[key].manifest, stage.identity

    def attempts(self) -> list[str]:
        """What names every artifact that is done. A stage that is done again gets a new one."""
        self._look_again()
        return [artifact.manifest.attempt for artifact in self._artifacts.values()]

    def record(
        self,
        run_ids: Mapping[str, str],
        computed: Container[str],
        interrupted: bool,
        seconds: float,
    ) -> StudyRecord:
        outline, cells = self.outline, self.cells()
        statuses = Counter(cell.status for cell in cells)
        summary = {
            "study": outline.heading.study,
            "preset": outline.heading.preset,
            "cells": {"finished": statuses["finished"], "failed": statuses["failed"]},
            "stages": self._stage_counts(computed),
            "interrupted": interrupted,
            "wall_seconds": seconds,
        }
        untuned_errors = {
            cell.name: error
            for cell, outlined in zip(cells, outline.cells, strict=True)
            if (error := next(filter(None, map(self._errors.get, outlined.untuned_stages)), ""))
        }
        if untuned_errors:
            summary["untuned_errors"] = untuned_errors
        inputs = [
            (str(next(iter(identity.values()))), stage)
            for stage, identity in self.shared_stages()
            if "content" in stage.settings
        ]
        notes = [*outline.notes, *(each.summary for each in outline.searches), *self.warnings()]
        ids = [run_ids.get(cell.key, "") for cell in cells]
        rest = outline.searches, outline.targets, {} if interrupted else self._pictures(cells)
        return StudyRecord(outline.heading, cells, notes, inputs, ids, summary, *rest)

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
            f"{identity['data']}: {counted(count, *words)}; `fsray data check` names them."
            for stage, identity in stages
            for fact, words in _ODD_IMAGES.items()
            if (count := stage.facts.get(fact))
        ]
        at_edge = [text for search in self.outline.searches for text in search.warnings]
        at_chance = [
            f"The training of {spell_all(identity)} stayed at "
            "chance, so its cells say nothing about the method. It may need more steps, or "
            "episodic.start=pretrained."
            for stage, identity in stages
            if stage.facts.get("at_chance")
        ]
        return self.outline.warnings + at_edge + upsampled + blank + at_chance

    def _look_again(self) -> None:
        new = (key for key in self.outline.stages if key not in self._artifacts)
        self._artifacts |= self.store.find_all([key for key in new if not self._is_due(key)])

    def _result(self, index: int) -> CellResult:
        cell, experiment = self.outline.cells[index], self._experiments[index]
        axes, key = {axis: cell.settings[axis] for axis in self.outline.axes}, cell.stages[-1]
        stages = self._manifests(cell.stages)
        if not stages:
            error = next(filter(None, map(self._errors.get, cell.stages)), None)
            if error and not error.endswith(PRUNED):  # a seed that was not needed is pruned
                return CellResult(axes, experiment, key, "failed", error)
            return CellResult(axes, experiment, key, "unfinished")
        try:
            accuracies = read_accuracies(folder := self.store.fetch(self._artifacts[key]))
        except DamageError as damage:
            return CellResult(axes, experiment, key, "failed", str(damage))
        baseline = self._manifests(cell.baseline_stages)
        untuned = self._untuned_accuracy(cell.untuned_stages)
        target = next(filter(None, map(self.outline.targets.get, cell.stages)), None)
        scores = with_class_names(read_scores(folder), target.classes if target else ())
        parts = stages, baseline, accuracies, untuned, scores
        result = CellResult(axes, experiment, key, "finished", "", *parts)
        if cell.untuned_stages and untuned is None:
            return result
        if baseline or not any(each in self.outline.stages for each in cell.baseline_stages[-1:]):
            self._final[index] = result
        return result

    def _pictures(self, cells: Sequence[CellResult]) -> dict[tuple[Value, int], NDArray[np.uint8]]:
        """Of the images that the best arm gets wrong most often, unless they have been cleared."""
        pictures = {}
        for cell in (each.best[0] for each in standings(cells, self.outline.targets)):
            key = next(each.key for each in cell.stages if each.key in self.outline.targets)
            with suppress(DamageError, OSError):
                pixels = np.load(
                    self.store.fetch(self._artifacts[key]) / PIXELS_FILE, mmap_mode="r"
                )
                for image in (each for *_, images in cell.fact("mistakes") for each in images):
                    pictures[cell.axes["target"], image] = np.array(pixels[image])
        return pictures

    def _untuned_accuracy(self, keys: Sequence[str]) -> float | None:
        with suppress(DamageError):
            if self._manifests(keys):
                return float(read_accuracies(self.store.fetch(self._artifacts[keys[-1]])).mean())
        return None

    def _manifests(self, keys: Iterable[str]) -> list[Manifest]:
        """Empty, unless all the stages are finished."""
        artifacts = [self._artifacts.get(key) for key in keys]
        return [artifact.manifest for artifact in artifacts if artifact] if all(artifacts) else []

    def _stage_counts(self, computed: Container[str]) -> dict[str, Any]:
        counts: dict[str, dict[str, int]] = {}
        for key, stage in self.outline.stages.items():
            count = counts.setdefault(stage.kind, {"computed": 0, "reused": 0})
            if key in self._artifacts:
                count["computed" if key in computed else "reused"] += 1
        return {kind: counts[kind] for kind in KINDS if kind in counts}


def done_stages(outline: Outline, store: Store) -> dict[str, Artifact]:
    """Those in the store that were made from the parents that it has now."""
    found, done = store.find_all(outline.stages), dict[str, Artifact]()
    for key in outline.stages:
        if artifact := found.get(key):
            roles = artifact.manifest.parents.items()
            if artifact.was_made_from({role: done[each] for role, each in roles if each in done}):
                done[key] = artifact
    return done
