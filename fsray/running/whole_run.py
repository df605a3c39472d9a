"""A run from start to end: plan, decode, schedule, log and write the results."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

from rich.console import Console

from fsray.engine.in_process import run_input_stages
from fsray.engine.interrupts import interruptible
from fsray.engine.runner import Runner
from fsray.engine.schedule import Schedule
from fsray.errors import counted
from fsray.report.exhibits.arm_scores import scores_so_far
from fsray.results.folder import Results, write_progress, write_results, write_summary
from fsray.results.heading import Heading
from fsray.results.outline import Outline, outline_of, save_outline
from fsray.results.record import StudyRecord
from fsray.running.collect import Collector
from fsray.running.console import stderr_console
from fsray.running.first_results import hurry_first_results
from fsray.running.mirror import log_runs, log_summary, mirroring, with_timeout
from fsray.running.planning import Planner
from fsray.running.progress import live_progress
from fsray.running.receipt import Receipt, read_receipt, write_receipt
from fsray.running.rounds import SeedSteering
from fsray.store import logs
from fsray.store.logbook import Logbook
from fsray.study.places import Places
from fsray.study.plan import Plan
from fsray.tracking.link import Link

_LOGGING_SECONDS_AFTER_A_STOP = 3.0
_PAUSES_FOR_MLFLOW = (0, 2, 8)


def run_study(
    heading: Heading,
    make_planner: Callable[[], Planner],
    places: Places,
    runner: Runner,
    link: Link,
    console: Console,
) -> Results:
    start, store = time.monotonic(), places.store
    say = partial(console.print, soft_wrap=True)
    folder = places.out / heading.study / heading.preset
    places.create()
    with interruptible(), Logbook(store, heading.study, heading.preset) as logbook, runner:
        with logbook.unless_it_fails():
            planner = make_planner()
            plan = _prepared(planner)
            heading = planner.of_task.described(heading, planner.grid)
        if not planner.searches.are_done():
            link.open()
            planner.searches.run(runner, link, console, logbook)
            plan = _prepared(planner)
        outline = outline_of(plan, heading, planner.searches.records())
        seeding = SeedSteering(plan, outline, store, runner.workers) if heading.rounds else None
        if seeding:
            schedule, collector = seeding.schedule, seeding.collector
        else:
            schedule = Schedule(plan.pending)
            collector = Collector(outline, store, schedule.is_due, schedule.errors)
        schedule.resumed |= store.with_checkpoints()
        runner.prepare(schedule)
        first_work = plan.narrowed(seeding.needed, store) if seeding else plan
        say(_announcement(heading, first_work, runner, schedule))
        for warning in planner.of_task.disk_warnings(first_work, store):
            say(warning)

        def note_outline() -> tuple[Outline, str]:
            shown = outline.narrowed(seeding.needed) if seeding else outline
            logbook.note(outline=(digest := save_outline(shown, store)))
            return shown, digest

        _, digest = note_outline()
        logbook.save()

        def record(interrupted: bool) -> StudyRecord:
            seconds = time.monotonic() - start
            computed = schedule.nodes.keys() - schedule.adopted
            reader = collector
            if seeding:
                reader = Collector(note_outline()[0], store, seeding.is_due, schedule.errors)
            made = reader.record(link.run_ids, computed, interrupted, seconds)
            logbook.note(scores=scores_so_far(made))
            return made

        def save_progress() -> None:
            """What `fsray report` finds while this runs, or after it is killed."""
            logbook.note(errors=dict(schedule.errors))
            write_progress(record(interrupted=True), folder)

        def with_predictions(results: Results) -> Results:
            cells = [plan.cells[at] for at in seeding.needed] if seeding else plan.cells
            done = list(compress(cells, results.cells["status"] == "finished"))
            read = partial(planner.of_task.predictions, done, store)
            return replace(results, _read_predictions=read)

        receipt = None if schedule.nodes else read_receipt(folder, [digest, *collector.attempts()])
        if receipt and _is_logged(receipt, link, collector):
            results = write_summary(record(interrupted=False), folder)
            write_receipt(folder, [digest, *collector.attempts()], link)
            return with_predictions(results)

        interrupted = False
        left = "at least {} left" if seeding else "{} left"
        with live_progress(schedule, runner.workers, console, logbook, left) as tick:
            run_input_stages(schedule, store, tick)
            for warning in collector.warnings() if schedule.trials else ():
                say(warning)
            runner.warm_up(schedule)
            link.open()
            show_first_results = hurry_first_results(plan.cells, schedule, collector, console)

            def between_steps() -> None:
                tick()
                show_first_results()

            try:
                with mirroring(link, collector, lambda: schedule.settled, save_progress):
                    runner.run(schedule, between_steps, seeding)
            except KeyboardInterrupt:
                interrupted = True
        runner.close()
        if printed := logs.keys_with_logs(store, schedule.finished):
            first = logs.address(store, printed[0])
            stages = counted(len(printed), "stage")
            say(f"{stages} printed something. Each has a log, such as {first}")

        logbook.note(errors=dict(schedule.errors))
        results = _conclude(collector, link, lambda: record(interrupted), folder, interrupted)
        if results.earlier:
            say(f"These results replace others, which are kept in {results.earlier}")
        if interrupted or not results.finished:
            logbook.note(state="interrupted" if interrupted else "failed")
        elif not link.trouble:
            write_receipt(folder, [note_outline()[1], *collector.attempts()], link)
        return with_predictions(results)


def _prepared(planner: Planner) -> Plan:
    """Plans, and prepares the store. With added seeds, damage is cleared once a cell needs it."""
    plan = planner.plan()
    (replace(plan, damaged=[]) if planner.rounds else plan).prepare(planner.places.store)
    return plan


def _is_logged(receipt: Receipt, link: Link, collector: Collector) -> bool:
    """Whether MLflow has the very runs that the files name."""
    if receipt.covers(link):
        link.run_ids = receipt.run_ids
        return True
    return log_runs(link, collector) and receipt.run_ids.items() <= link.run_ids.items()


def _conclude(
    collector: Collector,
    link: Link,
    record: Callable[[], StudyRecord],
    folder: Path,
    interrupted: bool,
) -> Results:
    """Logs to MLflow and writes the results, even if MLflow fails. A stop waits only briefly."""
    if interrupted:
        is_logged = with_timeout(partial(log_runs, link, collector), _LOGGING_SECONDS_AFTER_A_STOP)
        is_logged &= not link.trouble
    else:
        is_logged = any(_catch_up(link, collector, pause) for pause in _PAUSES_FOR_MLFLOW)
    final = record()
    results = write_results(final, folder, with_figures=not interrupted)
    if not (is_logged and (interrupted or log_summary(link, final, folder))):
        cause = f" Cause: {link.trouble}" if link.trouble else ""
        warning = f"MLflow is missing some runs; the same command adds them later.{cause}"
        stderr_console().print(warning, soft_wrap=True)
    return results


def _catch_up(link: Link, collector: Collector, pause: float) -> bool:
    time.sleep(pause)
    return link.write(lambda tracker: tracker.reconcile()) and log_runs(link, collector)


def _announcement(heading: Heading, plan: Plan, runner: Runner, schedule: Schedule) -> str:
    cached = len(plan.nodes) - len(plan.pending)
    cells, stages = counted(len(plan.cells), "cell"), counted(len(plan.nodes), "stage")
    text = f"{heading.title}: {cells} in {stages}, {cached:,} cached"
    if heading.rounds:
        text += f"; open claims get more seeds, up to {len(heading.rounds.seeds)}"
    if plan.damaged:
        text += f", {len(plan.damaged)} damaged or cleared in the store"
    if schedule.trials:
        text += f"; workers: {min(runner.workers(), schedule.trials)} ({runner.device})"
    return text
