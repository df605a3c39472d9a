"""Turns Optuna's proposals into stages for the schedule, and the stages' fates into its records."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from fsray.engine.attempts import NO_ROOM
from fsray.engine.in_process import run_input_stages
from fsray.engine.job import Observation
from fsray.engine.schedule import Schedule
from fsray.errors import InputError
from fsray.search.records import Cost, Stages, State
from fsray.store.store import Store
from fsray.study.grid import Point
from fsray.study.plan import Cell, Plan

if TYPE_CHECKING:
    from fsray.search.proposals import Proposals

_WARM_UP = 0.2  # of a training; a regulariser slows its start, and must not be judged by that


@dataclass(frozen=True)
class SearchJob:
    """One search: where its points come from, and the stages that a point needs."""

    proposals: "Proposals"
    plan: Callable[[Point], Plan]
    describe: Callable[[Plan], tuple[Stages, list[str] | None]]  # and the settings that they read
    measures: Callable[[Plan], Mapping[str, float]]  # of a plan whose stages are done


@dataclass(frozen=True, eq=False)
class _Trial:
    job: SearchJob
    number: int
    plan: Plan

    @property
    def proposals(self) -> "Proposals":
        return self.job.proposals

    @property
    def cell(self) -> Cell:
        return self.plan.cells[0]

    @cached_property
    def watched(self) -> tuple[str, str]:
        """The stage's key and the curve's name by which it can be pruned, or empty texts."""
        goal, *others = self.proposals.goals
        return (None if others else self.cell.curve_of(goal)) or ("", "")

    def lags(self, seen: Observation) -> bool:
        """Records its curve, and says whether it is behind other trials after its warm-up."""
        curve = seen.curves.get(self.watched[1], [])
        if not (curve and self.proposals.lags(self.number, curve)):
            return False
        share = seen.share or len(curve) / (self.proposals.longest_curve() or len(curve))
        return _WARM_UP <= share < 1


class SearchSteering:
    """Keeps as many trials under way as there are workers."""

    def __init__(
        self,
        jobs: Sequence[SearchJob],
        schedule: Schedule,
        store: Store,
        workers: Callable[[], int],
        on_settled: Callable[[], None],
    ) -> None:
        self._jobs, self._schedule, self._store = list(jobs), schedule, store
        self._workers, self._on_settled = workers, on_settled
        self._live: list[_Trial] = []
        self._observed: dict[str, Observation] = {}
        self._users: Counter[str] = Counter()
        # A first fault may be the machine's, so its trial stays open for the next run.
        self.faults: list[str] = []

    def refill(self) -> None:
        while True:
            self._live = [trial for trial in self._live if not self._settle(trial)]
            if self.faults or not self._jobs or len(self._live) >= self._workers():
                return
            job = self._jobs.pop(0)
            if proposal := job.proposals.next():
                self._jobs.append(job)
                self._begin(job, *proposal)

    def should_stop(self, key: str, observation: Observation) -> bool:
        """A stage that another trial needs too is never stopped."""
        self._observed[key] = observation
        watchers = [trial for trial in self._live if trial.watched[0] == key]
        lagging = [trial.lags(observation) for trial in watchers]
        return lagging == [True] and self._users[key] == 1

    def _begin(self, job: SearchJob, number: int, point: Point) -> None:
        try:
            plan = job.plan(point)
            plan.prepare(self._store)
        except InputError as error:
            job.proposals.settle(number, "failed", {}, None, str(error))
            self._on_settled()
            return
        job.proposals.note_stages(number, *job.describe(plan))
        self._live.append(_Trial(job, number, plan))
        self._users.update(plan.nodes.keys())
        self._schedule.add(plan.pending)
        run_input_stages(self._schedule, self._store, lambda: None)

    def _settle(self, trial: _Trial) -> bool:
        schedule, lineage = self._schedule, trial.cell.lineage.keys()
        ends = [node.key for node in trial.cell.ends]
        if any(map(schedule.is_unsettled, ends)):
            return False
        state: State = "complete"
        score, error = None, next(filter(None, map(schedule.errors.get, ends)), "")
        if not error:
            measures = trial.job.measures(trial.plan)
            metrics = [goal.name for goal in trial.proposals.goals]
            if lacking := [each for each in metrics if each not in measures]:
                state, error = "failed", f"It ended with no finite value of {lacking[0]}."
            else:
                score = [measures[each] for each in metrics]
        elif not schedule.stopped.isdisjoint(lineage):
            state, error = "pruned", ""
        elif not schedule.diverged.isdisjoint(lineage) or (
            NO_ROOM not in error and trial.proposals.faults_again(trial.number)
        ):
            state = "failed"
        else:
            self.faults.append(error)
            return True
        key, name = trial.watched
        if key and (done := self._store.find(key)) and (curve := done.manifest.curves.get(name)):
            trial.proposals.lags(trial.number, curve)
        computed = (key for key, e in trial.cell.lineage.items() if not e.stage.runs_in_driver)
        costs = {each: cost for each in computed if (cost := self._cost(each))}
        trial.proposals.settle(trial.number, state, costs, score, error)
        self._on_settled()
        return True

    def _cost(self, key: str) -> Cost | None:
        if artifact := self._store.find(key):
            manifest = artifact.manifest
            return Cost(manifest.seconds, manifest.work.flops)
        seen = self._observed.get(key)
        return Cost(seen.seconds, seen.flops) if seen else None
