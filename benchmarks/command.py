"""fsray as a user runs it: the whole command, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.bench import Settings
from fsray.store.manifest import Manifest
from fsray.store.store import Store


def without_users_settings() -> dict[str, str]:
    """The environment for a command that must not use the user's store or cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith("FSRAY_")}


def time_fsray(*words: object) -> tuple[float, str]:
    """Seconds, and standard output."""
    command = [sys.executable, "-m", "fsray", *map(str, words)]
    env = without_users_settings()
    start = time.perf_counter()
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"fsray ended with status {done.returncode}: {done.stderr[-2000:]}")
    return time.perf_counter() - start, done.stdout


def time_study(settings: Settings, out: Path, *options: object) -> tuple[float, dict[str, Any]]:
    """`ablation_affines` with other settings. Gives its seconds, and its JSON."""
    words = []
    for key, value in settings.items():
        values = value if isinstance(value, list | range) else [value]
        words += ["--set", f"{key}={','.join(map(str, values))}"]
    seconds, text = time_fsray("run", "ablation_affines", *words, "--out", out, "--json", *options)
    return seconds, json.loads(text)


def manifests(out: Path) -> list[Manifest]:
    """In the order that their stages ended."""
    found = Store(out / "store", cached=False).find_all().values()
    return sorted((each.manifest for each in found), key=lambda each: each.finished_at)
