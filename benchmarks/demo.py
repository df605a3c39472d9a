"""How soon what `make run` starts shows a table."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.command import without_users_settings
from benchmarks.rows import Check, Row, Target

_DEMO = Path(__file__).parents[1] / "studies" / "ablation_affines.py"


def run(bench: Bench) -> Iterator[Row]:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, _DEMO, "--out", bench.scratch / "first-table"],
        env=without_users_settings() | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        is_shown = any("First results" in line for line in process.stdout or ())
        seconds = time.perf_counter() - start
        process.terminate()
        process.communicate()
    yield Row(
        "The demo's first, partial table",
        seconds,
        Target("seconds", 45),
        sample="From the command's start, into an empty folder",
        check=Check(is_shown, "shown" if is_shown else "never shown"),
    )
