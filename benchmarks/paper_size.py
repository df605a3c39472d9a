"""The costly stages at the papers' size: time, peak memory and how busy the device is."""

import math
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import get_args

import torch

from benchmarks.bench import Bench, Settings
from benchmarks.plain_data import image_folder, shuffled_loader, training_transform
from benchmarks.rows import Row
from benchmarks.stock_steps import Step, Stock
from fsray.engine.stage import Node
from fsray.fewshot.device import forget_peak, peak_bytes, release_memory
from fsray.fewshot.models.precision import products_in
from fsray.fewshot.parts.registry import built_in
from fsray.fewshot.planning.cell import FewShotCell
from fsray.fewshot.settings import Precision
from fsray.fewshot.stages.stage import image_count
from fsray.host.allocation import allowed_cpus

_STOCK_STEPS = 3
_BRIEF = {"episodic.epochs": 1, "episodic.validation_episodes": 0}


def _batches(cell: FewShotCell, node: Node) -> int:
    return cell.experiment.train.epochs * (image_count(node) // cell.experiment.train.batch_size)


def _head_steps(cell: FewShotCell, _: Node) -> int:
    experiment = cell.experiment
    support = int(experiment.ways) * int(experiment.shots)
    batches = math.ceil(support / experiment.head.batch_size)
    return experiment.episodes * experiment.head.epochs * batches


def _student_steps(cell: FewShotCell, node: Node) -> int:
    """A tenth of the unlabelled fifth is held out."""
    images, student = 0.9 * image_count(node) / 5, built_in()["startup"]
    recipe = student.settings_in(cell.experiment.of_parts)
    return int(recipe["epochs"]) * max(int(images) // int(recipe["batch_size"]), 1)


@dataclass(frozen=True)
class Load:
    name: str
    kind: str  # of the stage that is timed: the last of that kind
    settings: Settings
    steps: Callable[[FewShotCell, Node], int]
    stock: Callable[[Stock], Step]


LOADS = {
    "training": Load("Base training", "pretrain", {}, _batches, Stock.base_training),
    "streaming": Load(
        "Streamed base training", "pretrain", {"train.stream": True}, _batches, Stock.base_training
    ),
    "fine_affine": Load(
        "Fine-Affine",
        "evaluate",
        {"method": "fine_affine", "episodes": 32, "head.epochs": 10},
        _head_steps,
        Stock.fine_affine,
    ),
    "startup": Load(
        "STARTUP",
        "adapt",
        {"method": "startup", "startup.epochs": 5, "startup.lr": 0.01},
        _student_steps,
        Stock.startup,
    ),
    "maml": Load(
        "MAML",
        "adapt",
        {"method": "maml", "transductive": True, "episodic.steps": 3},
        lambda cell, _: cell.experiment.episodic.steps,
        Stock.maml,
    ),
    "lft": Load(
        "LFT",
        "adapt",
        {"method": "protonet", "feature_wise": "lft", "episodic.steps": 12},
        lambda cell, _: cell.experiment.episodic.steps,
        Stock.lft,
    ),
}


def compare(bench: Bench, load: Load, size: Settings, second_source: str) -> Iterator[Row]:
    """A row for each precision. What comes before the timed stage is computed once, in fp32."""
    settings = {**load.settings, **size, **_BRIEF}
    if load.stock == Stock.lft:
        settings["source"] = f"{settings['source']}+{second_source}"
    cell = bench.cell(settings)
    plain = [node for node in cell.lineage.values() if node.stage.kind == load.kind][-1]
    for precision in get_args(Precision):
        node = Node(plain.stage.model_copy(update={"precision": precision}), plain.parents)
        with _busy_share(bench.device) as busy_share:
            made = bench.time_stage(node)[1].manifest
        release_memory()
        with products_in(precision):
            torch.backends.cudnn.deterministic = False  # as stock PyTorch has it
            stock_seconds, stock_peak = _stock(bench, load, cell, precision)
        release_memory()
        busy, steps = busy_share(made.finished_at, made.seconds), load.steps(cell, node)
        yield Row(
            f"{load.name} at {cell.experiment.image_size} px in {precision}, a step",
            made.seconds / steps,
            against="stock PyTorch",
            against_seconds=stock_seconds,
            sample=f"fsray's stage over its {steps:,} steps: peak {_gigabytes(made.peak_bytes)}, "
            f"busy {busy}, waiting for images {(made.waited_seconds or 0) / made.seconds:.0%}. "
            f"Stock: peak {_gigabytes(stock_peak)}",
        )


def _stock(
    bench: Bench, load: Load, cell: FewShotCell, precision: Precision
) -> tuple[float, int | None]:
    """With streaming, a step takes at least what torchvision's loader needs on all cores."""
    experiment = cell.experiment.model_copy(update={"precision": precision})
    forget_peak(bench.device)
    step = load.stock(Stock(experiment, bench.device))
    step()  # to warm up
    seconds = sum(bench.time(step)[0] for _ in range(_STOCK_STEPS)) / _STOCK_STEPS
    if experiment.train.stream:
        folder = image_folder(cell.datasets.sources[0].dataset, training_transform(experiment))
        batches = iter(shuffled_loader(folder, experiment.train.batch_size))
        seconds = max(seconds, bench.time(lambda: next(batches))[0] / allowed_cpus())
    return seconds, peak_bytes(bench.device)


@contextmanager
def _busy_share(device: torch.device) -> Iterator[Callable[[float, float], str]]:
    """Gives the share of time in which a kernel ran, for some seconds up to an end."""
    samples: list[tuple[float, float]] = []

    def share(end: float, seconds: float) -> str:
        within = [busy for when, busy in samples if end - seconds <= when <= end]
        return f"{sum(within) / len(within):.0f}%" if within else "unknown"

    if device.type != "cuda":
        yield share
        return
    card = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    command = ["nvidia-smi", card, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with subprocess.Popen([*command, "--loop-ms=100"], stdout=subprocess.PIPE, text=True) as watch:

        def note() -> None:
            lines = map(str.strip, watch.stdout or ())
            samples.extend((time.time(), float(line)) for line in lines if line.isdecimal())

        threading.Thread(target=note, daemon=True).start()
        try:
            yield share
        finally:
            watch.terminate()


def _gigabytes(count: int | None) -> str:
    return "unknown" if count is None else f"{count / 1e9:.1f} GB"
