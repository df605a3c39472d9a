"""A run from start to end: plan, decode, schedule, log and write the results."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from fsray.analysis.cells import CellResult
from fsray.analysis.record import Heading, StudyRecord
from fsray.analysis.results import Results, write_progress, write_results, written_files
from fsray.api.collect import Collector
from fsray.api.console import stderr_console
from fsray.api.mirror import mirroring, records
from fsray.api.places import Places
from fsray.api.planning import Planner
from fsray.api.progress import live_progress
from fsray.engine.resources import Resources
from fsray.engine.run import run_input_stages, run_on_ray
from fsray.engine.schedule import Schedule
from fsray.study.plan import Plan
from fsray.tracking.reading import naming_trouble
from fsray.tracking.runs import summary_record
from fsray.tracking.tracker import Tracker
from fsray.tracking.ui import default_uri, without_passwords
from fsray.tracking.view import experiment_tags


def run_study(
    heading: Heading,
    make_planner: Callable[[], Planner],
    places: Places,
    resources: Resources,
    tracking_uri: str | None,
    show_progress: bool,
) -> Results:
    start = time.monotonic()
    console = stderr_console(show_progress)
    places.create()
    planner = make_planner()
    plan = planner.plan()
    plan.prepare(places.store)

    @cache
    def open_tracker() -> Tracker:
        with naming_trouble(uri := tracking_uri or default_uri(places.out)):
            return Tracker(uri, places.out, heading.study, heading.preset)

    if not planner.searches.are_done():
        planner.searches.run(resources, open_tracker(), console)
        plan = planner.plan()
        plan.prepare(places.store)
    searches = planner.searches.records()
    trials = sum(not task.stage.runs_in_driver for task in plan.pending.values())
    resources = replace(resources, workers=max(min(resources.workers, trials), 1))
    console.print(_announcement(heading, plan, resources), soft_wrap=True)

    schedule = Schedule(plan.pending)
    collector = Collector(plan, places.store, schedule)
    folder = places.out / heading.study / heading.preset
    interrupted = False

    def record(interrupted: bool) -> StudyRecord:
        cells = collector.cells()
        summary = {
            "study": heading.study,
            "preset": heading.preset,
            **_counts(plan, schedule, cells),
            "interrupted": interrupted,
            "wall_seconds": time.monotonic() - start,
        }
        inputs = [
            (str(next(iter(identity.values()))), stage)
            for stage, identity in collector.shared_stages()
            if "content" in stage.settings
        ]
        notes = [*plan.notes, *(search.summary for search in searches), *collector.warnings()]
        known = tracker.run_ids
        run_ids = [known.get(cell.key, "") for cell in cells]
        return StudyRecord(heading, cells, notes, inputs, run_ids, summary, searches)

    def save_progress() -> None:
        """What `fsray report` finds while this runs, or after it is killed."""
        write_progress(record(interrupted=True), folder)

    with live_progress(schedule, resources.workers, console) as tick:
        run_input_stages(schedule, places.store, tick)
        for warning in collector.warnings() if trials else ():
            console.print(warning, soft_wrap=True)
        tracker = open_tracker()
        with _tolerating_mlflow():
            tracker.describe(experiment_tags(heading, plan.grid.axes))
            tracker.log(planner.searches.runs(tracker, searches))
        try:
            with mirroring(tracker, collector, schedule, save_progress):
                run_on_ray(schedule, places.store, resources, tick)
        except KeyboardInterrupt:
            interrupted = True
    with _tolerating_mlflow():
        tracker.log(records(collector))

    final = record(interrupted)
    results = write_results(final, folder)
    files = {file.relative_to(folder).as_posix(): file for file in written_files(folder)}
    with _tolerating_mlflow():
        tracker.log([summary_record(final, files)])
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


@contextmanager
def _tolerating_mlflow() -> Iterator[None]:
    """The store has the results, so trouble with MLflow must not cost the user the tables."""
    try:
        yield
    except Exception as error:
        warning = f"MLflow is missing some runs; the same command adds them later. Cause: {error}"
        stderr_console().print(without_passwords(warning), soft_wrap=True)


def _counts(plan: Plan, schedule: Schedule, cells: list[CellResult]) -> dict[str, Any]:
    statuses = Counter(cell.status for cell in cells)
    computed = Counter(plan.tasks[key].stage.kind for key in schedule.finished.copy())
    return {
        "cells": {"finished": statuses["finished"], "failed": statuses["failed"]},
        "stages": {
            kind: {"computed": computed[kind], "reused": count["cached"]}
            for kind, count in plan.counts().items()
        },
    }
