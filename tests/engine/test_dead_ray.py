"""A driver whose Ray has died or frozen still ends."""

import signal
import time

import pytest
from processes import watch

# Its one stage never ends. Once that runs, a file says so.
DRIVER = """
import pathlib, sys, time
import ray
from fsray.engine import sentinel
from fsray.engine.interrupts import interruptible
from fsray.engine.resources import Request
from fsray.engine.runner import Runner
from fsray.engine.schedule import Schedule
from fsray.engine.stage import Node, Stage
from fsray.store.store import Store

class Endless(Stage):
    kind = "endless"

    def run(self, job):
        while True:
            job.progress(0.5)
            time.sleep(0.1)

def tick():
    if schedule.progress(1).lone_share:
        pathlib.Path("running").touch()
    if pathlib.Path("ask").exists():
        pathlib.Path("asking").touch()
        ray.nodes()  # as Tune and a cluster's driver do now and then

sentinel._NOTICE_SECONDS, sentinel._PATIENCE_SECONDS = 1, 3
node = Node(Endless())
schedule = Schedule({node.key: node})
try:
    with interruptible(), Runner(Request(workers=1), None, Store("store"), print) as runner:
        runner.run(schedule, tick)
except KeyboardInterrupt:
    sys.exit("stopped in good order")
"""

WITHOUT_RAY = """
import os, signal, time
from fsray.engine import sentinel

sentinel._NOTICE_SECONDS, sentinel._PATIENCE_SECONDS = 0.5, 1
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
with sentinel.ended_by_a_signal():
    {}
time.sleep(2)
"""


def gcs_of(driver):
    (server,) = (child for child in driver.children() if child.name() == "gcs_server")
    return server


@pytest.mark.slow
def test_a_signal_ends_a_driver_that_is_inside_a_call_to_a_silent_gcs(tmp_path):
    sent, agents = [], set()

    def disturb(driver):
        if (tmp_path / "asking").exists() and not sent:
            time.sleep(1)  # for the call to begin
            driver.terminate()
            sent.append(driver)
        elif (tmp_path / "running").exists() and not (tmp_path / "ask").exists():
            agents.update(each for each in driver.children(True) if each.name().endswith("Agent"))
            gcs_of(driver).suspend()
            (tmp_path / "ask").touch()

    run = watch(["-c", DRIVER], tmp_path, disturb)
    assert (run.status, len(sent)) == (-signal.SIGKILL, 1), run.stderr
    assert "Ray does not answer, so fsray is killed. Repeat the command to go on" in run.stderr
    assert set(run.survivors) <= agents  # which end by themselves a minute later


@pytest.mark.slow
def test_a_run_stops_by_itself_when_its_gcs_dies(tmp_path):
    killed = []

    def disturb(driver):
        if (tmp_path / "running").exists() and not killed:
            killed.append(gcs_of(driver).kill())

    run = watch(["-c", DRIVER], tmp_path, disturb)
    assert "Ray's gcs_server died" in run.stdout, run.stderr
    assert (run.status, run.stderr.splitlines()[-1]) == (1, "stopped in good order")


@pytest.mark.parametrize(
    ("block", "status"),
    [
        ("signal.raise_signal(signal.SIGINT); time.sleep(60)", -signal.SIGKILL),
        ("signal.raise_signal(signal.SIGTERM)", 0),
        ("signal.raise_signal(signal.SIGUSR1); time.sleep(2)", 0),
        ("os.fork() or (signal.raise_signal(signal.SIGTERM), os._exit(0)); time.sleep(2)", 0),
    ],
    ids=["too long after Ctrl-C", "ends in time", "another signal", "a child's signal"],
)
def test_only_a_stop_that_takes_too_long_kills(block, status, tmp_path):
    run = watch(["-c", WITHOUT_RAY.format(block)], tmp_path)
    assert (run.status, run.survivors) == (status, []), run.stderr
