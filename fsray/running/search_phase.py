"""A study's searches from start to end, ahead of its cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from rich.console import Console

from fsray.engine.runner import Runner
from fsray.engine.schedule import Schedule
from fsray.errors import InputError, StageError
from fsray.host.paths import absolute
from fsray.parts.reads import READS, changed_among, file_state
from fsray.results.outline import outline_of
from fsray.results.record import heading_of, record_class
from fsray.results.record_files import read_record
from fsray.running.collect import Collector
from fsray.running.mirror import log_searches_soon
from fsray.running.progress import live_progress
from fsray.search.objectives import Objective
from fsray.search.records import SearchRecord, Stages, TrialRecord, spell_point
from fsray.search.steering import SearchJob, SearchSteering
from fsray.settings import Range
from fsray.store.keys import key_of
from fsray.store.logbook import Logbook
from fsray.store.store import Store
from fsray.study.claims import Claim
from fsray.study.grid import Point
from fsray.study.places import OPTUNA_FILE
from fsray.study.plan import Plan, TaskPlanner
from fsray.tracking.link import Link

# Optuna loads on first use, so that a study without a search can be planned without it.
if TYPE_CHECKING:
    from fsray.search.proposals import Ledger


@dataclass(frozen=True)
class Searches:
    objectives: Sequence[Objective]
    planner: TaskPlanner
    store: Store
    out: Path
    claims: Sequence[Claim] = ()

    def __post_init__(self) -> None:
        """Gives each search the key that its trials are kept under."""
        keys = [each.key for each in self._taken] or [
            current_key(each, self._trials, self.store) for each in self.objectives
        ]
        keyed = [replace(each, key=key) for each, key in zip(self.objectives, keys, strict=True)]
        object.__setattr__(self, "objectives", keyed)

    def records(self) -> list[SearchRecord]:
        """As far as they have come. This creates nothing."""
        arms = {tuple(each.search.arm.items()) for each in self.objectives}
        records = [
            SearchRecord(
                each.key,
                _name(each, with_arm=len(arms) > 1),
                self.planner.scored_on(each.settings, each.search.goals),
                each.cells,
                [key for key, dimension in _ranges(each).items() if dimension.log],
                self._trials(each),
                each.settings,
                each.is_idle,
                list(each.search.goals),
                {key: (float(e.low), float(e.high)) for key, e in _ranges(each).items()},
                self._ledger.importances(self._optuna_name(each), each.search),
                each.search.sees(each.task, self.claims),
            )
            for each in self.objectives
        ]
        for at, taken in enumerate(self._taken):
            records[at] = replace(records[at], trials=taken.trials, importances=taken.importances)
        return records

    def best_points(self) -> dict[str, Point]:
        """By key, of the searches that have spent their budget."""
        return {
            record.key: record.best.point
            for record, each in zip(self.records(), self.objectives, strict=True)
            if record.best and len(record.trials) == each.search.trials
        }

    def are_done(self) -> bool:
        return len(self.best_points()) == len(self.objectives)

    def counts(self) -> list[dict[str, object]]:
        return [
            {"name": record.name, "scored_on": record.scored_on}
            | {"trials": each.search.trials, "done": len(record.trials)}
            for record, each in zip(self.records(), self.objectives, strict=True)
        ]

    def run(self, runner: Runner, link: Link, console: Console, logbook: Logbook) -> None:
        """Raises `StageError` unless every search ends with a best point."""
        schedule = Schedule({})
        runner.prepare()
        # Another run would take this one's open trials for those of a killed run.
        with (
            FileLock(self.out / f".{OPTUNA_FILE}.lock"),
            live_progress(schedule, runner.workers, console, logbook) as tick,
        ):
            announce, heading = self._announcer(console), heading_of(self.objectives[0].task)
            kind = record_class(heading.task)

            def on_settled() -> None:
                records = self.records()
                announce(records)
                log_searches_soon(link, kind(heading, [], searches=records), self.store)

            steering = SearchSteering(
                self._jobs(), schedule, self.store, runner.workers, on_settled
            )
            steering.refill()
            runner.run(schedule, tick, steering)
        if steering.faults:
            raise StageError(
                f"The search stopped. {steering.faults[0]} Repeat the command to go on."
            )
        for record in self.records():
            if not record.best:
                cause = next((trial.error for trial in record.trials if trial.error), "")
                raise StageError(f"No trial of {record.name} came to a score. {cause}")
        if not self.are_done():
            raise StageError(
                "The search ended before its budget of trials was spent. Repeat the command to go "
                "on."
            )

    @cached_property
    def _ledger(self) -> "Ledger":
        from fsray.search.proposals import Ledger

        return Ledger(self.out / OPTUNA_FILE, self.store.files)

    @cached_property
    def _taken(self) -> Sequence[SearchRecord]:
        return taken_searches(self.objectives)

    def _trials(self, objective: Objective) -> list[TrialRecord]:
        return self._ledger.settled(self._optuna_name(objective), objective.search)

    def _jobs(self) -> list[SearchJob]:
        return [
            SearchJob(
                self._ledger.proposals(self._optuna_name(each), each.search),
                partial(each.plan, planner=self.planner, store=self.store),
                _described,
                self._measures,
            )
            for each in self.objectives
        ]

    def _measures(self, plan: Plan) -> dict[str, float]:
        outline = outline_of(plan)
        return Collector(outline, self.store, lambda _: False, {}).cells()[0].measures

    def _optuna_name(self, objective: Objective) -> str:
        """Without the study's name or its tests, since neither changes a search."""
        return f"{self.planner.search_name(objective.settings)} {objective.key[:16]}"

    def _announcer(self, console: Console) -> Callable[[Sequence[SearchRecord]], None]:
        told = set()
        for record, each in zip(self.records(), self.objectives, strict=True):
            told |= {(record.key, trial.number) for trial in record.trials}
            done = f"{len(record.trials)} of {each.search.trials} trials done"
            console.print(f"{record.name}: {done}, scored on {record.scored_on}", soft_wrap=True)

        def announce(records: Sequence[SearchRecord]) -> None:
            for record, trial in ((each, trial) for each in records for trial in each.trials):
                if (record.key, trial.number) not in told:
                    told.add((record.key, trial.number))
                    outcome = trial.state if trial.score is None else record.spell_score(trial)
                    line = f"{record.name}/trial-{trial.number}: {spell_point(trial.point)}"
                    console.print(f"{line}: {outcome}", soft_wrap=True)

        return announce


def _ranges(objective: Objective) -> dict[str, Range]:
    return {key: e for key, e in objective.search.dimensions.items() if isinstance(e, Range)}


def _name(objective: Objective, with_arm: bool) -> str:
    first, *others = objective.cells
    shared = {
        axis: value
        for axis, value in first.items()
        if axis not in ("seed", *(() if with_arm else objective.search.arm))
        and all(other[axis] == value for other in others)
    }
    return f"search/{record_class(objective.task.name).CELL.spell(shared)}".rstrip("/")


def _described(plan: Plan) -> tuple[Stages, list[str] | None]:
    outline = outline_of(plan)
    stages = {key: {"kind": stage.kind, **stage.identity} for key, stage in outline.stages.items()}
    return stages, outline.cells[0].reads


def current_key(
    objective: Objective, trials_of: Callable[[Objective], list[TrialRecord]], store: Store
) -> str:
    """The search's key, or a new one if its trials read a file that has changed since.

    A failed run leaves no list of what it read, so a user's code that only ever failed starts anew.
    """
    state_of = cache(file_state)
    while True:
        trials = trials_of(objective)
        stages = store.find_all({key for trial in trials for key in trial.stages})
        reads = (each.manifest.facts.get(READS, {}) for each in stages.values())
        only_failed = {e.state for e in trials} == {"failed"} and "run" in objective.task.kinds
        if not (only_failed or any(changed_among(each, state_of) for each in reads)):
            break
        objective = replace(objective, key=key_of([objective.key, READS]))
    return objective.key


def taken_searches(objectives: Sequence[Objective]) -> Sequence[SearchRecord]:
    """One for each objective, from the results that `search.trials_from` names, or else none."""
    if not (folder := next(filter(None, (e.search.trials_from for e in objectives)), None)):
        return ()
    searches = read_record(absolute(folder)).searches
    theirs = [({key for t in e.trials for key in t.point}, len(e.trials)) for e in searches]
    if theirs != [(set(each.search.dimensions), each.search.trials) for each in objectives]:
        raise InputError(
            f"The searches in {folder} have other settings or budgets than this study's. Leave out "
            "search.trials_from to search afresh."
        )
    return searches
