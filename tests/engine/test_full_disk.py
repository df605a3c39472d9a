"""A write that the system refuses gives a plain error, and costs nothing that was stored."""

import errno
import resource
from contextlib import contextmanager

import pytest
from helpers import CPU, TINY, as_options, fsray_command, of_kind, plan_for, run_without_ray

from fsray.engine.execute import Order, execute
from fsray.engine.in_process import InProcessRunner, run_input_stages
from fsray.engine.resources import Request
from fsray.engine.schedule import Schedule
from fsray.fewshot.stages import job
from fsray.store.store import Store


@contextmanager
def files_of_at_most(size):
    """The kernel cuts a write short as on a full disk, and this takes no root."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_weights_that_the_driver_cannot_save_give_no_traceback(data, tmp_path):
    options = as_options(TINY | {"source": "none", "model.width": 32, "method": "baseline"})
    options += ["--data", data, "--out", tmp_path]
    with files_of_at_most(2**20):
        result = fsray_command("run", "ablation_affines", *options)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit), result.stderr
    assert f"File too large: {tmp_path}/store/artifacts/" in result.stderr


def test_no_stage_publishes_a_file_that_was_cut_short(data, tmp_path):
    plan, store = run_without_ray(data, tmp_path), Store(tmp_path)
    for key, node in plan.nodes.items():
        whole = store.get(key)
        store.withdraw(key)
        for file in whole.folder.iterdir():
            with files_of_at_most(file.stat().st_size - 1), pytest.raises(OSError) as refusal:  # noqa: PT011
                execute(Order.of(node), store, CPU)
            assert (refusal.value.errno, store.find(key)) == (errno.EFBIG, None), file.name
        assert execute(Order.of(node), store, CPU).content == whole.content


def test_a_training_whose_weights_do_not_fit_is_not_repeated(data, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    plan, store = plan_for(data, tmp_path / "full"), Store(tmp_path / "full")
    schedule, (training,) = Schedule(plan.pending), of_kind(plan, "pretrain")

    def fill_after_the_last_epoch():
        if schedule.progress(1).lone_share == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))

    run_input_stages(schedule, store, lambda: None)
    with files_of_at_most(resource.RLIM_INFINITY):
        InProcessRunner(Request(), None, store, print).run(schedule, fill_after_the_last_epoch)
    error = schedule.errors[training.key]
    assert error.startswith(f"In pretrain: File too large: {store}/artifacts/{training.key}/")
    assert error.endswith("Make room, and the same command goes on from the last checkpoint.")

    shares = []
    resumed = execute(Order.of(training), store, CPU, progress=shares.append)
    run_without_ray(data, tmp_path / "roomy")
    assert (shares, resumed.content) == ([0], Store(tmp_path / "roomy").get(training.key).content)
