"""Whether bf16 keeps the results of fp32, on paired episodes and seeds."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.bench import Bench, Settings
from benchmarks.rows import Check, Row
from fsray.fewshot.device import has_native_bf16
from fsray.fewshot.results.accuracies import read_accuracies
from fsray.presets import DEMO

_ON_EUROSAT = {"source": "none", "target": "eurosat", "shots": 5, "preprocessing": "protocol"}
_RESNET = _ON_EUROSAT | {"backbone": "timm:resnet18.a1_in1k", "image_size": 64}
_CLIP = "clip:timm/vit_base_patch32_clip_224.openai"
_FIXED_WEIGHTS: dict[str, Settings] = {
    "Features of ResNet18": _RESNET,
    "Features of CLIP ViT-B/32": _ON_EUROSAT | {"backbone": _CLIP},
    "Fine-Affine on ResNet18": _RESNET
    | {"method": "fine_affine", "image_size": 32, "episodes": 200, "head.epochs": 20},
}
_TRAININGS = {"Base training": "baseline", "Base training and STARTUP": "startup"}
_SEEDS, _MOST_POINTS = 8, 0.3
_PRODUCTS = ("convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm")


class ImitatingBf16(TorchDispatchMode):
    """Sums the products of bf16 numbers in float32 and rounds the result, as hardware does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


def run(bench: Bench) -> Iterator[Row]:
    for work, settings in _FIXED_WEIGHTS.items():
        seconds, whole, rounded = _both(bench, [settings])
        is_kept = abs(rounded.mean() - whole.mean()) <= _MOST_POINTS
        yield _row(work, seconds, whole[0], rounded[0], "episodes", is_kept)
    for work, method in _TRAININGS.items():
        common = {**DEMO, "method": method, "episodes": 200}
        seconds, whole, rounded = _both(bench, [common | {"seed": e} for e in range(_SEEDS)])
        whole, rounded = whole.mean(axis=1), rounded.mean(axis=1)
        is_kept = abs(rounded.mean() - whole.mean()) <= stats.sem(whole) * stats.t.ppf(0.975, 7)
        yield _row(work, seconds, whole, rounded, "seeds", is_kept)


def _both(bench: Bench, cells: Sequence[Settings]) -> tuple[list[float], Any, Any]:
    """The seconds of each format, and then its accuracies by cell and episode."""
    seconds, accuracies = [], []
    for precision in ("fp32", "bf16"):
        nodes = [bench.cell(each, {"precision": precision}).node for each in cells]
        is_imitated = precision == "bf16" and not has_native_bf16(bench.device.type)
        with ImitatingBf16() if is_imitated else nullcontext():  # type: ignore[no-untyped-call]
            took, done = bench.time(lambda nodes=nodes: list(map(bench.finish, nodes)))  # type: ignore[misc]
        seconds.append(took)
        accuracies.append(np.array([read_accuracies(each.folder) for each in done]))
    return seconds, accuracies[0], accuracies[1]


def _row(work: str, seconds: list[float], whole: Any, rounded: Any, of: str, is_kept: bool) -> Row:
    low, high = stats.ttest_rel(rounded, whole).confidence_interval()
    found = (
        f"{whole.mean():.2f}% in fp32, with a standard deviation of {whole.std(ddof=1):.2f}; "
        f"{rounded.mean() - whole.mean():+.2f} in bf16, 95% interval {low:+.2f} to {high:+.2f}"
    )
    sample = f"{len(whole)} {of}. Where bf16 is imitated, its seconds mean nothing"
    return Row(work, seconds[1], None, "fp32", seconds[0], sample, Check(is_kept, found))
