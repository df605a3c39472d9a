"""A study's plan, which its searches can change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fsray.fewshot.planning.chains import Inputs
from fsray.fewshot.planning.metric_checks import check_claimed_metrics, check_metric
from fsray.results.verdicts import Rounds
from fsray.running.search_phase import Searches
from fsray.search.goals import goals_of
from fsray.search.objectives import objectives_of, with_best_points
from fsray.search.space import Searching
from fsray.search.tuning_notes import tuning_warnings
from fsray.settings import Value
from fsray.study.claims import Claim
from fsray.study.grid import Grid
from fsray.study.idle_axes import idle_axis_warnings
from fsray.study.places import Places
from fsray.study.plan import Plan, make_plan


@dataclass(frozen=True)
class Planner:
    grid: Grid
    baseline: Mapping[str, Value]
    searching: Searching
    timed_alone: bool
    inputs: Inputs
    places: Places
    rounds: Rounds | None = None
    claims: Sequence[Claim] = ()

    @cached_property
    def searches(self) -> Searches:
        store = self.places.store
        for search in self.searching.chosen:
            goals_of(search.metrics)  # refuses an unknown one
        objectives = objectives_of(self.searching, self.grid, self.inputs, store)
        for objective in objectives:
            search = objective.search
            for metric in (e.metric for e in goals_of(search.metrics) if e.metric != "accuracy"):
                trial = objective.plan(search.middle, self.inputs, store).cells[0]
                check_metric(metric, trial, "A search")
        return Searches(objectives, self.inputs, store, self.places.out)

    def plan(self) -> Plan:
        """Until a search is done, a stand-in point lets its cells be checked and counted."""
        objectives, best = self.searches.objectives, self.searches.best_points()
        grid = with_best_points(self.grid, objectives, best)
        where = self.inputs, self.places.store, self.timed_alone
        plan = make_plan(grid, self.baseline, *where)
        check_claimed_metrics(self.claims, plan.cells)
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
