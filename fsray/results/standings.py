"""The best arm on each target, and the arms that the seeds cannot tell from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from fsray.fewshot.results.image_sampling import Targets
from fsray.results.arms import on_shared_tasks, paired_sample
from fsray.results.cells import CellResult, groups, mean_accuracy
from fsray.results.record import StudyRecord
from fsray.settings import Value
from fsray.stats.paired import below_the_leader, paired_tests

# These change the task and not the method, so arms are ranked within each of their values.
_OF_THE_TASK = ("ways", "queries", "pool", "dirichlet", "novel_classes", "min_class_size")

Cells = list[CellResult]


@dataclass(frozen=True)
class Standing:
    task: dict[str, Value]  # the target, and any axis that changes the task
    axes: list[str]  # that name an arm
    ranked: list[Cells]  # the best first
    ties: list[Cells]
    unranked: list[Cells]  # those that lack a result


def standings(record: StudyRecord) -> Iterator[Standing]:
    """Over the shot counts and seeds that all of a target's arms have."""
    of_task = ["target", *(axis for axis in record.varied_arm_axes if axis in _OF_THE_TASK)]
    axes = [axis for axis in record.varied_arm_axes if axis not in of_task]
    for task, cells in groups(record.first_round.cells, of_task).items():
        arms = [arm for arm in on_shared_tasks(groups(cells, axes)).values() if arm]
        whole = [arm for arm in arms if all(cell.status == "finished" for cell in arm)]
        if ranked := sorted(whole, key=mean_accuracy, reverse=True):
            unranked = [arm for arm in arms if arm not in whole]
            ties = _ties(ranked, record.targets)
            yield Standing(dict(zip(of_task, task, strict=True)), axes, ranked, ties, unranked)


def _ties(ranked: Sequence[Cells], targets: Targets) -> list[Cells]:
    best, *others = ranked
    if not others:
        return []
    tests = paired_tests(pd.DataFrame(paired_sample(best, arm, targets) for arm in others))
    return [arm for arm, worse in zip(others, below_the_leader(tests), strict=True) if not worse]
