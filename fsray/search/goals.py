"""The metrics that a search scores its trials by, and which way is better."""

from collections.abc import Sequence
from dataclasses import dataclass

from fsray.errors import InputError, unknown
from fsray.results.cells import MEASURES, is_score

# A trial has no baseline to have an overhead over.
_OF_TRIALS = [name for name in MEASURES if not name.endswith("overhead")]


@dataclass(frozen=True)
class Goal:
    metric: str = "accuracy"
    is_raised: bool = True

    @property
    def label(self) -> str:
        return self.metric + " (%)" * (self.metric.endswith("accuracy") or is_score(self.metric))

    def worth(self, value: float) -> float:
        """The higher, the better."""
        return value if self.is_raised else -value


def goals_of(names: Sequence[str]) -> list[Goal]:
    goals = []
    for name in names:
        way, metric = (name[:3], name[4:]) if name.startswith(("min:", "max:")) else ("", name)
        if metric not in _OF_TRIALS and not is_score(metric):
            raise unknown("search.metric", name, [*_OF_TRIALS, "recall:CLASS"])
        if not way and metric.endswith("percent"):
            raise InputError(f"Say which way is better: min:{metric} or max:{metric}.")
        is_good = metric.endswith("accuracy") or (
            is_score(metric) and metric != "calibration_error"
        )
        goals.append(Goal(metric, way == "max" if way else is_good))
    if len({each.metric for each in goals}) < len(goals):
        raise InputError(f"A search names the metric {goals[0].metric} twice.")
    return goals
