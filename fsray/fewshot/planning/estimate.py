"""What a plan will cost, from a few steps of each kind of stage on this machine."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import joblib
import torch

from fsray.engine.resources import Resources
from fsray.engine.schedule import effort_of
from fsray.engine.stage import Node
from fsray.errors import InputError
from fsray.fewshot.planning.miniature import miniatures
from fsray.fewshot.stages.intake import image_count
from fsray.fewshot.stages.timing import Timing, time_nodes
from fsray.running.planning import Planner
from fsray.settings import Range
from fsray.store.keys import key_of
from fsray.store.manifest import KINDS
from fsray.study.plan import Cell, Plan

_MOST_COPIES = 16
_FREE_SETTINGS = ("seed", "norm")  # they change no cost


@dataclass(frozen=True)
class _Due:
    node: Node
    cell: Cell  # one that needs it
    times: int

    @property
    def likeness(self) -> str:
        """Stages that are alike take the same time for the same effort."""
        experiment, stage = self.cell.experiment, self.node.stage
        settings = _without_free(stage.keyed_settings)
        return key_of([stage.family, settings, experiment.backbone, experiment.model.width])


def estimate_costs(
    planner: Planner, plans: Sequence[Plan], resources: Resources
) -> list[dict[str, Any]]:
    if problems := plans[0].problems:
        raise InputError("\n".join(["An estimate needs the data.", *problems]))
    works = [[(due, due.likeness) for due in _work(planner, plan)] for plan in plans]
    samples: dict[str, Node] = {}
    for due, likeness in itertools.chain(*works):
        if likeness not in samples:
            samples[likeness] = next(b for a, b in miniatures(due.cell) if a.key == due.node.key)
    timings = _time(samples, resources)
    return [_scaled(work, samples, timings, resources) for work in works]


def _scaled(
    work: Sequence[tuple[_Due, str]],
    samples: Mapping[str, Node],
    timings: Mapping[str, Sequence[Timing]],
    resources: Resources,
) -> dict[str, Any]:
    seconds, sizes = dict.fromkeys(KINDS, 0.0), Counter[str]()
    for due, likeness in work:
        node, sample, kind = due.node, samples[likeness], due.node.stage.kind
        scale = effort_of(node) / effort_of(sample)
        took = fmean(each.fixed_seconds + scale * each.seconds for each in timings[likeness])
        seconds[kind] += due.times * took
        growth = image_count(node) / image_count(sample) if kind in ("images", "features") else 1
        sizes[kind] += round(due.times * growth * timings[likeness][0].bytes)

    in_driver = seconds["images"] + seconds["weights"]
    in_trials = sum(seconds.values()) - in_driver
    devices = resources.gpus_per_trial or resources.cpus_per_trial
    return {
        "device": torch.cuda.get_device_name() if resources.gpus_per_trial else "CPU core",
        "workers": resources.workers,
        "device_hours": in_trials * devices / 3600,
        "hours": (in_driver + in_trials / resources.workers) / 3600,
        "disk_bytes": sizes.total(),
        "stages": {
            kind: {"seconds": seconds[kind], "disk_bytes": sizes[kind]}
            for kind in KINDS
            if kind in sizes
        },
    }


def _work(planner: Planner, plan: Plan) -> Iterator[_Due]:
    """A search's trials count as if none were pruned, and those that they share count once."""
    seen: set[str] = set()

    def pending(plan: Plan) -> Iterator[tuple[Node, Cell]]:
        for cell in filter(None, (e for each in plan.cells for e in (each, each.untuned))):
            for key, node in cell.lineage.items():
                if key in plan.pending and key not in seen:
                    seen.add(key)
                    yield node, cell

    yield from (_Due(node, cell, 1) for node, cell in pending(plan))
    searches, where = planner.searches, (planner.inputs, planner.places.store)
    for objective, record in zip(searches.objectives, searches.records(), strict=True):
        search, shared = objective.search, set[str]()
        if left := search.trials - len(record.trials):
            corner = {
                key: each.low if isinstance(each, Range) else each[0]
                for key, each in search.dimensions.items()
            }
            with suppress(InputError):
                shared.update(
                    objective.plan(corner, *where).nodes if corner != search.middle else ()
                )
            for node, cell in pending(objective.plan(search.middle, *where)):
                yield _Due(node, cell, 1 if node.key in shared or not node.parents else left)


def _time(samples: Mapping[str, Node], resources: Resources) -> dict[str, Sequence[Timing]]:
    """As many at once as will share the device, since they slow each other down."""
    copies = min(resources.sharing, _MOST_COPIES) if samples else 1
    how = "cuda" if resources.gpus_per_trial else "cpu", resources.cpus_per_trial, resources.sharing
    jobs = [joblib.delayed(time_nodes)(samples, *how)] * copies
    results = joblib.Parallel(copies, idle_worker_timeout=1)(jobs)
    return {name: [each[name] for each in results] for name in samples}


def _without_free(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_free(value) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if name not in _FREE_SETTINGS
    }
