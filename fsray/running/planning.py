"""A study's plan, which its searches can change."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from fsray.config.dotted import Value
from fsray.running.places import Places
from fsray.running.search_phase import Searches
from fsray.study.chains import Inputs
from fsray.study.grid import Grid
from fsray.study.objectives import objectives_of, with_best_points
from fsray.study.plan import Plan, make_plan
from fsray.study.search import Search


@dataclass(frozen=True)
class Planner:
    grid: Grid
    baseline: Mapping[str, Value]
    search: Search | None
    timed_alone: bool
    inputs: Inputs
    places: Places

    @cached_property
    def searches(self) -> Searches:
        objectives = objectives_of(self.search, self.grid, self.inputs, self.places.store)
        return Searches(objectives, self.inputs, self.places.store, self.places.out).continued()

    def plan(self) -> Plan:
        """Until a search is done, a stand-in point lets its cells be checked and counted."""
        objectives = self.searches.objectives
        grid = with_best_points(self.grid, objectives, self.searches.best_points())
        plan = make_plan(grid, self.baseline, self.inputs, self.places.store, self.timed_alone)
        problems = [*plan.problems, *(text for each in objectives for text in each.problems)]
        return replace(plan, problems=list(dict.fromkeys(problems)))
