"""What `make run` starts: how soon it shows a table, and its time against the first release."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from benchmarks.against_release import CHECKOUT, RELEASE, release_in
from benchmarks.bench import Bench
from benchmarks.command import without_users_settings
from benchmarks.rows import Check, Row, Target

_GRID_OF_THE_RELEASE = "--set", "target=digits,glyphs_faded,glyphs_printed", "--set", "seed=0,1"
_AXES = ["norm", "method", "target", "shots", "seed"]


def run(bench: Bench) -> Iterator[Row]:
    yield first_table_row(bench)
    yield whole_run_row(bench)


def first_table_row(bench: Bench) -> Row:
    start = time.perf_counter()
    with _demo(CHECKOUT, bench.scratch / "first-table") as process:
        is_shown = any("First results" in line for line in process.stdout or ())
        seconds = time.perf_counter() - start
        process.terminate()
    return Row(
        "The demo's first, partial table",
        seconds,
        Target("seconds", 45),
        sample="From the command's start, into an empty folder",
        check=Check(is_shown, "shown" if is_shown else "never shown"),
    )


def whole_run_row(bench: Bench) -> Row:
    def side(code: Path) -> tuple[float, "pd.Series[float]"]:
        out, start = bench.scratch / "demos" / code.name, time.perf_counter()
        with _demo(code, out, *_GRID_OF_THE_RELEASE) as process:
            output = process.stdout.read() if process.stdout else ""
        seconds = time.perf_counter() - start
        if process.returncode:
            raise RuntimeError(f"The demo ended with status {process.returncode}: {output[-2000:]}")
        cells = pd.read_csv(out / "ablation_affines" / "demo" / "cells.csv")
        return seconds, cells.set_index(_AXES)["accuracy"]

    (seconds, own), (old_seconds, old) = map(side, (CHECKOUT, release_in(bench.scratch)))
    apart = (own - old).abs().mean(skipna=False)
    return Row(
        f"The demo on {len(own)} cells",
        seconds,
        Target("speedup", 1.5),
        RELEASE,
        old_seconds,
        "The whole command, once on each side",
        Check(apart < 0.2, f"accuracies {apart:.2f} points apart"),
    )


@contextmanager
def _demo(code: Path, out: Path, *options: str) -> Iterator["subprocess.Popen[str]"]:
    """Waits for its end."""
    with subprocess.Popen(
        [sys.executable, code / "studies" / "ablation_affines.py", "--out", out, *options],
        cwd=code,  # Ray's workers import from here first
        env=without_users_settings() | {"PYTHONPATH": str(code), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        yield process
        process.communicate()
