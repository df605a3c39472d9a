"""The pairs of cells that a claim is about, and their differences by seed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from fsray.errors import agreeing, counted
from fsray.fewshot.results.image_sampling import Targets, image_noise
from fsray.report import wording
from fsray.results.cells import (
    CellResult,
    Pair,
    has_fixed_weights,
    is_score,
    met_same_episodes,
    spell_all,
    values_of,
)
from fsray.results.time_ratios import is_timed_once, timed_unlike
from fsray.stats.paired import Floats, of_complete
from fsray.stats.timings import ran_unlike
from fsray.study.claims import Claim

Trials = Mapping[CellResult, int]  # of the search that tuned each cell


@dataclass(frozen=True)
class Contrast:
    claim: Claim
    others: list[str]  # the axes on which cells are paired
    pairs: list[Pair]
    # Pairs that are one computation in every seed are left out, or their zeros would dilute it.
    repeats: int
    unpaired: int
    targets: Targets

    @classmethod
    def of(
        cls, claim: Claim, cells: Sequence[CellResult], targets: Targets, as_planned: bool = False
    ) -> Self:
        """With `as_planned`, no result has a part in which pairs it has."""
        others = [axis for axis in cells[0].axes if axis not in claim.arm]
        eligible = [cell for cell in cells if cell.has(claim.where)]
        arm, versus = (
            {cell.at(others): cell for cell in eligible if cell.has(side)}
            for side in (claim.arm, claim.versus)
        )
        found = [(cell, versus[point]) for point, cell in arm.items() if point in versus]
        axes = [axis for axis in others if axis != "seed"]
        # Equal predictions can come with other confidences.
        in_cost = claim.column == "calibration_error" or not (
            is_score(claim.column) or claim.column == "ci95"
        )
        differing = {
            one.at(axes) for one, other in found if not one.repeats(other, in_cost or as_planned)
        }
        pairs = [pair for pair in found if pair[0].at(axes) in differing]
        unpaired = len(arm) + len(versus) - 2 * len(found)
        return cls(claim, others, pairs, len(found) - len(pairs), unpaired, targets)

    @property
    def cells(self) -> list[CellResult]:
        return [cell for pair in self.pairs for cell in pair]

    @cached_property
    def by_seed(self) -> Floats:
        """The mean difference of each seed that is complete."""
        differences = pd.Series(self._values[:, 0] - self._values[:, 1]).mask(self._is_unlike)
        seeds = [cell.axes["seed"] for cell, _ in self.pairs]
        means = of_complete(differences.groupby(seeds), "mean")
        if is_timed_once(self.pairs, self.claim.column):
            means = pd.Series([means.mean()])
        return np.asarray(means.dropna(), np.float64)

    @cached_property
    def missing(self) -> int:
        return int(np.isnan(self._values).sum() + self._is_unlike.sum())

    @cached_property
    def is_of_fixed_weights(self) -> bool:
        done = [cell for cell in self.cells if cell.status == "finished"]
        return is_score(self.claim.column) and bool(done) and all(map(has_fixed_weights, done))

    @property
    def gains_from_seeds(self) -> bool:
        is_one_timing = is_timed_once(self.pairs, self.claim.column)
        return bool(self.pairs) and not self.is_of_fixed_weights and not is_one_timing

    @cached_property
    def sample(self) -> dict[str, Any]:
        """As `paired_tests` takes it."""
        return {
            "by_seed": self.by_seed,
            "missing": self.missing,
            "margin": self.claim.margin or 0,
            "negligible": self.claim.negligible or 0,
            "exact": "flops" in self.claim.column,
            **image_noise(
                self.pairs if self.is_of_fixed_weights else (), self.targets, self.claim.column
            ),
        }

    @property
    def text(self) -> str:
        """What was compared, which a narrowed grid can make less than what was claimed."""
        claim, cells = self.claim, [cell for cell, _ in self.pairs]
        keys = [key for key in dict.fromkeys([*self.others, *claim.where]) if key != "seed"]
        values = {key: values_of(cells, key) for key in keys} if cells else claim.where
        arms = f"{spell_all(claim.arm)} − {spell_all(claim.versus)}"
        return f"{arms}, over {wording.scope(values, 10)}" if values else arms

    def remarks(self, trials: Trials) -> Iterator[str]:
        pairs, cells, metric = self.pairs, self.cells, self.claim.column
        if not pairs:
            same = (
                "the two arms are one computation or always score alike, so comparing them is no "
                "evidence"
            )
            yield same if self.repeats else "this grid has no such pair of cells"
            return
        if self.repeats:
            be = agreeing(self.repeats, "is")
            yield f"{counted(self.repeats, 'pair')} of cells {be} one computation and {be} left out"
        if self.unpaired:
            lone = counted(self.unpaired, "cell has", "cells have")
            be = agreeing(self.unpaired, "is")
            yield f"{lone} no counterpart in the grid and {be} left out"
        if absent := np.isnan(self._values).sum():
            have = agreeing(absent, "has")
            yield f"no verdict while {absent:,} of its {len(cells):,} cells {have} no {metric}"
        if unequal := [(trials[a], trials[b]) for a, b in pairs if trials[a] != trials[b]]:
            ours, theirs = unequal[0]
            budget = counted(ours, "trial")
            yield f"the arms were not tuned alike: {budget} of a search against {theirs}"
        if metric.startswith("adaptation"):
            yield "these costs come from fitting many episodes at once, unlike a paper's timings"
        if unlike := sum(timed_unlike(pairs, metric)):
            yield (
                f"{unlike:,} of its {counted(len(pairs), 'pair')} of cells "
                f"{agreeing(unlike, 'was')} not timed alike ({wording.TIMED_ALIKE})"
            )
        if is_timed_once(pairs, metric):
            yield "all seeds share a stage that was timed once, so they count as one measurement"
        if not is_score(metric):
            return
        if any(cell.fact("transductive") for cell in cells):
            yield "some cells are transductive"
        if mixed := sum(ran_unlike(a.stages, b.stages) for a, b in pairs):
            share = f"{mixed:,} of its {counted(len(pairs), 'pair')}"
            yield f"in {share} the arms ran on different devices or versions of torch or timm"
        if any(a.stages and b.stages and not met_same_episodes(a, b) for a, b in pairs):
            yield "the arms met different episodes, and are paired by seed only"
        if self.is_of_fixed_weights:
            is_general = self.sample["image_variance"] > 0
            scope = "new images of the same kind" if is_general else "these images only"
            yield "the weights are fixed, so the seeds do not measure the variance of base training"
            yield f"the test is for {scope}"
        elif any(has_fixed_weights(one) and has_fixed_weights(other) for one, other in pairs):
            yield "only some of its cells have fixed weights, so the test is for these images only"

    @cached_property
    def _values(self) -> Floats:
        values = [cell.measures.get(self.claim.column, np.nan) for cell in self.cells]
        return np.array(values, float).reshape(-1, 2)

    @cached_property
    def _is_unlike(self) -> Any:
        is_unlike = np.array(timed_unlike(self.pairs, self.claim.column), bool)
        return is_unlike & ~np.isnan(self._values).any(axis=1)
