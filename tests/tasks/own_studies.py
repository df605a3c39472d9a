"""Plans and runs a study of a function or a command, without Ray and without its results."""

import os
import runpy
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import psutil

from fsray import StageError, Study
from fsray.engine.attempts import attempt
from fsray.engine.execute import Order, execute
from fsray.study.places import Places


def write(name, text):
    (file := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(text).lstrip("\n"))
    return file


def function_in(file, name="train"):
    """As `fsray run FILE` defines it."""
    path = [*sys.path]
    sys.path.insert(0, str(Path.cwd()))
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode
    try:
        return runpy.run_path(str(Path(file).absolute()), run_name=Path(file).stem)[name]
    finally:
        sys.path[:], sys.dont_write_bytecode = path, before


def places():
    (found := Places.of(None, "fsray-out", None)).create()
    return found


def plan(set=(), name="own", **study):
    study = Study(name, **{"metric": "score"} | study)
    return study._planner("demo", set, places(), lambda *_: None, True).plan()


def keys(set=(), **study):
    return [cell.node.key for cell in plan(set, **study).cells]


def run(set=(), how=None, is_watched=False, **study):
    """Each cell's manifest, or its error."""
    store, outcomes = places().store, []
    for cell in plan(set, **study).cells:
        work = partial(execute, Order.of(cell.node), store, **{"threads": 1} | (how or {}))
        try:
            attempt(work, store, cell.node.key, is_watched)
            outcomes.append(store.get(cell.node.key).manifest)
        except StageError as error:
            outcomes.append(error)
    return outcomes


def metrics(set=(), **study):
    outcomes = run(set, **study)
    assert [each for each in outcomes if isinstance(each, StageError)] == []
    return [each.facts["metrics"] for each in outcomes]


def scores(set=(), **study):
    return [each["score"] for each in metrics(set, **study)]


def is_stored(set=(), **study):
    return not plan(set, **study).pending


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(pids):
    return [
        pid
        for pid in map(int, pids)
        if os.path.exists(f"/proc/{pid}") and psutil.Process(pid).status() != "zombie"  # noqa: PTH110
    ]
