"""All that is known of one run of a study. Every table, figure and page follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fsray.fewshot.results.image_sampling import Targets, image_noise
from fsray.fewshot.results.published_tables import PublishedTable
from fsray.fewshot.settings import ALL, STANDING_AXES
from fsray.report.paper import PaperForm
from fsray.results.cells import (
    CellResult,
    Pair,
    groups,
    has_fixed_weights,
    met_same_episodes,
    values_of,
)
from fsray.results.frames import cell_frame, episode_frame
from fsray.results.recipe import Recipe
from fsray.results.verdicts import Rounds, judge, with_seeds
from fsray.search.records import SearchRecord
from fsray.settings import Value
from fsray.stats import effects
from fsray.stats.differences import STATISTICS, paired_samples
from fsray.stats.paired import for_these_images, paired_tests
from fsray.stats.power import seeds_needed
from fsray.store.manifest import Manifest
from fsray.study.claims import Claim


@dataclass(frozen=True)
class Heading:
    """What a study declares, and how its grid stands to the published protocol."""

    study: str
    preset: str
    question: str
    protocol_note: str
    baseline: dict[str, Value] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    published: list[PublishedTable] = field(default_factory=list)
    rounds: Rounds | None = None  # with --until-resolved
    goal: float | None = None  # a balanced accuracy
    # No result depends on these.
    meanings: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)  # by axis
    paper: PaperForm = field(default_factory=PaperForm, compare=False)
    recipe: Recipe | None = field(default=None, compare=False)

    @property
    def title(self) -> str:
        return f"{self.study}, {self.preset} preset"


@dataclass(frozen=True, eq=False)
class StudyRecord:
    heading: Heading
    cells: Sequence[CellResult]
    notes: Sequence[str] = ()
    inputs: Sequence[tuple[str, Manifest]] = ()  # the data sets and fixed weights, by name
    run_ids: Sequence[str] = ()  # one for each cell, or none
    summary: dict[str, Any] = field(default_factory=dict)
    searches: Sequence[SearchRecord] = ()
    targets: Targets = field(default_factory=dict)  # of cells with fixed weights or all classes
    # Of the commonest mistakes, by target and image. They are never stored.
    pictures: Mapping[tuple[Value, int], NDArray[np.uint8]] = field(default_factory=dict)

    @cached_property
    def first_round(self) -> "StudyRecord":
        """With the seeds that every cell has. Only these can be averaged over several points."""
        if not (rounds := self.heading.rounds):
            return self
        cells = with_seeds(self.cells, rounds.seeds[: rounds.first])
        return replace(self, heading=replace(self.heading, rounds=None), cells=cells, run_ids=())

    @cached_property
    def values(self) -> dict[str, list[Value]]:
        """The values of each axis."""
        return {axis: values_of(self.cells, axis) for axis in self.cells[0].axes}

    @property
    def axes(self) -> list[str]:
        """Without the seed, whose values are replicates."""
        return [axis for axis in self.values if axis != "seed"]

    @property
    def arm_axes(self) -> list[str]:
        return [axis for axis in self.values if axis not in STANDING_AXES]

    @property
    def varied_arm_axes(self) -> list[str]:
        return [axis for axis in self.arm_axes if len(self.values[axis]) > 1]

    @cached_property
    def common_settings(self) -> dict[str, Value]:
        """Those that are no axis, and that no axis brings with it."""
        first = self.cells[0].settings.items()
        shared = set(first).intersection(*(cell.settings.items() for cell in self.cells))
        return {
            key: value for key, value in first if (key, value) in shared and key not in self.values
        }

    @cached_property
    def by_point(self) -> dict[tuple[Value, ...], list[CellResult]]:
        """The seeds of each combination of `axes`."""
        return groups(self.cells, self.axes)

    @cached_property
    def stages(self) -> list[Manifest]:
        """Those of the finished cells, each once."""
        return list({stage.key: stage for cell in self.cells for stage in cell.stages}.values())

    @cached_property
    def frame(self) -> pd.DataFrame:
        return cell_frame(self.cells, self.run_ids, self.heading.preset)

    @cached_property
    def episodes(self) -> pd.DataFrame:
        return episode_frame(self.cells, self.heading.preset)

    @cached_property
    def is_of_all_classes(self) -> bool:
        """Such a study asks how to label a user's images, and not about a paper or a baseline."""
        return all(cell.experiment.ways == ALL for cell in self.cells)

    @cached_property
    def reference(self) -> dict[str, Value]:
        """The part of the baseline that the grid has, beside other values to compare with it."""
        return {
            axis: value
            for axis, value in self.heading.baseline.items()
            if axis in self.axes and value in self.values[axis] and len(self.values[axis]) > 1
        }

    @cached_property
    def differences(self) -> pd.DataFrame:
        """Each arm against `reference`, for every target and shot count."""
        if not self.reference:
            return pd.DataFrame(columns=[*self.axes, *STATISTICS, "episode_ci95", "same_episodes"])
        arms, samples = paired_samples(self.frame, self.axes, self.reference)
        rows = [self._pairs(point) for point in arms.itertuples(index=False, name=None)]
        samples = samples.assign(
            # A seed that one side was never meant to have is not missing.
            missing=[len(pairs) for pairs in rows] - samples["by_seed"].map(len),
            idle=[bool(pairs) and all(a.repeats(b) for a, b in pairs) for pairs in rows],
            looked=[bool(self.heading.rounds) and self._was_watched(pairs) for pairs in rows],
        ).join(pd.DataFrame(image_noise(pairs, self.targets) for pairs in rows))
        tests = paired_tests(samples).assign(seeds_needed=seeds_needed)
        noise = pd.DataFrame(map(_episode_noise, rows), columns=["episode_ci95", "same_episodes"])
        return arms.join([tests[list(STATISTICS)], noise, for_these_images(samples)])

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        trials = {tuple(axes.items()): e.budget for e in self.searches for axes in e.cells}
        budgets = {cell: trials.get(tuple(cell.axes.items()), 0) for cell in self.cells}
        return judge(self.heading.claims, self.cells, budgets, self.targets, self.heading.rounds)

    @cached_property
    def full_grid(self) -> tuple[pd.DataFrame, list[tuple[str, object]]]:
        """The cells that `effects` is of, and the axis values that it leaves out."""
        return effects.complete_part(self.first_round.frame, self.axes)

    @cached_property
    def effects(self) -> pd.DataFrame:
        return effects.effects(self.full_grid[0], self.axes)

    def _pairs(self, point: tuple[Value, ...]) -> list[Pair]:
        """Its cells, each with that of its seed in the baseline arm."""
        base = (dict(zip(self.axes, point, strict=True)) | self.reference).values()
        partners = {cell.axes["seed"]: cell for cell in self.by_point.get(tuple(base), ())}
        seeds = ((cell, cell.axes["seed"]) for cell in self.by_point[point])
        return [(cell, partners[seed]) for cell, seed in seeds if seed in partners]

    def _was_watched(self, pairs: Sequence[Pair]) -> bool:
        """Whether claims could have added seeds to both sides."""
        if not pairs or all(map(has_fixed_weights, pairs[0])):
            return False
        return all(any(_is_about(each, cell) for each in self.heading.claims) for cell in pairs[0])


def _is_about(claim: Claim, cell: CellResult) -> bool:
    return cell.has(claim.where) and (cell.has(claim.arm) or cell.has(claim.versus))


def _episode_noise(pairs: Sequence[Pair]) -> tuple[float, bool | None]:
    """The 95% interval that the episodes alone give a difference, for these trained models."""
    variances, paired = [], []
    for cell, partner in pairs:
        if cell.accuracies is None or partner.accuracies is None:
            continue
        paired.append(met_same_episodes(cell, partner))
        one, other = cell.by_episode["accuracy"], partner.by_episode["accuracy"]
        samples = [one - other] if paired[-1] else [one, other]
        variances.append(sum(sample.var() / len(sample) for sample in samples))
    if not variances:
        return np.nan, None
    return 1.96 * np.sqrt(sum(variances)) / len(variances), all(paired)
