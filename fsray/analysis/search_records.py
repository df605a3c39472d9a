"""What a search tried, and what that cost."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from fsray.config.dotted import Value

State = Literal["complete", "pruned", "failed"]
Stages = dict[str, dict[str, Value]]  # by key: a stage's `kind`, and the settings that name it


@dataclass(frozen=True)
class Cost:
    seconds: float = 0.0
    flops: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.flops + other.flops)


@dataclass(frozen=True)
class TrialRecord:
    number: int
    point: dict[str, Value]
    state: State
    score: float | None
    is_first: bool  # one of the points to try first
    curve: list[float]  # the validation accuracy that the pruner saw
    costs: dict[str, Cost]  # by the key of a stage; of a stopped one, as far as it came
    error: str
    times: tuple[float, float]
    stages: Stages = field(default_factory=dict)  # the first release recorded none


@dataclass(frozen=True)
class SearchRecord:
    key: str
    name: str
    scored_on: str
    cells: list[dict[str, Value]]  # the axes of those that take the best point
    log_scales: list[str]
    trials: list[TrialRecord]
    settings: dict[str, Value] = field(default_factory=dict)  # of a trial, but for its point
    is_idle: bool = False  # no trial reads a setting of the space

    @property
    def budget(self) -> int:
        """The trials that have tuned its arm."""
        return 0 if self.is_idle else len(self.trials)

    @property
    def best(self) -> TrialRecord | None:
        scored = [trial for trial in self.trials if trial.score is not None]
        return max(scored, key=lambda trial: trial.score or 0, default=None)

    @property
    def summary(self) -> str:
        return (
            f"{self.name} chose {spell_point(self.best.point) if self.best else 'nothing'} from "
            f"{len(self.trials)} trials ({self.count('pruned')} pruned, {self.count('failed')} "
            f"failed), scored on {self.scored_on}."
        )

    @property
    def cost(self) -> Cost:
        return sum(self._new_costs(), Cost())

    @property
    def costs_so_far(self) -> list[Cost]:
        """After each trial. A stage that trials share counts once."""
        return list(itertools.accumulate(self._new_costs()))

    def count(self, state: State) -> int:
        return sum(trial.state == state for trial in self.trials)

    def _new_costs(self) -> Iterator[Cost]:
        seen: set[str] = set()
        for trial in self.trials:
            yield sum((cost for key, cost in trial.costs.items() if key not in seen), Cost())
            seen |= trial.costs.keys()


def spell_point(point: dict[str, Value]) -> str:
    return ", ".join(f"{key}={spell_value(value)}" for key, value in point.items())


def spell_value(value: Value) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
