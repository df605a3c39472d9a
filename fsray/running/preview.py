"""What `--plan` shows: the work that a run would do, and on request its cost."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fsray.engine.resources import Machine, Request
from fsray.engine.stage import Node
from fsray.errors import InputError
from fsray.results.heading import Heading
from fsray.running.planning import Planner
from fsray.settings import Range
from fsray.study.plan import Cell, Due, Plan


def preview(planner: Planner, heading: Heading, to_estimate: Request | None) -> dict[str, Any]:
    """Where seeds are added, it is of the least work, and `at_most` of the most."""
    plans = _least_and_most(planner, heading) if heading.rounds else [planner.plan()]
    sizes: list[dict[str, Any]] = [{"cells": len(e.cells), "stages": e.counts()} for e in plans]
    if to_estimate:
        if problems := plans[0].problems:
            raise InputError("\n".join(["An estimate needs the data.", *problems]))
        works = [list(_work(planner, plan)) for plan in plans]
        costs = planner.of_task.estimate(works, to_estimate.on_machine(Machine.here()))
        sizes = [size | {"estimate": cost} for size, cost in zip(sizes, costs, strict=True)]
    seeds = {cell.axes["seed"]: None for cell in plans[0].cells}
    return {
        "preset": heading.preset,
        "cells": len(plans[0].cells),
        "axes": plans[0].grid.axes | ({"seed": list(seeds)} if heading.rounds else {}),
        **sizes[0],
        "searches": planner.searches.counts(),
        "warnings": [
            *plans[0].warnings,
            *planner.of_task.disk_warnings(plans[0], planner.places.store),
        ],
        "problems": plans[0].problems,
        **({"at_most": {"seeds": len(heading.rounds.seeds), **sizes[1]}} if heading.rounds else {}),
    }


def _least_and_most(planner: Planner, heading: Heading) -> list[Plan]:
    from fsray.results.outline import outline_of
    from fsray.running.rounds import SeedSteering

    plan = planner.plan()
    seeding = SeedSteering(plan, outline_of(plan, heading), store := planner.places.store, None)
    return [plan.narrowed(each, store) for each in (seeding.needed, seeding.needed_at_most)]


def _work(planner: Planner, plan: Plan) -> Iterator[Due]:
    """A search's trials count as if none were pruned, and those that they share count once."""
    seen: set[str] = set()

    def pending(plan: Plan) -> Iterator[tuple[Node, Cell]]:
        for cell in filter(None, (e for each in plan.cells for e in (each, each.untuned))):
            for key, node in cell.lineage.items():
                if key in plan.pending and key not in seen:
                    seen.add(key)
                    yield node, cell

    yield from (Due(node, cell, 1) for node, cell in pending(plan))
    searches, where = planner.searches, (planner.of_task, planner.places.store)
    for objective, record in zip(searches.objectives, searches.records(), strict=True):
        search, shared = objective.search, set[str]()
        if left := search.trials - len(record.trials):
            corner = {
                key: each.low if isinstance(each, Range) else each[0]
                for key, each in search.dimensions.items()
            }
            with suppress(InputError):
                shared.update(
                    objective.plan(corner, *where).nodes if corner != search.middle else ()
                )
            for node, cell in pending(objective.plan(search.middle, *where)):
                yield Due(node, cell, 1 if node.key in shared or not node.parents else left)
