"""The searches that a study needs: one for each set of cells whose trials would be the same."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice

from fsray.errors import InputError, counted, first_few
from fsray.search.space import Search, Searching
from fsray.settings import Dimension, Range, Value
from fsray.store.keys import key_of, switched_on
from fsray.store.store import Store
from fsray.study.grid import Grid, Point
from fsray.study.plan import Plan, TaskPlanner, make_plan
from fsray.study.task import Task

_MOST_POINTS_COMPARED = 256


@dataclass(frozen=True)
class Objective:
    """One search. Cells that differ only in their test and seed share it."""

    task: Task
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

    def plan(self, point: Point, planner: TaskPlanner, store: Store) -> Plan:
        return _plan(self.task, self.settings | point, planner, store)


def objectives_of(
    searching: Searching, grid: Grid, planner: TaskPlanner, store: Store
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
        else:
            planner.check_unsearched(settings)
    objectives: dict[str, Objective] = {}
    for search, arm in zip(searches, arms, strict=True):
        earlier = set(objectives)
        parts = [(search, arm)]
        if search.is_auto:
            parts = list(_in_declared_spaces(search, arm, searching, grid, planner, store))
        elif searching.holds_arms:
            parts = list(_beside_arms_settings(search, arm, searching, grid))
        for new in (e for part in parts for e in _objectives_of_one(*part, grid, planner, store)):
            if new.key in earlier:
                raise InputError(
                    "Two searches of the list would run the same trials, since no trial reads the "
                    "test or the seed of a cell. One search serves all of those."
                )
            if same := objectives.get(new.key):  # no trial reads what sets their cells apart
                new = replace(same, cells=same.cells + new.cells)
            objectives[new.key] = new
    return list(objectives.values())


def _in_declared_spaces(
    search: Search,
    arm: list[Point],
    searching: Searching,
    grid: Grid,
    planner: TaskPlanner,
    store: Store,
) -> Iterator[tuple[Search, list[Point]]]:
    """A search for each set of cells, in the ranges that their code declares."""
    for trial, cells in _by_trial(search, arm, grid, planner):
        with _in_trials_of(trial, search, planner):
            _plan(grid.task, trial, planner, store)  # refuses what cannot run
        usual, space = _node_key(trial, planner), dict[str, Dimension]()
        # What sets an arm apart from the others is not for a search to move.
        fixed = {*searching.held, *grid.own_settings(cells[0])}
        for key, declared in planner.space(trial).items():
            on = _still_on(key, declared, searching)
            if key not in fixed and (each := _holding(on, trial[key])):
                others = (value for value in _ends(each) if value != trial[key])
                if any(_node_key(trial | {key: value}, planner) != usual for value in others):
                    space[key] = each
        if space:
            first = [{key: trial[key] for key in space}]
            yield replace(search, space=space, first=first).checked(grid.task, {}), cells


def _beside_arms_settings(
    search: Search, cells: list[Point], searching: Searching, grid: Grid
) -> Iterator[tuple[Search, list[Point]]]:
    """A search for each arm, without the settings that the arm gives."""
    on = {key: _still_on(key, each, searching) for key, each in search.dimensions.items()}
    for arm in dict.fromkeys(cell["arm"] for cell in cells):
        given = grid.links.get(("arm", arm), {})
        if space := {key: each for key, each in on.items() if each and key not in given}:
            points = dict.fromkeys(tuple((key, e[key]) for key in space) for e in search.first)
            first = [dict(each) for each in points if set(each).isdisjoint(searching.off)]
            own = replace(search, space=space, first=first)
            yield own, [cell for cell in cells if cell["arm"] == arm]


def _still_on(key: str, dimension: Dimension, searching: Searching) -> Dimension:
    """Without the values that take a component out. A range of fractions never draws its ends."""
    off = [value for name, value in searching.off if name == key]
    if not isinstance(dimension, Range):
        return [each for each in dimension if each not in off]
    low, high = dimension.low, dimension.high
    if not all(isinstance(each, int) for each in (low, high, *off)):
        return dimension
    return replace(
        dimension, low=low + 1 if low in off else low, high=high - 1 if high in off else high
    )


def _ends(dimension: Dimension) -> list[Value]:
    return [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension


def _holding(dimension: Dimension, own: Value) -> Dimension | None:
    """None for a setting that is off the scale, such as a rate of 0."""
    if not isinstance(dimension, Range):
        return list(dict.fromkeys([own, *dimension]))
    if isinstance(own, str) or (dimension.log and own <= 0):
        return None
    return replace(dimension, low=min(dimension.low, own), high=max(dimension.high, own))


def _by_trial(
    search: Search, arm: list[Point], grid: Grid, planner: TaskPlanner
) -> list[tuple[Point, list[Point]]]:
    """The settings of a trial, with the cells that share it."""
    cells: dict[str, tuple[Point, list[Point]]] = {}
    for axes in arm:
        settings = grid.settings(axes) | search.middle | {"seed": search.seed}
        trial = planner.trial_settings(settings, search.scored_on, search.goals)
        cells.setdefault(key_of(trial), (trial, []))[1].append(axes)
    return list(cells.values())


@contextmanager
def _in_trials_of(trial: Point, search: Search, planner: TaskPlanner) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        scored_on = planner.scored_on(trial, search.goals)
        raise InputError(f"In the search's trials, scored on {scored_on}: {error}") from None


def _objectives_of_one(
    search: Search, arm: list[Point], grid: Grid, planner: TaskPlanner, store: Store
) -> list[Objective]:
    if not (cells := _by_trial(search, arm, grid, planner)):
        return []
    if taken := [key for key in search.dimensions if key in grid.axes]:
        raise InputError(f"{taken[0]} is an axis, so it cannot be searched too.")
    if search.seed in grid.axes["seed"]:
        raise InputError(
            f"seed={search.seed} is the search's own seed. The best settings are partly luck with "
            "that seed, so the cells need fresh ones. Change the cells' seeds, or set search.seed."
        )
    return [_objective(search, *each, grid, planner, store) for each in cells]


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


def _objective(
    search: Search, trial: Point, cells: list[Point], grid: Grid, planner: TaskPlanner, store: Store
) -> Objective:
    with _in_trials_of(trial, search, planner):
        for key, each in search.dimensions.items():
            for value in _ends(each):
                planner.check_value(trial | {key: value})
        points = ({}, *search.first)
        plan, *_ = (_plan(grid.task, trial | dict(point), planner, store) for point in points)
    planner.check_trial(plan.cells[0], (grid.settings(axes) | search.middle for axes in cells))
    for goal in search.goals:
        plan.cells[0].check_metric(goal.name, "A search")

    def result_key(point: Point) -> str | None:
        return _node_key(trial | point, planner)

    results = list(map(result_key, islice(search.outline(), _MOST_POINTS_COMPARED + 1)))
    design = search.dimensions, search.first, search.metrics, search.pruner != "none"
    earlier = store.takeover.search_key(planner.search_name(trial), *design, result_key)
    is_idle = set(results) == {result_key({})}
    key = earlier or _key(search, trial, results)
    if definitions := planner.definitions(trial, search.goals):
        key = key_of([key, definitions])
    return Objective(grid.task, search, trial, cells, key, plan.problems, is_idle)


def _node_key(settings: Point, planner: TaskPlanner) -> str | None:
    with suppress(InputError):
        return planner.node(settings, is_trial=True).key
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


def _plan(task: Task, settings: Point, planner: TaskPlanner, store: Store) -> Plan:
    return make_plan(Grid.of(settings, task=task), {}, planner, store, is_trial=True)


def tuning_warnings(
    searching: Searching, objectives: Sequence[Objective], grid: Grid
) -> Iterator[str]:
    if searching.passed_over:
        yield (
            f"Only one search of a mapping runs, so {first_few(searching.passed_over)} did not "
            "run. To tune several arms, give a list: search=[Search(...), Search(...)]."
        )
    for space in dict.fromkeys(", ".join(e.search.dimensions) for e in objectives if e.is_idle):
        yield f"A search of {space} tunes nothing for the cells that never read it."
    trials = {tuple(cell.items()): e.budget for e in objectives for cell in e.cells}
    named = [key for search in searching.chosen for key in search.arm]
    if any(each.is_idle for each in objectives) or any(e.is_auto for e in searching.chosen):
        named += [
            axis
            for axis, each in grid.axes.items()
            if each[1:] and axis not in grid.task.standing_axes
        ]
    if not (axes := list(dict.fromkeys(named))):
        return

    def arm(point: Point) -> str:
        settings = grid.settings(point)
        return " with ".join(f"{axis}={settings[axis]}" for axis in axes)

    budgets = {arm(point): trials.get(tuple(point.items()), 0) for point in grid.points()}
    if len(set(budgets.values())) > 1:
        tuned = [f"{name} ({counted(count, 'trial')})" for name, count in budgets.items() if count]
        is_for_all = any(each.is_for_the_rest for each in searching.chosen)
        untuned = [name for name, count in budgets.items() if not count]
        yield (
            f"The arms are not tuned alike. Tuned by a search: {first_few(tuned, 10)}."
            + f" {'With nothing to tune' if is_for_all else 'Not tuned'}: {first_few(untuned, 10)}."
            * bool(untuned)
        )
