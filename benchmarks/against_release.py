"""What has been made faster since the first release, against that release's own code.

Each side is `release_side.py` in a process of its own, and the two take turns.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from benchmarks.bench import Bench, Settings
from benchmarks.rows import Check, Row, Target

RELEASE = "b4abf3c"
CHECKOUT = Path(__file__).parents[1]
_ROUNDS = 2
# Not the preset, which has settings that the release does not know.
_SMALL = {"image_size": 32, "zoom": 1.0, "model.width": 32, "model.stem": "small"}
_UNTRAINED = {"source": "none", "target": "eurosat", "method": "fine_affine"}
_FINE_AFFINE: list[Settings] = [
    {**_SMALL, **_UNTRAINED, "episodes": 32, "head.epochs": 20},
    {**_UNTRAINED, "episodes": 1, "head.epochs": 10, "queries": 2},
]
_LFT = {
    **_SMALL,
    **{"source": "digits+glyphs", "target": "glyphs_faded", "feature_wise": "lft"},
    **{"model.width": 8, "episodic.start": "scratch", "episodic.validation_episodes": 0},
    **{"episodic.epochs": 1, "episodic.steps": 2, "episodic.queries": 8},
    **{"augment.crop": "shift", "augment.jitter": 0.0, "gnn.width": 8, "gnn.vote": 10.0},
}
_LEARNERS: dict[str, Settings] = {
    "MatchingNet": {"method": "matchingnet"},
    "the GNN": {"method": "gnn"},
    "the authors' transductive GNN": {"method": "gnn", "transductive": True},
}


def run(bench: Bench) -> Iterator[Row]:
    yield from lft_rows(bench)
    yield from fine_affine_rows(bench)


def lft_rows(bench: Bench) -> Iterator[Row]:
    cells = [_LFT | dict(each) for each in _LEARNERS.values()]
    for name, own, old in zip(_LEARNERS, *_both_sides(bench, "operations", cells), strict=True):
        losses = own["result"], old["result"]
        yield Row(
            f"Operations in an LFT step with {name}",
            own["cost"],
            Target("speedup", 2),
            RELEASE,
            old["cost"],
            "Counts in place of seconds, without views",
            Check(np.allclose(*losses, rtol=1e-3), "losses {:.5f} and {:.5f}".format(*losses)),
        )


def fine_affine_rows(bench: Bench) -> Iterator[Row]:
    rounds = [_both_sides(bench, "seconds", _FINE_AFFINE) for _ in range(_ROUNDS)]
    for at, settings in enumerate(_FINE_AFFINE):
        own, old = ([sides[side][at] for sides in rounds] for side in range(2))
        apart = np.abs(np.subtract(own[0]["result"], old[0]["result"]))
        yield Row(
            f"Fine-Affine, {settings['episodes']} episodes of {settings['head.epochs']} epochs at "
            f"{settings.get('image_size', 224)} px",
            min(each["cost"] for each in own),
            Target("speedup", 1.5),
            RELEASE,
            min(each["cost"] for each in old),
            f"CPU seconds of the stage on one thread. Each side's best of {_ROUNDS}",
            Check(apart.mean() < 0.2, f"accuracies {apart.mean():.2f} points apart"),
        )


def release_in(scratch: Path) -> Path:
    if not (folder := scratch / RELEASE).exists():
        files = subprocess.check_output(["git", "archive", "--format=zip", RELEASE], cwd=CHECKOUT)
        with ZipFile(BytesIO(files)) as archive:
            archive.extractall(folder)
    return folder


def _both_sides(bench: Bench, measure: str, cells: list[Any]) -> list[list[dict[str, Any]]]:
    def side(code: Path) -> Any:
        script, scratch = Path(__file__).with_name("release_side.py"), bench.scratch / "sides"
        words = [measure, bench.data, scratch / code.name, json.dumps(cells)]
        environment = os.environ | {"PYTHONPATH": str(code)}
        return json.loads(
            subprocess.check_output(
                [sys.executable, "-P", script, *map(str, words)], env=environment
            )
        )

    return [side(code) for code in (CHECKOUT, release_in(bench.scratch))]
