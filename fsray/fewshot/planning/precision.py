"""The number format of a study that names none."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from random import Random
from typing import get_args

from fsray.engine.resources import DeviceKind
from fsray.engine.stage import Node
from fsray.errors import InputError, unknown
from fsray.fewshot.device import has_native_bf16
from fsray.fewshot.dotted import experiment_from
from fsray.fewshot.methods.method import method_of
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.settings import Experiment, Precision
from fsray.store.store import Store
from fsray.study.grid import Grid, Point

VARIABLE = "FSRAY_PRECISION"  # the workers' fastest format, where the command cannot see them
_CELLS_LOOKED_UP = 16
_SMALLEST_FOR_A_CPU = 32  # in pixels and in channels; no gain is known below that


def default_precision(
    grid: Grid, device: DeviceKind, store: Store, node_of: Callable[[Point], Node]
) -> Precision:
    """The fastest format known to keep the results, unless the store has more work in another."""
    points, fastest = list(grid.points()), _fastest(device)

    def holds(test: Callable[[Experiment], bool]) -> bool:
        first = (each for each in points if each["seed"] == grid.axes["seed"][0])
        return all(test(experiment_from(grid.settings(each))) for each in first)

    if fastest == "bf16" and not holds(lambda e: _bears_bf16(e) and _gains_from_bf16(e, device)):
        fastest = "fp32" if device == "cpu" else "tf32"
    if not store.exists():
        return fastest
    some = list(map(grid.settings, Random(0).sample(points, min(len(points), _CELLS_LOOKED_UP))))
    resumable = store.with_checkpoints()
    begun = {
        each: _begun(set(_rounded_stages(some, each, node_of)), resumable, store, device)
        for each in dict.fromkeys([fastest, *get_args(Precision)])
    }
    if not any(begun.values()) and any(store.files.list("searches")):  # its trials are no cells
        stored = Counter(e.manifest.settings.get("precision") for e in store.find_all().values())
        begun = {each: stored[each] for each in begun}
    if fastest != "bf16" and begun["bf16"] and not holds(_bears_bf16):
        del begun["bf16"]
    return max(begun, key=begun.__getitem__)


def _fastest(device: DeviceKind) -> Precision:
    if device == "cluster_cpu":  # the variable describes the GPUs, which are not used
        return "fp32"
    if named := os.environ.get(VARIABLE):
        if named not in get_args(Precision):
            raise unknown(VARIABLE, named, get_args(Precision))
        return named  # type: ignore[return-value]
    if device == "cluster":
        return "tf32"  # which is fp32 on a device that lacks it
    return "bf16" if has_native_bf16(device) else "fp32"


def _bears_bf16(experiment: Experiment) -> bool:
    """Whether the cell runs its network only in ways for which bf16 is known to keep results."""
    method = method_of(experiment)
    head = method.head.step
    if method.learner or (head.runs_network and not head.is_measured_in_bf16):
        return False
    running = [each for each in method.steps if each is not method.head or head.runs_network]
    return not (Architecture.of(experiment).own_code or any(each.is_own for each in running))


def _gains_from_bf16(experiment: Experiment, device: DeviceKind) -> bool:
    shape = Architecture.of(experiment).shape
    width = shape.width if shape else _SMALLEST_FOR_A_CPU
    return device != "cpu" or min(width, experiment.image_size) >= _SMALLEST_FOR_A_CPU


def _rounded_stages(
    cells: Iterable[Point], precision: Precision, node_of: Callable[[Point], Node]
) -> Iterator[str]:
    """The keys of the cells' stages that depend on the format."""
    for settings in cells:
        with suppress(InputError):  # planning will say why
            nodes = node_of(settings | {"precision": precision}).lineage
            yield from (key for key, node in nodes.items() if not node.stage.runs_in_driver)


def _begun(keys: set[str], resumable: set[str], store: Store, device: DeviceKind) -> int:
    """How many of these stages the store has work for."""
    finished = [each.manifest for each in map(store.find, keys) if each]
    count = len({each.key for each in finished} | (keys & resumable))
    if device == "cuda" and 2 * count < len(keys):  # a try on a CPU must not slow a GPU's study
        count -= sum(each.provenance.device == "cpu" for each in finished)
    return count
