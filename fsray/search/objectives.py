"""What a search's trials are scored by. The study's targets have no part in it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice

from fsray.errors import InputError
from fsray.fewshot.dotted import experiment_from
from fsray.fewshot.methods.method import method_of
from fsray.fewshot.planning.chains import Inputs
from fsray.fewshot.planning.limits import check_limits
from fsray.fewshot.planning.step_spaces import in_space_of_steps
from fsray.fewshot.settings import Experiment
from fsray.search.space import Search, Searching
from fsray.settings import Range, Value
from fsray.store.keys import key_of, switched_on
from fsray.store.store import Store
from fsray.study.grid import Grid, Point
from fsray.study.plan import Plan, make_plan

_MOST_POINTS_COMPARED = 256
_ABOUT_THE_TARGET: Point = {
    key: getattr(Experiment(), key)
    for key in ("measure", "novel_classes", "class_names", "prompts")
}


@dataclass(frozen=True)
class Objective:
    """One search. Cells that differ only in target and seed share it."""

    search: Search
    settings: Point  # of a trial, but for its point
    cells: list[Point]  # the axes of those that take the best point
    key: str  # changes with all that can change a trial, and not with the budget
    problems: list[str]  # the data that is missing
    is_idle: bool  # no trial reads a setting of the space

    @property
    def budget(self) -> int:
        """The trials that can tune its arm."""
        return 0 if self.is_idle else self.search.trials

    def plan(self, point: Point, inputs: Inputs, store: Store) -> Plan:
        return _plan(self.settings | point, inputs, store)


def objectives_of(
    searching: Searching, grid: Grid, inputs: Inputs, store: Store
) -> list[Objective]:
    searches = searching.chosen
    arms: list[list[Point]] = [[] for _ in searches]
    for axes in grid.points():
        settings = grid.settings(axes)
        taken = [at for at, each in enumerate(searches) if each.arm.items() <= settings.items()]
        taken = [at for at in taken if not searches[at].is_for_the_rest] or taken
        if len(taken) > 1:
            raise InputError(
                f"Searches {taken[0] + 1} and {taken[1] + 1} of the list would tune the same "
                "cells. Give each an `arm` of its own, or join their spaces in one search."
            )
        if taken:
            arms[taken[0]].append(axes)
        elif settings["feature_wise"] == "searched":
            raise InputError("feature_wise=searched needs a search that has it as its arm.")
    objectives: dict[str, Objective] = {}
    for search, arm in zip(searches, arms, strict=True):
        earlier = set(objectives)
        parts = [(search, arm)]
        if search.is_auto:
            parts = list(_by_their_steps(search, arm, searching.held, grid, inputs, store))
        for new in (e for part in parts for e in _objectives_of_one(*part, grid, inputs, store)):
            if new.key in earlier:
                raise InputError(
                    "Two searches of the list would run the same trials, since no trial reads the "
                    "target or the seed of a cell. One search serves all of those."
                )
            if same := objectives.get(new.key):  # no trial reads what sets their cells apart
                new = replace(same, cells=same.cells + new.cells)
            objectives[new.key] = new
    return list(objectives.values())


def _by_their_steps(
    search: Search,
    arm: list[Point],
    held: Collection[str],
    grid: Grid,
    inputs: Inputs,
    store: Store,
) -> Iterator[tuple[Search, list[Point]]]:
    for trial, cells in _by_trial(search, arm, grid, inputs):
        with _in_trials_of(trial):
            _plan(trial, inputs, store)  # refuses what cannot run
        usual = _node_key(trial, inputs)

        def is_read(key: str, value: Value, trial: Point = trial, usual: object = usual) -> bool:
            return _node_key(trial | {key: value}, inputs) != usual

        # What sets an arm apart from the others is not for a search to move.
        fixed = {*held, *grid.own_settings(cells[0])}
        if found := in_space_of_steps(search, trial, fixed, is_read):
            yield found, cells


def _by_trial(
    search: Search, arm: list[Point], grid: Grid, inputs: Inputs
) -> list[tuple[Point, list[Point]]]:
    """The settings of a trial, with the cells that share it."""
    cells: dict[str, tuple[Point, list[Point]]] = {}
    for axes in arm:
        trial = _trial_settings(search, grid.settings(axes) | search.middle, inputs)
        cells.setdefault(key_of(trial), (trial, []))[1].append(axes)
    return list(cells.values())


@contextmanager
def _in_trials_of(trial: Point) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the search's trials, scored on {trial['target']}: {error}") from None


def _objectives_of_one(
    search: Search, arm: list[Point], grid: Grid, inputs: Inputs, store: Store
) -> list[Objective]:
    if not (cells := _by_trial(search, arm, grid, inputs)):
        return []
    if taken := [key for key in search.dimensions if key in grid.axes]:
        raise InputError(f"{taken[0]} is an axis, so it cannot be searched too.")
    if search.seed in grid.axes["seed"]:
        raise InputError(
            f"seed={search.seed} is the search's own seed. The best settings are partly luck with "
            "that seed, so the cells need fresh ones. Change the cells' seeds, or set search.seed."
        )
    return [_objective(search, *each, grid, inputs, store) for each in cells]


def with_best_points(
    grid: Grid, objectives: Sequence[Objective], best: Mapping[str, Point]
) -> Grid:
    """`best` is by key. Where it has no point yet, the middle of the space stands in."""
    tuned = {
        tuple(axes.items()): best.get(objective.key, objective.search.middle)
        for objective in objectives
        for axes in objective.cells
    }
    return replace(grid, tuned=tuned)


def _trial_settings(search: Search, settings: Point, inputs: Inputs) -> Point:
    experiment = experiment_from(settings)
    domains, method = inputs.finder.domains(experiment), method_of(experiment)
    scored_on = search.scored_on or (domains[-1] if domains else None)
    if scored_on is None or (scored_on in domains and method.adaptation):
        raise InputError(
            f"A search of method={method.name} from source={experiment.source} needs a data "
            "set to score its trials on that is neither source nor target: --set "
            "search.scored_on=NAME."
        )
    trial: Point = {**settings, **_ABOUT_THE_TARGET, "seed": search.seed, "target": scored_on}
    if any("nonzero" in metric for metric in search.metrics):
        trial["measure"] = "activations"
    if domains == [scored_on]:
        return trial | {"pool": "val_classes"}
    if scored_on in domains:
        rest = "+".join(name for name in domains if name != scored_on)
        return trial | {"source": rest, "pool": "train_classes"}
    return trial


def _objective(
    search: Search, trial: Point, cells: list[Point], grid: Grid, inputs: Inputs, store: Store
) -> Objective:
    with _in_trials_of(trial):
        for key, each in search.dimensions.items():
            for value in (each.low, each.high) if isinstance(each, Range) else each:
                check_limits(experiment_from(trial | {key: value}))
        plan, *_ = (_plan(trial | dict(point), inputs, store) for point in ({}, *search.first))
    (cell,) = plan.cells
    scored = cell.datasets.target.dataset
    for axes in cells:
        experiment = experiment_from(grid.settings(axes) | search.middle)
        target = inputs.finder.datasets(experiment).target.dataset
        if scored and target and inputs.finder.shared(scored, target, experiment):
            raise InputError(
                f"The search would score its trials on images of the target {target.name}, which "
                "must stay unseen. Name another data set with --set search.scored_on=NAME, or "
                f"leave the common images out with --set target_without={scored.name}."
            )

    def result_key(point: Point) -> str | None:
        return _node_key(trial | point, inputs)

    results = list(map(result_key, islice(search.outline(), _MOST_POINTS_COMPARED + 1)))
    design = search.dimensions, search.first, search.metrics, search.pruner != "none"
    earlier = store.takeover.search_key(str(trial["method"]), *design, result_key)
    is_idle = set(results) == {result_key({})}
    key = earlier or _key(search, trial, results)
    return Objective(search, trial, cells, key, plan.problems, is_idle)


def _node_key(settings: Point, inputs: Inputs) -> str | None:
    with suppress(InputError):
        return inputs.chain(experiment_from(settings), is_trial=True).node.key
    return None


def _key(search: Search, trial: Point, results: list[str | None]) -> str:
    """A search's key. `results` are the keys of the results at points all over its space.

    They stand for the trials' settings, so one that no trial reads has no part in the key, unless
    the space is too large to cover.
    """
    space = {key: asdict(d) if isinstance(d, Range) else d for key, d in search.dimensions.items()}
    settings = trial if len(results) > _MOST_POINTS_COMPARED else {}
    described = switched_on({"space": space, "settings": settings})
    return key_of([described, search.first, search.pruner, search.metrics, results])


def _plan(settings: Point, inputs: Inputs, store: Store) -> Plan:
    return make_plan(Grid.of(settings), {}, inputs, store, is_trial=True)
