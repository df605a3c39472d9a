"""A run from start to end: plan, decode, schedule, log and write the results."""

import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fsray.analysis.cells import CellResult
from fsray.analysis.frames import cell_frame, episode_frame
from fsray.analysis.results import Results, write_results
from fsray.analysis.table import make_table
from fsray.api.collect import Collector
from fsray.api.console import stderr_console
from fsray.api.mirror import mirroring, records
from fsray.api.places import Places
from fsray.api.progress import live_progress
from fsray.config.errors import InputError
from fsray.engine.resources import Resources
from fsray.engine.run import run_input_stages, run_on_ray
from fsray.engine.schedule import Schedule
from fsray.study.plan import Plan
from fsray.tracking.tracker import Tracker
from fsray.tracking.ui import default_uri


@dataclass(frozen=True)
class Heading:
    study: str
    preset: str
    question: str
    protocol_note: str

    @property
    def title(self) -> str:
        return f"{self.study}, {self.preset} preset"


def run_study(
    heading: Heading,
    make_plan: Callable[[], Plan],
    places: Places,
    resources: Resources,
    tracking_uri: str | None,
    show_progress: bool,
) -> Results:
    start = time.monotonic()
    console = stderr_console(show_progress)
    places.create()
    plan = make_plan()
    plan.prepare(places.store)
    trials = sum(not task.stage.runs_in_driver for task in plan.pending.values())
    resources = replace(resources, workers=max(min(resources.workers, trials), 1))
    console.print(_announcement(heading, plan, resources), soft_wrap=True)

    schedule = Schedule(plan.pending)
    collector = Collector(plan, places.store, schedule)
    interrupted = False
    with live_progress(schedule, resources.workers, console) as tick:
        run_input_stages(schedule, places.store, tick)
        for warning in collector.warnings() if trials else ():
            console.print(warning, soft_wrap=True)
        tracker = _open_tracker(tracking_uri or default_uri(places.out), places, heading)
        try:
            with mirroring(tracker, collector, schedule):
                run_on_ray(schedule, places.store, resources, tick)
        except KeyboardInterrupt:
            interrupted = True
    _catch_up(tracker, collector)

    cells = collector.cells()
    notes = [heading.protocol_note, *plan.notes, *collector.warnings()]
    results = Results(
        cells=cell_frame(cells, tracker.run_ids, heading.preset),
        episodes=episode_frame(cells, heading.preset),
        summary={
            "study": heading.study,
            "preset": heading.preset,
            **_counts(plan, schedule, cells),
            "interrupted": interrupted,
            "wall_seconds": time.monotonic() - start,
        },
        table=make_table(heading.title, heading.question, cells, notes),
        folder=places.out / heading.study / heading.preset,
    )
    write_results(results)
    return results


def _announcement(heading: Heading, plan: Plan, resources: Resources) -> str:
    cached = len(plan.tasks) - len(plan.pending)
    text = f"{heading.title}: {len(plan.cells):,} cells in {len(plan.tasks):,} stages"
    text += f", {cached:,} cached"
    if plan.damaged:
        text += f", {len(plan.damaged)} damaged in the store"
    if plan.pending:
        device = f"{resources.gpus_per_trial:g} GPU each" if resources.gpus_per_trial else "CPU"
        text += f"; workers: {resources.workers} ({device})"
    return text


def _open_tracker(uri: str, places: Places, heading: Heading) -> Tracker:
    try:
        return Tracker(uri, places.out, heading.study, heading.preset)
    except Exception as error:  # MLflow, its database drivers and HTTP share no base class
        raise InputError(_without_passwords(f"Cannot open MLflow at {uri}: {error}")) from None


def _catch_up(tracker: Tracker, collector: Collector) -> None:
    """The store has the results, so trouble with MLflow must not cost the user the tables."""
    try:
        tracker.log(records(collector))
    except Exception as error:
        warning = f"MLflow is missing some runs; the same command adds them later. Cause: {error}"
        stderr_console().print(_without_passwords(warning), soft_wrap=True)


def _without_passwords(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://***@", text)


def _counts(plan: Plan, schedule: Schedule, cells: list[CellResult]) -> dict[str, Any]:
    statuses = Counter(cell.status for cell in cells)
    computed = Counter(plan.tasks[key].stage.kind for key in schedule.finished)
    return {
        "cells": {"finished": statuses["finished"], "failed": statuses["failed"]},
        "stages": {
            kind: {"computed": computed[kind], "reused": count["cached"]}
            for kind, count in plan.counts().items()
        },
    }
