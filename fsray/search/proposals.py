"""One search in Optuna's storage, which is the truth about what it has tried.

Ray's own adapter restores from Tune's snapshots, which lag behind that storage, and records
neither pruning nor NaN. Here a trial that a killed run left open is taken up again instead.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import optuna
from optuna.samplers import PartialFixedSampler, RandomSampler, TPESampler
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from fsray.engine.job import is_looked_at
from fsray.host.paths import sqlite_url
from fsray.search.copies import load_trials, save_trials
from fsray.search.records import Cost, Stages, State, TrialRecord
from fsray.search.space import Search
from fsray.settings import Dimension, Range
from fsray.store.files import Files
from fsray.streams import stream
from fsray.study.grid import Point

_STATES: dict[TrialState, State] = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}
_TRIALS_BEFORE_MODELLING = 5
_TRIALS_BEFORE_PRUNING = 3
_EPOCHS_BEFORE_PRUNING = 2


class Ledger:
    """The SQLite file that holds the searches of one output folder.

    The store keeps a copy of each search, from which a new folder or machine goes on.
    """

    def __init__(self, file: Path, copies: Files) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._file, self._copies = file, copies
        self._importances: dict[str, dict[str, float]] = {}

    def proposals(self, name: str, search: Search) -> "Proposals":
        own, copied = self._own_trials(name), load_trials(self._copies, name)
        if not own and copied:
            _study(self._storage, name, search).add_trials(copied)
        return Proposals(self._storage, name, search, partial(save_trials, self._copies, name))

    def settled(self, name: str, search: Search) -> list[TrialRecord]:
        """Those within the budget, so that a lower one gives what it gave before."""
        return [_record(each, search) for each in self._settled(name, search)]

    def importances(self, name: str, search: Search) -> dict[str, float]:
        """Each setting's share in the first metric. Empty until the budget is spent."""
        if name not in self._importances:
            if len(trials := self._settled(name, search)) < search.trials:
                return {}
            self._importances[name] = _importances(trials, search)
        return self._importances[name]

    def _settled(self, name: str, search: Search) -> list[FrozenTrial]:
        trials = (self._own_trials(name) or load_trials(self._copies, name))[: search.trials]
        return [each for each in trials if each.state in _STATES]

    def _own_trials(self, name: str) -> list[FrozenTrial]:
        """Opening a database that is not there would create it."""
        with suppress(KeyError):
            if self._file.exists():
                study = self._storage.get_study_id_from_name(name)
                return self._storage.get_all_trials(study, deepcopy=False)
        return []

    @cached_property
    def _storage(self) -> RDBStorage:
        return RDBStorage(sqlite_url(self._file), engine_kwargs={"connect_args": {"timeout": 60}})


class Proposals:
    def __init__(
        self,
        storage: RDBStorage,
        name: str,
        search: Search,
        copy: Callable[[Sequence[FrozenTrial]], None],
    ) -> None:
        self._storage, self._search, self._copy = storage, search, copy
        self._study, self.goals = _study(storage, name, search), search.goals
        self._id = storage.get_study_id_from_name(name)
        for point in search.first:
            self._study.enqueue_trial(dict(point), skip_if_exists=True)
        self._left_open = [each.number for each in self._within_budget(TrialState.RUNNING)]

    def next(self) -> tuple[int, Point] | None:
        """A trial's number and point, until the budget is spent."""
        if self._left_open:
            number = self._left_open.pop(0)
        elif len(self._within_budget(TrialState.RUNNING, *_STATES)) < self._search.trials:
            number = self._study.ask().number
        else:
            return None
        # A point to try first, or one that a killed run began, comes before the sampler's.
        with warnings.catch_warnings(action="ignore"):  # that Optuna's interface may change
            drawn = self._drawn(number)
            self._study.sampler = PartialFixedSampler(drawn, RandomSampler())
        trial, space = self._trial(number), self._search.dimensions
        point = {key: _suggest(trial, key, each) for key, each in space.items()}
        self._copy(self._study.get_trials(deepcopy=False))
        return number, point

    def note_stages(self, number: int, stages: Stages, reads: list[str] | None) -> None:
        trial = self._trial(number)
        trial.set_user_attr("stages", stages)
        trial.set_user_attr("reads", reads)

    def lags(self, number: int, curve: Sequence[float]) -> bool:
        """Record a trial's curve so far, and say whether to prune it."""
        trial = self._trial(number)
        known = self._storage.get_trial(self._trial_id(number)).intermediate_values
        for epoch, value in enumerate(curve, 1):
            if epoch not in known and (epoch == len(curve) or is_looked_at(epoch)):
                trial.report(value, epoch)
        if len(curve) > len(known) + 1 and not all(map(is_looked_at, range(len(curve)))):
            trial.set_user_attr("curve", list(curve))  # in one write, where each report is one
        lags = trial.should_prune()  # asked of every trial, since halving ranks them as it asks
        return lags and trial.params not in self._search.first

    def longest_curve(self) -> int:
        """The most epochs of any complete trial, or 0."""
        complete = self._within_budget(TrialState.COMPLETE)
        return max((each.last_step or 0 for each in complete), default=0)

    def faults_again(self, number: int) -> bool:
        """Note that a trial met an error, and say whether it has before."""
        trial = self._trial(number)
        before = "faulted" in trial.user_attrs
        trial.set_user_attr("faulted", True)
        return before

    def settle(
        self,
        number: int,
        state: State,
        costs: Mapping[str, Cost],
        score: float | Sequence[float] | None,
        error: str,
    ) -> None:
        trial = self._trial(number)
        trial.set_user_attr("costs", {key: asdict(cost) for key, cost in costs.items()})
        if error:
            trial.set_user_attr("error", error)
        outcome = next(each for each, name in _STATES.items() if name == state)
        with warnings.catch_warnings(action="ignore"):  # that a failed trial has no value
            self._study.tell(number, score, outcome)
        self._copy(self._study.get_trials(deepcopy=False))

    def _drawn(self, number: int) -> Point:
        """TPE's next point. It counts a failed trial among the worst.

        TPE ignores failed trials, and so takes a region where all fail for an unexplored one. It
        puts running trials with the worst, so it gets a copy in which the failed ones still run.
        """
        study = _study(None, "copy", self._search)
        for each in self._study.get_trials(deepcopy=False):
            if each.state == TrialState.FAIL:
                point: dict[str, Any] = {"params": each.params, "distributions": each.distributions}
                study.add_trial(optuna.create_trial(state=TrialState.RUNNING, **point))
            elif each.number != number and each.state != TrialState.WAITING:
                study.add_trial(each)
        # Seeded by the number, so that a restart neither repeats the first draws nor changes any.
        study.sampler = TPESampler(
            seed=stream(self._search.seed, "proposals", number).randint(2**31),
            n_startup_trials=max(_TRIALS_BEFORE_MODELLING, len(self._search.first) + 1),
            constant_liar=True,
        )
        trial = study.ask()
        return {key: _suggest(trial, key, each) for key, each in self._search.dimensions.items()}

    def _within_budget(self, *states: TrialState) -> list[FrozenTrial]:
        trials = self._study.get_trials(deepcopy=False, states=states)
        return [each for each in trials if each.number < self._search.trials]

    def _trial(self, number: int) -> optuna.Trial:
        return optuna.Trial(self._study, self._trial_id(number))

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)


def _study(storage: RDBStorage | None, name: str, search: Search) -> optuna.Study:
    goals, way = search.goals, optuna.study.StudyDirection
    ways = [way.MAXIMIZE if each.higher_is_better else way.MINIMIZE for each in goals]
    return optuna.create_study(
        storage=storage,
        study_name=name,
        directions=ways,
        pruner=_pruner(search),
        load_if_exists=True,
    )


def _importances(trials: Sequence[FrozenTrial], search: Search) -> dict[str, float]:
    complete = [each for each in trials if each.state == TrialState.COMPLETE]
    scores = {each.values[0] for each in complete}
    if len(search.dimensions) < 2 or len(complete) < _TRIALS_BEFORE_MODELLING or len(scores) < 2:
        return {}
    (study := _study(None, "importances", search)).add_trials(complete)
    goal = search.goals[0]
    with warnings.catch_warnings(action="ignore"):
        shares = optuna.importance.get_param_importances(
            study,
            evaluator=optuna.importance.PedAnovaImportanceEvaluator(),
            target=lambda trial: -goal.worth(trial.values[0]),  # it looks among the lowest
        )
    return {key: float(share) for key, share in shares.items()}


def _record(trial: FrozenTrial, search: Search) -> TrialRecord:
    assert trial.datetime_start
    assert trial.datetime_complete
    point = {key: trial.params[key] for key in search.dimensions}
    scores: list[float] = trial.values if trial.state == TrialState.COMPLETE else []
    score, second, *_ = [*scores, None, None]
    reported = [value for _, value in sorted(trial.intermediate_values.items())]
    return TrialRecord(
        trial.number,
        point,
        _STATES[trial.state],
        score,
        point in search.first,
        max(trial.user_attrs.get("curve", []), reported, key=len),
        {key: Cost(**cost) for key, cost in trial.user_attrs.get("costs", {}).items()},
        trial.user_attrs.get("error", ""),
        (trial.datetime_start.timestamp(), trial.datetime_complete.timestamp()),
        trial.user_attrs.get("stages", {}),
        second,
        trial.user_attrs.get("reads"),
    )


def _suggest(trial: optuna.Trial, key: str, dimension: Dimension) -> Any:
    if not isinstance(dimension, Range):
        return trial.suggest_categorical(key, dimension)
    if isinstance(dimension.low, int):
        return trial.suggest_int(key, dimension.low, int(dimension.high), log=dimension.log)
    return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)


def _pruner(search: Search) -> optuna.pruners.BasePruner:
    if search.pruner == "median":
        return optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _EPOCHS_BEFORE_PRUNING)
    if search.pruner == "halving":
        return optuna.pruners.SuccessiveHalvingPruner(_EPOCHS_BEFORE_PRUNING, reduction_factor=2)
    return optuna.pruners.NopPruner()
