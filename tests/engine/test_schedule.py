import io

import pytest
from helpers import FITTED, accuracies, plan_for
from rich.console import Console

from fsray import InputError
from fsray.engine.in_process import run_here
from fsray.engine.resources import Machine, Request, Resources
from fsray.engine.schedule import Schedule
from fsray.fewshot.results.record import FewShotHeading
from fsray.results.outline import outline_of
from fsray.running.collect import Collector
from fsray.running.console import PlainConsole
from fsray.running.first_results import hurry_first_results
from fsray.running.progress import live_progress
from fsray.store.logbook import Logbook
from fsray.store.store import Store

GIB = 2**30


@pytest.fixture
def schedule(data, tmp_path):
    settings = {"method": FITTED, "train.epochs": [1, 50]}
    return Schedule(plan_for(data, tmp_path, settings).pending)


def finish_inputs(schedule):
    while schedule.driver_goes_next:
        schedule.finish(schedule.take().key)


def test_each_task_is_released_once_and_after_its_parents(schedule):
    order = []
    while not schedule.is_over:
        wave = list(iter(schedule.take, None))
        for node in wave:
            assert {parent.key for parent in node.parents.values()} <= schedule.finished
        for node in wave:
            schedule.finish(node.key)
        order += [node.key for node in wave]
    assert sorted(order) == sorted(schedule.nodes)


def test_the_longest_goes_first(schedule):
    finish_inputs(schedule)
    assert [node.stage.train.epochs for node in iter(schedule.take, None)] == [50, 1]


def test_a_failure_reaches_its_descendants_and_nothing_else(schedule):
    finish_inputs(schedule)
    failed = schedule.take().key
    schedule.fail(failed, "cause")
    while node := schedule.take():
        schedule.finish(node.key)
    below = {key for key, node in schedule.nodes.items() if failed in node.lineage}
    assert schedule.is_over
    assert schedule.errors == dict.fromkeys(below, "cause")
    assert schedule.finished == schedule.nodes.keys() - below


def test_time_left_is_unknown_until_a_trial_has_made_progress(schedule):
    finish_inputs(schedule)
    node = schedule.take()
    progress = schedule.progress(workers=2)
    assert (progress.done, progress.running, progress.waiting) == (2, {"pretrain": 1}, 15)
    assert progress.seconds_left is None
    schedule.advance(node.key, 0.5)
    assert schedule.progress(workers=2).seconds_left > 0
    assert 0.3 < schedule.progress(workers=2).share < 0.5


def test_a_checkpoints_share_does_not_shorten_the_time_left(schedule, monkeypatch):
    finish_inputs(schedule)
    key = schedule.take().key

    def left_after(*reports):
        for now, share in reports:
            monkeypatch.setattr("time.monotonic", lambda now=now: now)
            schedule.advance(key, share)
        return schedule.progress(workers=1).seconds_left

    resumed = left_after((0, 0), (10, 0.5), (20, 0.6))
    assert resumed == pytest.approx(left_after((0, 0), (50, 0.5), (60, 0.6)))
    assert left_after((0, 0), (10, 0.7)) is None


def test_a_stage_with_a_checkpoint_has_no_time_left_until_it_has_a_pace(schedule, tmp_path):
    finish_inputs(schedule)
    key, store = schedule.take().key, Store(tmp_path / "other")
    store.write_checkpoint(key, b"state")
    schedule.resumed |= store.with_checkpoints()
    schedule.advance(key, 0.5)
    assert schedule.progress(workers=1).seconds_left is None
    schedule.advance(key, 0.6)
    assert schedule.progress(workers=1).seconds_left > 0


def test_idle_workers_do_not_shorten_the_time_left(schedule):
    finish_inputs(schedule)
    begun = schedule.take().key
    schedule.advance(begun, 0.5)
    left = {
        key: node.effort * (0.5 if key == begun else 1)
        for key, node in schedule.nodes.items()
        if key not in schedule.finished
    }

    def chain(node):
        return left.get(node.key, 0) + max(map(chain, node.parents.values()), default=0)

    share = max(map(chain, schedule.nodes.values())) / sum(left.values())
    with_one, with_many = (schedule.progress(workers).seconds_left for workers in (1, 1000))
    assert with_many / with_one == pytest.approx(share)


@pytest.mark.parametrize(
    ("machine", "asked", "expected", "sharing"),
    [
        (Machine(8, 0, 64 * GIB), (None, 1, None), Resources(8, 1, 0), 8),
        (Machine(8, 0, 64 * GIB), (None, 3, None), Resources(2, 3, 0), 2),
        (Machine(8, 0, 64 * GIB), (1, 1, None), Resources(1, 1, 0), 1),
        (Machine(64, 0, 6 * GIB), (None, 1, None), Resources(4, 1, 0), 4),
        (Machine(8, 2, 64 * GIB), (None, 1, None), Resources(2, 1, 1, 2), 1),
        (Machine(8, 2, 64 * GIB), (9, 1, 0.3), Resources(6, 1, 0.3, 2), 3),
        (Machine(8, 2, 64 * GIB), (None, 1, 0), Resources(8, 1, 0), 8),
    ],
)
def test_resources_fit_the_machine(machine, asked, expected, sharing):
    resources = Request(*asked).on_machine(machine)
    assert (resources, resources.sharing) == (expected, sharing)


@pytest.mark.parametrize("asked", [(None, 9, None), (None, 1, 2), (None, 1, -1)])
def test_resources_that_no_trial_could_get_are_refused(asked):
    with pytest.raises(InputError, match="per-trial"):
        Request(*asked).on_machine(Machine(8, 2, 64 * GIB))


def test_a_slurm_allocation_limits_the_machine(monkeypatch):
    whole = Machine.here()
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert Machine.here() == Machine(1, 0, whole.memory)
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert Machine.here().memory == 100 * 2**20


def test_the_first_seeds_cheapest_cells_go_first_and_are_shown_once(data, tmp_path):
    settings = {"norm": ["bn", "fn"], "train.epochs": [1, 9], "shots": [1, 2], "seed": [0, 1, 2]}
    plan, store, said = plan_for(data, tmp_path, settings), Store(tmp_path), io.StringIO()
    schedule, shown_after = Schedule(plan.pending), []
    outline = outline_of(plan, FewShotHeading("first", "tiny", "", ""))
    collector = Collector(outline, store, schedule.is_due, schedule.errors)
    show = hurry_first_results(plan.cells, schedule, collector, PlainConsole(file=said, width=20))

    def tick():
        show()
        shown_after.extend([len(schedule.finished)] if said.getvalue() else [])

    run_here(schedule, store, "cpu", tick)
    heading, _, _, *rows = said.getvalue().strip().splitlines()
    assert heading.startswith("First results, with train.epochs=1, ")
    assert (shown_after[0], len(rows)) == (8, 2)
    first = plan.cells[0]
    accuracy = accuracies(plan, tmp_path)[0]
    assert rows[0].split()[:3] == [first.experiment.norm, f"{accuracy:.2f}", "±"]


def test_the_driver_takes_its_own_stages_while_others_await_an_empty_device(
    schedule, data, tmp_path
):
    finish_inputs(schedule)
    crowded = schedule.take()
    schedule.keep_for_an_empty_device(crowded.key)
    with schedule.on_empty_devices():
        schedule.add(plan_for(data, tmp_path, {"target": "parted", "pool": "all"}).pending)
        assert schedule.driver_goes_next
        finish_inputs(schedule)
        assert [node.key for node in iter(schedule.take, None)] == [crowded.key]
    assert {schedule.nodes[key].stage.kind for key in schedule.finished} == {"images"}


def test_a_terminal_shows_the_progress_as_a_bar(tmp_path):
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True)
    with (
        Logbook(Store(tmp_path)) as logbook,
        live_progress(Schedule({}), lambda: 1, console, logbook) as tick,
    ):
        tick()
    assert "0 stages done" in console.file.getvalue()
