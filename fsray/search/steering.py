"""Turns Optuna's proposals into stages for the schedule, and the stages' fates into its records."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fsray.engine.attempts import NO_ROOM
from fsray.engine.in_process import run_input_stages
from fsray.engine.schedule import Schedule
from fsray.errors import InputError
from fsray.fewshot.planning.names_read import names_read
from fsray.fewshot.results.accuracies import read_accuracies, read_scores
from fsray.fewshot.stages.job import Observation
from fsray.results.cells import CellResult, with_class_names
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
    stages: Callable[[Plan], Stages] = lambda _: {}


@dataclass(frozen=True, eq=False)
class _Trial:
    proposals: "Proposals"
    number: int
    cell: Cell

    @property
    def watched(self) -> str | None:
        """The key of its last training stage, if that has a validation accuracy to go by."""
        trainings = [
            t for t in self.cell.node.lineage.values() if t.stage.kind in ("pretrain", "adapt")
        ]
        return trainings[-1].key if trainings and "validation" in trainings[-1].parents else None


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
        watchers = [trial for trial in self._live if trial.watched == key]
        lagging = [trial.proposals.lags(trial.number, observation.curve) for trial in watchers]
        return lagging == [True] and self._users[key] == 1 and _WARM_UP <= observation.share < 1

    def _begin(self, job: SearchJob, number: int, point: Point) -> None:
        try:
            plan = job.plan(point)
            plan.prepare(self._store)
        except InputError as error:
            job.proposals.settle(number, "failed", {}, None, str(error))
            self._on_settled()
            return
        job.proposals.note_stages(number, job.stages(plan), names_read(plan.cells[0]))
        self._live.append(_Trial(job.proposals, number, plan.cells[0]))
        self._users.update(plan.nodes.keys())
        self._schedule.add(plan.pending)
        run_input_stages(self._schedule, self._store, lambda: None)

    def _settle(self, trial: _Trial) -> bool:
        schedule, lineage = self._schedule, trial.cell.lineage.keys()
        ends = [node.key for node in (trial.cell.node, *trial.cell.measures)]
        if any(map(schedule.is_unsettled, ends)):
            return False
        state: State = "complete"
        score, error = None, next(filter(None, map(schedule.errors.get, ends)), "")
        if not error:
            measures = self._measures(trial.cell)
            metrics = [goal.metric for goal in trial.proposals.goals]
            if lacking := [each for each in metrics if each not in measures]:
                state, error = "failed", f"Its cell has no {lacking[0]}."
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
        if trial.watched and (done := self._store.find(trial.watched)):
            trial.proposals.lags(trial.number, done.manifest.curves["val_accuracy"])
        costs = {each: cost for each in lineage if (cost := self._cost(each))}
        trial.proposals.settle(trial.number, state, costs, score, error)
        self._on_settled()
        return True

    def _measures(self, cell: Cell) -> dict[str, float]:
        key, store = cell.node.key, self._store
        stages = [each.manifest for each in store.find_all(cell.lineage).values()]
        folder, target = store.fetch(store.get(key)), cell.datasets.target.dataset
        scores = with_class_names(read_scores(folder), target.classes if target else ())
        parts = stages, (), read_accuracies(folder), None, scores
        return CellResult({}, cell.experiment, key, "finished", "", *parts).measures

    def _cost(self, key: str) -> Cost | None:
        if artifact := self._store.find(key):
            manifest = artifact.manifest
            return Cost(manifest.seconds, manifest.work.flops) if manifest.parents else None
        seen = self._observed.get(key)
        return Cost(seen.seconds, seen.flops) if seen else None
