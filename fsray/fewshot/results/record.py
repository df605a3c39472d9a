"""A few-shot study's record: its episodes, its targets' images and the published tables."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray

from fsray.errors import DamageError, InputError, counted
from fsray.fewshot.data.dataset import PIXELS_FILE
from fsray.fewshot.dotted import flatten
from fsray.fewshot.results.accuracies import EPISODES_FILE, read_accuracies, read_scores
from fsray.fewshot.results.cell import (
    KINDS,
    FewShotResult,
    TargetImages,
    met_same_episodes,
    spell_all,
    with_class_names,
)
from fsray.fewshot.results.metric_names import ACCURACY, MEASURES, METRICS, metric_named
from fsray.fewshot.results.own_classes import rankings
from fsray.fewshot.results.predictions import BULK_FILES, read_metric
from fsray.fewshot.results.published_tables import PublishedTable
from fsray.fewshot.settings import TEST_AXES, Experiment
from fsray.results.heading import Heading
from fsray.results.record import Fetch, NamedStages, StudyRecord
from fsray.results.record_files import read_record
from fsray.settings import Value
from fsray.study.metrics import Metric

if TYPE_CHECKING:
    from fsray.fewshot.exhibits.presentation import FewShotPresentation

_UPSAMPLING_LIMIT = 1.2  # the protocol's own resize enlarges by 1.15
_ODD_IMAGES = {
    "blank_images": (
        "image is of one colour or nearly black",
        "images are of one colour or nearly black",
    ),
    "strips": ("image is a thin strip", "images are thin strips"),
}


@dataclass(frozen=True)
class FewShotHeading(Heading):
    task: str = "fewshot"
    metric: Metric = ACCURACY
    test_axes: tuple[str, ...] = TEST_AXES
    kinds: tuple[str, ...] = KINDS
    published: list[PublishedTable] = field(default_factory=list)
    goal: float | None = None  # a balanced accuracy
    own_metrics: list[str] = field(default_factory=list, compare=False)
    # Of cells with fixed weights or all classes, by the key of their `images` stage.
    targets: dict[str, TargetImages] = field(default_factory=dict, compare=False)

    def unit_of(self, metric: str) -> str:
        if metric in self.own_metrics:
            return ""
        return "%" if metric.endswith(("percent", "ci95")) else metric_named(metric).unit

    def images_key(self, cell: FewShotResult) -> str:
        return next((stage.key for stage in cell.stages if stage.key in self.targets), "")


@dataclass(frozen=True, eq=False)
class FewShotRecord(StudyRecord):
    HEADING = FewShotHeading
    CELL = FewShotResult
    DEFAULTS: ClassVar[Mapping[str, Value]] = flatten(Experiment())
    FILES = (EPISODES_FILE,)
    UNREAD = BULK_FILES
    DATA = ("source", "target")
    WEIGHTS = ("backbone",)

    heading: FewShotHeading
    cells: Sequence[FewShotResult]
    # Of the commonest mistakes, by target and image. They are never stored.
    pictures: Mapping[tuple[Value, int], NDArray[np.uint8]] = field(default_factory=dict)

    @classmethod
    def read_cell(cls, cell: FewShotResult, heading: FewShotHeading, fetch: Fetch) -> FewShotResult:
        folder, images = fetch(cell.result_key), heading.targets.get(heading.images_key(cell))
        scores = with_class_names(read_scores(folder), images.classes if images else ())
        for stage in cell.own_metrics.values():
            scores |= read_metric(fetch(stage.key))
        return replace(cell, accuracies=read_accuracies(folder), scores=scores, images=images)

    @classmethod
    def warnings_on(cls, stages: NamedStages) -> Iterable[str]:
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
        at_chance = [
            f"The training of {spell_all(identity)} stayed at "
            "chance, so its cells say nothing about the method. It may need more steps, or "
            "episodic.start=pretrained."
            for stage, identity in stages
            if stage.facts.get("at_chance")
        ]
        return dict.fromkeys(upsampled + blank + at_chance)

    def with_shared_stages(self, stages: NamedStages, fetch: Fetch) -> Self:
        """Adds the inputs, and any images that the store has of the best arm's mistakes."""
        inputs = [
            (str(next(iter(identity.values()))), stage)
            for stage, identity in stages
            if "content" in stage.settings
        ]
        pictures = {}
        for ranking in () if self.summary["interrupted"] else rankings(self.cells):
            cell = ranking.best[0]
            with suppress(DamageError, OSError):
                pixels = np.load(fetch(self.heading.images_key(cell)) / PIXELS_FILE, mmap_mode="r")
                for image in (each for *_, images in cell.fact("mistakes") for each in images):
                    pictures[cell.axes["target"], image] = np.array(pixels[image])
        return replace(self, inputs=inputs, pictures=pictures)

    def own_files(self) -> tuple[dict[str, bytes], Any]:
        """The file of episodes, and each cell's count and mean to match it to the record."""
        kept = [
            (0 if cell.accuracies is None else len(cell.accuracies), cell.metrics.get("accuracy"))
            for cell in self.cells
        ]
        return {EPISODES_FILE: self.episodes.to_parquet(index=False)}, kept

    def with_own_files(self, files: Mapping[str, bytes], kept: Any) -> Self | None:
        try:
            episodes = pyarrow.parquet.ParquetFile(BytesIO(files[EPISODES_FILE]))
            names = episodes.schema_arrow.names
            table = episodes.read(names[names.index("episode") + 1 :])
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(error) from None
        ends = np.cumsum([count for count, _ in kept])
        scores = {name: np.split(table[name].to_numpy(), ends) for name in table.column_names}
        *accuracies, rest = scores.pop("accuracy")
        if len(rest) or not all(
            len(own) == count and (mean is None or abs(own.mean() - mean) < 1e-9)
            for own, (count, mean) in zip(accuracies, kept, strict=True)
        ):
            return None
        cells = [
            replace(
                cell,
                accuracies=own if cell.status == "finished" else None,
                scores={name: e[at] for name, e in scores.items() if not np.isnan(e[at]).all()},
                images=self.heading.targets.get(self.heading.images_key(cell)),
            )
            for at, (cell, own) in enumerate(zip(self.cells, accuracies, strict=True))
        ]
        _ = [cell.experiment for cell in cells]  # refuses damaged settings now
        return replace(self, cells=cells)

    @property
    def own_results(self) -> dict[str, Any]:
        return {"episodes": self.episodes}

    @cached_property
    def shown(self) -> "FewShotPresentation":
        from fsray.fewshot.exhibits.presentation import FewShotPresentation

        return FewShotPresentation(self)

    @cached_property
    def episodes(self) -> pd.DataFrame:
        """A row for each episode of each cell."""
        cells = self.cells
        accuracies = [np.empty(0) if cell.accuracies is None else cell.accuracies for cell in cells]
        axes = pd.DataFrame(cell.axes for cell in cells)
        # A Parquet column has one type, and `shots` can be both 5 and "variable".
        axes = axes.astype({axis: str for axis in axes if axes[axis].dtype == object})
        rows = axes.index.repeat([len(each) for each in accuracies])
        frame = axes.loc[rows].reset_index(drop=True)
        frame["episode"] = np.concatenate([np.arange(len(each)) for each in accuracies])
        frame["accuracy"] = np.concatenate(accuracies)
        scores = {
            name: np.concatenate(
                [
                    cell.scores.get(name, np.full(len(each), np.nan))
                    for cell, each in zip(cells, accuracies, strict=True)
                ]
            )
            for name in dict.fromkeys(name for cell in cells for name in cell.scores)
        }
        frame = frame.join(pd.DataFrame(scores))
        frame.attrs = {"preset": self.heading.preset}
        frame.attrs.update(self.stopping_rule.items())
        return frame

    def _measure_columns(self) -> tuple[Sequence[str], Sequence[str]]:
        found = dict.fromkeys(name for cell in self.cells for name in cell.measures)
        later = [name for name in MEASURES[len(METRICS) :] if name in found]
        later += (name for name in found if name not in MEASURES)
        first = list(dict.fromkeys([self.heading.metric.name, *METRICS]))
        return first, [name for name in later if name not in first]

    def _own_columns(self, cell: FewShotResult) -> dict[str, object]:
        """A cell's few-shot columns. An axis `transductive` says only what was asked for."""
        name = "ran_transductive" if "transductive" in cell.axes else "transductive"
        on_split = cell.experiment.has_fixed_split
        labels = {"validation_labels": cell.validation_labels} if on_split else {}
        rounding = {} if "precision" in cell.axes else {"precision": cell.experiment.precision}
        return {name: cell.is_marked, **rounding, **labels}

    def _difference_columns(self) -> pd.DataFrame:
        rows = (_episode_noise(e, self.heading.metric.name) for e in self.compared.values())
        return pd.DataFrame(rows, columns=["episode_ci95", "same_episodes"])


def few_shot_record(folder: Path) -> FewShotRecord:
    if not isinstance(record := read_record(folder), FewShotRecord):
        raise InputError(
            f"{folder} holds the results of a {record.heading.task} study, with no encoder."
        )
    return record


def _episode_noise(pairs: Sequence[Any], metric: str) -> tuple[float, bool | None]:
    """The 95% interval that the episodes alone give a difference, for these trained models."""
    variances, paired = [], []
    for cell, partner in pairs:
        if metric not in cell.by_episode or metric not in partner.by_episode:
            continue
        paired.append(met_same_episodes(cell, partner))
        if not cell.has_drawn_episodes:  # whose noise would not average out over seeds either
            return np.nan, paired[-1]
        one, other = cell.by_episode[metric], partner.by_episode[metric]
        samples = [one - other] if paired[-1] else [one, other]
        variances.append(sum(np.nanvar(sample) / np.isfinite(sample).sum() for sample in samples))
    if not variances:
        return np.nan, None
    return 1.96 * np.sqrt(sum(variances)) / len(variances), all(paired)
