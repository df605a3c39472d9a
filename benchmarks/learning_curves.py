"""Searches that cost nothing to run: published learning curves, looked up by their settings."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsray import Range

STEPS = 9
Curves = NDArray[np.float64]  # [points, steps], of accuracy in percent
Point = dict[str, Any]

LCBENCH_SPACE = {  # in the order of the surrogate's inputs
    "batch_size": Range(16, 512, log=True),
    "lr": Range(1e-4, 0.1, log=True),
    "momentum": Range(0.1, 0.99),
    "weight_decay": Range(1e-5, 0.1),
    "layers": Range(1, 5),
    "units": Range(64, 1024, log=True),
    "dropout": Range(0.0, 1.0),
}
IMAGENET_SPACE = {
    "epochs": Range(20, 100),
    "batch_size": Range(128, 1024, log=True),
    "lr": Range(5e-3, 50.0, log=True),
    "momentum": Range(0.7, 1.0),
    "weight_decay": Range(1e-6, 1e-3, log=True),
    "label_smoothing": Range(0.0, 0.5),
}
MULTINLI_SPACE = {
    "num_train_epochs": Range(1, 4),
    "train_batch_size": Range(16, 64),
    "learning_rate": Range(1e-6, 1e-3, log=True),
    "cls_drop_out": Range(0.0, 0.3),
}


@dataclass(frozen=True)
class LCBench:
    """YAHPO Gym's surrogate of LCBench (Pfisterer et al., 2022; Zimmer et al., 2021)."""

    folder: Path
    space = LCBENCH_SPACE
    noise = 3.0  # in points: half of its variance is a trial's, and half a step's

    def tasks(self) -> list[str]:
        settings = json.loads((self.folder / "config_space.json").read_text())["hyperparameters"]
        return list(settings[0]["choices"])

    def curves(self, task: str, points: list[Point]) -> Curves:
        model, codes = _surrogate(self.folder)
        epochs = np.round(np.arange(1, STEPS + 1) * 52 / STEPS)
        rows = [
            [epoch, *(point[key] for key in self.space)] for point in points for epoch in epochs
        ]
        inputs = {
            "x_cat": np.full((len(rows), 1), codes[task], np.int32),
            "x_cont": np.array(rows, np.float32),
        }
        return np.array(model.run(None, inputs)[0][:, 1], float).reshape(-1, STEPS)

    def best(self, task: str) -> float:
        """Of 2,000 random points."""
        shares = np.random.default_rng(0).random((2000, len(self.space)))
        points = [
            dict(zip(self.space, map(_at, self.space.values(), e), strict=True)) for e in shares
        ]
        return float(self.curves(task, points)[:, -1].max())


@dataclass(frozen=True)
class RealRuns:
    """Random searches of Lourie et al.'s OPDA. A point gets the curve of the nearest real run."""

    folder: Path
    space: dict[str, Range]
    names: tuple[str, ...]
    noise = 0.0  # they have their own

    def tasks(self) -> list[str]:
        return list(self.names)

    def curves(self, task: str, points: list[Point]) -> Curves:
        places, curves = _runs(self.folder, task, tuple(self.space.items()))
        asked = np.array(
            [[_share(e, point[key]) for key, e in self.space.items()] for point in points]
        )
        nearest: Curves = curves[np.square(asked[:, None] - places).sum(axis=2).argmin(axis=1)]
        return nearest

    def best(self, task: str) -> float:
        return float(_runs(self.folder, task, tuple(self.space.items()))[1][:, -1].max())


@cache
def _surrogate(folder: Path) -> tuple[Any, dict[str, int]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    codes = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"]
    return onnxruntime.InferenceSession(str(folder / "model.onnx"), options), codes


@cache
def _runs(folder: Path, task: str, space: tuple[tuple[str, Range], ...]) -> tuple[Curves, Curves]:
    """Each run's place in the unit cube, and its accuracy after each ninth; 0 once it diverged."""
    runs = list(map(json.loads, (folder / f"{task}_tuning.results.jsonl").read_text().splitlines()))
    curves = []
    for run in runs:
        if "learning_curves" in run:
            whole = [accuracy for _, accuracy in run["learning_curves"]["matched"]]
        else:
            whole = [each["top_1"] for each in run["learning_curve"]]
            whole += [0] * (run["epochs"] - len(whole))
        curves.append([100 * whole[-(-len(whole) * e // STEPS) - 1] for e in range(1, STEPS + 1)])
    return np.array([[_share(e, run[key]) for key, e in space] for run in runs]), np.array(curves)


def _share(scale: Range, value: float) -> float:
    low, high, own = (
        np.log([scale.low, scale.high, value]) if scale.log else (scale.low, scale.high, value)
    )
    return float((own - low) / (high - low))


def _at(scale: Range, share: float) -> float:
    if scale.log:
        return scale.nearest(scale.low * (scale.high / scale.low) ** share)
    return scale.nearest(scale.low + share * (scale.high - scale.low))
