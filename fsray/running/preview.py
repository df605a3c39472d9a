"""What `--plan` shows: the work that a run would do, and on request its cost."""

from typing import Any

from fsray.engine.resources import Machine, Request
from fsray.fewshot.planning.disk_space import disk_warnings
from fsray.results.record import Heading
from fsray.running.planning import Planner
from fsray.study.plan import Plan


def preview(planner: Planner, heading: Heading, to_estimate: Request | None) -> dict[str, Any]:
    """Where seeds are added, it is of the least work, and `at_most` of the most."""
    plans = _least_and_most(planner, heading) if heading.rounds else [planner.plan()]
    sizes: list[dict[str, Any]] = [{"cells": len(e.cells), "stages": e.counts()} for e in plans]
    if to_estimate:
        from fsray.fewshot.planning.estimate import estimate_costs

        costs = estimate_costs(planner, plans, to_estimate.on_machine(Machine.here()))
        sizes = [size | {"estimate": cost} for size, cost in zip(sizes, costs, strict=True)]
    seeds = {cell.axes["seed"]: None for cell in plans[0].cells}
    return {
        "preset": heading.preset,
        "cells": len(plans[0].cells),
        "axes": plans[0].grid.axes | ({"seed": list(seeds)} if heading.rounds else {}),
        **sizes[0],
        "searches": planner.searches.counts(),
        "warnings": [*plans[0].warnings, *disk_warnings(plans[0], planner.places.store)],
        "problems": plans[0].problems,
        **({"at_most": {"seeds": len(heading.rounds.seeds), **sizes[1]}} if heading.rounds else {}),
    }


def _least_and_most(planner: Planner, heading: Heading) -> list[Plan]:
    from fsray.running.outlining import outline_of
    from fsray.running.rounds import SeedSteering

    plan = planner.plan()
    seeding = SeedSteering(plan, outline_of(plan, heading), store := planner.places.store, None)
    return [plan.narrowed(each, store) for each in (seeding.needed, seeding.needed_at_most)]
