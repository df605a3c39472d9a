"""Commands on one store compute a shared stage once, and none waits for a holder that is gone."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest
from helpers import accuracies, of_kind, plan_for, run_without_ray

from fsray.engine.in_process import run_here
from fsray.engine.schedule import Schedule
from fsray.errors import HeldError
from fsray.store import leases
from fsray.store.leases import holder_of, leased
from fsray.store.store import Store

HOLDER = """
import sys
from fsray.store.leases import leased
from fsray.store.store import Store

with leased(Store(sys.argv[1]), sys.argv[2], "theirs"):
    print(flush=True)
    input()
"""


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return Store(request.getfixturevalue("bucket") if request.param == "s3" else tmp_path)


def rewrite(store, **fields):
    lease = json.loads(store.files.read("leases/k")) | fields
    store.files.write("leases/k", json.dumps(lease).encode())


def test_of_commands_that_race_one_gets_the_lease(store):
    barrier = Barrier(6)

    def race(command):
        barrier.wait()
        try:
            with leased(store, "k", command):
                barrier.wait()
                return True
        except HeldError:
            barrier.wait()
            return False

    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(race, "abcdef")) == 1
    assert list(store.files.list("leases")) == []


@pytest.mark.parametrize("is_here", [True, False], ids=["suspended", "on another machine"])
def test_a_holder_that_falls_silent_loses_its_lease(store, is_here):
    with leased(store, "k", "theirs"):
        if not is_here:
            rewrite(store, pid_space="another")
        for silence, is_held in ((5, True), (-5, True), (31, False), (-3600, False)):
            rewrite(store, seen_at=time.time() - silence)
            assert bool(holder_of(store, "k", "ours")) == is_held


def test_a_lease_is_kept_fresh(store, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.05)
    with leased(store, "k", "theirs"):
        rewrite(store, seen_at=0)
        deadline = time.monotonic() + 60
        while not holder_of(store, "k", "ours"):
            assert time.monotonic() < deadline
    assert list(store.files.list("leases")) == []


def test_a_command_does_not_wait_for_its_own_lost_worker(store):
    with leased(store, "k", "ours"):
        rewrite(store, pid_space="a lost node")
        with leased(store, "k", "ours"):
            assert holder_of(store, "k", "theirs")


def test_a_holder_leaves_its_successors_lease_alone(store):
    with leased(store, "k", "ours"):
        rewrite(store, command="theirs")
    assert holder_of(store, "k", "ours")
    assert [each.name for each in store.files.list("leases")] == ["leases/k"]


@pytest.mark.parametrize("content", [b"", b"{}", b"[1]", b"\xff"])
def test_a_damaged_lease_gives_way(store, content):
    store.files.write("leases/k", content)
    with leased(store, "k", "ours"):
        assert holder_of(store, "k", "theirs")


def test_stages_run_where_no_lease_can_be_written(data, tmp_path):
    (tmp_path / "leases").write_text("not a folder")
    plan = run_without_ray(data, tmp_path)
    assert Store(tmp_path).find_all().keys() == plan.nodes.keys()


def test_a_stage_is_left_to_its_holder_and_taken_over_when_that_is_killed(data, tmp_path):
    plan, waits = plan_for(data, tmp_path), []
    schedule, (training,) = Schedule(plan.pending), of_kind(plan, "pretrain")
    command = [sys.executable, "-c", HOLDER, tmp_path, training.key]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:

        def tick():
            if schedule.held:
                waits.append((*schedule.progress(1).holders, Store(tmp_path).find(training.key)))
                holder.kill()
                holder.wait()

        holder.stdout.readline()
        run_here(schedule, Store(tmp_path), "cpu", tick)
    ((named, published),) = waits
    assert (named.split()[:2], published) == (["process", str(holder.pid)], None)
    assert (schedule.finished, schedule.adopted) == (plan.nodes.keys(), set())


def test_a_command_that_arrives_in_mid_training_does_not_train_too(data, tmp_path):
    plans = [plan_for(data, tmp_path / "shared") for _ in range(2)]
    (training,) = of_kind(plans[0], "pretrain")
    first, second = (Schedule(plan.pending) for plan in plans)
    has_arrived, trained_too, shared = Event(), [], Store(tmp_path / "shared")

    def arrive():
        progress = second.progress(1)
        trained_too.extend(["pretrain"] if "pretrain" in progress.running else [])
        if trained_too or progress.holders:
            has_arrived.set()

    def pause():
        if "pretrain" in first.progress(1).running and not has_arrived.is_set():
            later.append(threads.submit(run_here, second, shared, "cpu", arrive))
            assert has_arrived.wait(60)

    later = []
    with ThreadPoolExecutor(1) as threads:
        run_here(first, shared, "cpu", pause)
        later[0].result()
    assert (trained_too, training.key in second.adopted) == ([], True)
    assert first.adopted ^ second.adopted == plans[0].nodes.keys()
    alone = run_without_ray(data, tmp_path / "alone")
    assert accuracies(plans[1], tmp_path / "shared") == accuracies(alone, tmp_path / "alone")
