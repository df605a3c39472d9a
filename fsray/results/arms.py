"""Each arm as a whole: its accuracy, its difference from the baseline's and its overhead."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from fsray.fewshot.results.image_sampling import Targets, image_noise
from fsray.results.cells import TIME_RATIOS, CellResult, Pair, groups, over_seeds
from fsray.results.record import StudyRecord
from fsray.results.time_ratios import time_ratio
from fsray.settings import Value
from fsray.stats.paired import paired_tests

TASK = ("target", "shots")
_PAIRED_BY = (*TASK, "seed")
# An arm's figures, and the cells' measures that they are means of.
_MEANS = {
    "flops_ratio": "adaptation_flops_overhead",
    "time_ratio": "adaptation_overhead",
    "cell_seconds": "adaptation_seconds",
    "train_flops_ratio": "train_flops_overhead",
    "train_time_ratio": "train_overhead",
    "mean_train_seconds": "train_seconds",
    "mean_balanced": "balanced_accuracy",
}


@dataclass(frozen=True)
class Arm:
    axes: dict[str, Value]
    cells: list[CellResult]
    averaged: list[CellResult]  # of the targets, shots and seeds that every arm has
    figures: dict[str, float]  # only those that exist


def arms_of(record: StudyRecord) -> list[Arm]:
    """An arm with a cell missing has no figures, since they would not compare with the others'."""
    axes = record.arm_axes
    whole = groups(record.cells, axes)
    even = on_shared_tasks(groups(record.first_round.cells, axes))
    bases = {
        values: tuple((dict(zip(axes, values, strict=True)) | record.reference).values())
        for values in whole
    }
    arms = []
    for values, cells in whole.items():
        baseline = even.get(bases[values], []) if record.reference else []
        figures = _figures(even[values], baseline, record.targets)
        arms.append(Arm(dict(zip(axes, values, strict=True)), cells, even[values], figures))
    return arms


def with_interval(name: str) -> list[str]:
    """The names of a figure and of its interval's ends, short enough for a column's heading."""
    stem = name.removesuffix("_accuracy")
    return [name, f"{stem}_low", f"{stem}_high"]


def on_shared_tasks(
    arms: dict[tuple[Value, ...], list[CellResult]],
) -> dict[tuple[Value, ...], list[CellResult]]:
    """Keeps the targets, shots and seeds that every arm has.

    Otherwise an arm that the grid spares the 50-shot tasks would seem less accurate than it is.
    """
    shared = set.intersection(*(set(groups(cells, _PAIRED_BY)) for cells in arms.values()))
    return {arm: [c for c in cells if c.at(_PAIRED_BY) in shared] for arm, cells in arms.items()}


def paired_sample(
    arm: Sequence[CellResult], other: Sequence[CellResult], targets: Targets
) -> dict[str, Any]:
    """As `paired_tests` takes it, of two finished arms with the same tasks and seeds."""
    partners = {cell.at(_PAIRED_BY): cell for cell in other}
    pairs: list[Pair] = [(cell, partners[cell.at(_PAIRED_BY)]) for cell in arm]
    one, two = (np.array(over_seeds(side, "accuracy")) for side in zip(*pairs, strict=True))
    return {"by_seed": one - two, **image_noise(pairs, targets)}


def _figures(
    cells: Sequence[CellResult], baseline: Sequence[CellResult], targets: Targets
) -> dict[str, float]:
    if not (means := over_seeds(cells, "accuracy")):
        return {}
    samples = {"mean_accuracy": {"by_seed": means}}
    figures = {}
    if baseline is cells:  # a mean over several arms must count its zero
        figures["difference"] = 0.0
    elif over_seeds(baseline, "accuracy"):
        samples["difference"] = paired_sample(cells, baseline, targets)
    tests = paired_tests(pd.DataFrame(samples.values()))
    for name, row in zip(samples, tests.to_dict("records"), strict=True):
        found = row["difference"], row["low"], row["high"]
        figures |= dict(zip(with_interval(name), found, strict=True))
    for name, measure in _MEANS.items():
        if measure in TIME_RATIOS:
            if ratio := time_ratio(cells, measure):
                figures[name] = ratio.value
        elif values := over_seeds(cells, measure):
            figures[name] = fmean(values)
    return {name: float(value) for name, value in figures.items() if pd.notna(value)}
