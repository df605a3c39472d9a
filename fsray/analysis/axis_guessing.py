"""Tells the axes of somebody's table from its timings, dates and remarks."""

import re
from collections.abc import Sequence

import pandas as pd

from fsray.analysis.cells import MEASURES
from fsray.analysis.scores import plain_name
from fsray.config.dotted import flatten
from fsray.config.format_1 import GROUPS
from fsray.config.settings import STEP_AXES, Experiment

_SURE_AXES = {
    *(flatten(Experiment()).keys() - {"arm", "weights", *STEP_AXES}),
    *(f"{group}.{name}" for group, names in GROUPS.items() for name in names),
    *("dataset", "domain", "shot", "way"),
}
NEVER_AXES = {*MEASURES, "seed", "episode", "status", "run_id", "device", "error", "transductive"}
_COST = re.compile(
    r"(?<![a-z])(seconds|secs?|ms|minutes|hours|(run)?time|duration|elapsed|flops)\W*s?\W*$"
)


def guess_axes(scores: pd.DataFrame, by: Sequence[str]) -> list[str]:
    """The axes besides `by`: fsray's settings, and the other columns that tell rows apart.

    Another column is an axis if its values come back in other arms and seeds, rows would be
    repeated without it, and it leaves the grid about as full as it was.
    """
    replicate = [*by, "seed"]
    episode = ["episode"] if "episode" in scores else []
    columns = [name for name in scores.columns if name not in by and not _is_result(name)]
    sure = [name for name in columns if plain_name(name) in _SURE_AXES]
    axes = [name for name in columns if name in sure or _recurs(scores, name, by)]

    def count(columns: Sequence[str]) -> int:
        return scores.groupby(list(columns), sort=False).ngroups if columns else 1

    def fullness(axes: Sequence[str]) -> float:
        return count([*axes, *replicate]) / count(axes)

    for name in sorted(set(axes) - set(sure), key=lambda name: (fullness([name]), name)):
        others = [axis for axis in axes if axis != name]
        if count([*others, *replicate, *episode]) == count([*axes, *replicate, *episode]):
            axes = others
    # What is left may only tell a repeated run from its twin, which the caller must hear of.
    return [
        name
        for name in axes
        if name in sure or fullness(axes) > 0.6 * fullness([axis for axis in axes if axis != name])
    ]


def _is_result(heading: str) -> bool:
    name = plain_name(heading)
    return name in NEVER_AXES or bool(_COST.search(name))


def _recurs(scores: pd.DataFrame, name: str, by: Sequence[str]) -> bool:
    """Whether most rows share their value with another arm of the same seed."""
    arms = scores.drop_duplicates([name, "seed", *by]).groupby([name, "seed"], sort=False).size()
    return bool(arms[arms > 1].sum() >= arms.sum() / 2)
