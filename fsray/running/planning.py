"""A study's plan, which its searches can change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fsray.errors import InputError
from fsray.results.verdicts import Rounds
from fsray.running.search_phase import Searches
from fsray.search.objectives import objectives_of, with_best_points
from fsray.search.space import Searching
from fsray.search.tuning_notes import tuning_warnings
from fsray.settings import Value
from fsray.study.claims import Claim
from fsray.study.grid import Grid
from fsray.study.idle_axes import idle_axis_warnings
from fsray.study.places import Places
from fsray.study.plan import Plan, TaskPlanner, make_plan


@dataclass(frozen=True)
class Planner:
    grid: Grid
    baseline: Mapping[str, Value]
    searching: Searching
    timed_alone: bool
    of_task: TaskPlanner
    places: Places
    rounds: Rounds | None = None
    claims: Sequence[Claim] = ()

    def __post_init__(self) -> None:
        reported = {self.grid.task.metric.name, *(claim.column for claim in self.claims)}
        searched = {goal.name for search in self.searching.chosen for goal in search.goals}
        self.of_task.expect(reported, searched)

    @cached_property
    def searches(self) -> Searches:
        store = self.places.store
        for search in self.searching.chosen:
            if (seen := search.sees(self.grid.task, self.claims)) and not search.oracle:
                raise InputError(
                    f"The search would choose settings by {seen[0]}, which the study reports, so "
                    "its results would look better than they are. Score it by a validation metric. "
                    "With --set search.oracle=true it runs, and every row says what it saw."
                )
        objectives = objectives_of(self.searching, self.grid, self.of_task, store)
        return Searches(objectives, self.of_task, store, self.places.out, self.claims)

    def plan(self) -> Plan:
        """Until a search is done, a stand-in point lets its cells be checked and counted."""
        objectives, best = self.searches.objectives, self.searches.best_points()
        grid = with_best_points(self.grid, objectives, best)
        where = self.of_task, self.places.store, self.timed_alone
        plan = make_plan(grid, self.baseline, *where)
        _check_metrics(plan, self.claims)
        if self.searching.shows_untuned and objectives:
            later = self.rounds.seeds[self.rounds.first :] if self.rounds else ()
            tuned = {axes for axes in grid.tuned if dict(axes)["seed"] not in later}
            plan = plan.with_untuned(make_plan(self.grid, {}, *where), tuned)
        problems = [*plan.problems, *(text for each in objectives for text in each.problems)]
        open_ones = (each for each in objectives if each.key not in best)
        stand_ins = {tuple(axes.items()) for each in open_ones for axes in each.cells}
        known = [cell for cell in plan.cells if tuple(cell.axes.items()) not in stand_ins]
        warnings = [
            *plan.warnings,
            *idle_axis_warnings(known),
            *tuning_warnings(self.searching, objectives, self.grid),
        ]
        return replace(plan, problems=list(dict.fromkeys(problems)), warnings=warnings)


def _check_metrics(plan: Plan, claims: Sequence[Claim]) -> None:
    """Refuses a metric that cells will lack. A claim with one side in the grid is not tested."""
    seed = plan.cells[0].axes["seed"]
    points = [(e, plan.grid.settings(e.axes)) for e in plan.cells if e.axes["seed"] == seed]
    for cell, _ in points:
        cell.check_metric(plan.grid.task.metric.name, "The study")
    for claim in claims:
        arm, versus = (
            [
                cell
                for cell, settings in points
                if side.items() <= settings.items()
                and all(settings.get(key) in values for key, values in claim.where.items())
            ]
            for side in (claim.arm, claim.versus)
        )
        for cell in arm + versus if arm and versus else ():
            cell.check_metric(claim.column, f"The claim {claim.text!r}")
