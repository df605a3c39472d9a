"""What `gpu.py` runs, with the targets for one H100."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from benchmarks import (
    agreement,
    base_training,
    episodes,
    episodic_step,
    fine_affine,
    heads,
    paper_size,
    shared_card,
)
from benchmarks.bench import Bench
from benchmarks.plain_protonet import Plain
from benchmarks.rows import Row
from fsray.fewshot.settings import Precision
from fsray.presets import SMALL

_SOURCE, _SECOND, _TARGET = "made_source", "made_second", "made_target"


@dataclass(frozen=True)
class Size:
    small: dict[str, object]  # settings for the work at 32 px
    large: dict[str, object]  # and at 224 px
    images: dict[str, tuple[int, int, int]]  # to make: classes, images of each, and their side
    sampled: int  # the episodes that a plain loop is timed on
    trials: int  # to a card

    def on(self, source: str, target: str) -> Self:
        names = {"source": source, "target": target}
        return replace(self, small=self.small | names, large=self.large | names)


FULL = Size(
    small=SMALL | {"train.epochs": 5},
    large={"train.epochs": 2},
    images={_SOURCE: (64, 80, 400), _SECOND: (8, 24, 256), _TARGET: (10, 300, 64)},
    sampled=2,
    trials=4,
).on(_SOURCE, _TARGET)

_TOY = SMALL | {
    "image_size": 16,
    "model.width": 4,
    "train.epochs": 1,
    "train.batch_size": 16,
    "startup.epochs": 1,
    "startup.batch_size": 16,
    "head.epochs": 2,
    "episodic.steps": 2,
    "episodic.queries": 2,
    "episodes": 4,
}
TOY = Size(_TOY, _TOY, {_SOURCE: (6, 10, 16), _SECOND: (5, 8, 16), _TARGET: (5, 90, 16)}, 1, 2).on(
    _SOURCE, _TARGET
)


def _training(bench: Bench, size: Size) -> Iterator[Row]:
    return base_training.compare(bench, size.large | {"precision": "bf16"}, target=0.9)


def _episodes(bench: Bench, size: Size) -> Iterator[Row]:
    yield episodes.compare(bench, size.large | {"source": "none"}, size.sampled)


def _heads(bench: Bench, size: Size) -> Iterator[Row]:
    for shots in episodes.SHOTS:
        settings = size.large | {"source": "none", "shots": shots}
        yield heads.compare(bench, settings, target=1000, sampled=size.sampled)


def _fine_affine(bench: Bench, size: Size) -> Iterator[Row]:
    yield fine_affine.compare(bench, size.small, target=20, sampled=size.sampled)


def _episodic_step(bench: Bench, size: Size) -> Iterator[Row]:
    yield episodic_step.compare(bench, size.small, Plain)


def _shared_card(bench: Bench, size: Size) -> Iterator[Row]:
    yield shared_card.compare(bench, size.small, size.trials)


def _agreement(precision: Precision, bench: Bench, _: Size) -> Iterator[Row]:
    return agreement.compare(bench, precision)


def _at_paper_size(load: paper_size.Load, bench: Bench, size: Size) -> Iterator[Row]:
    return paper_size.compare(bench, load, size.large, _SECOND)


def _with_graphs(bench: Bench, size: Size) -> Iterator[Row]:
    """The item has its process to itself. A graph that gives way to the plain loop fails it."""
    os.environ["FSRAY_CUDA_GRAPHS"] = "1"
    warnings.filterwarnings("error", "Going on without a CUDA graph")
    lft = paper_size.LOADS["lft"]
    longer = replace(lft, settings={**lft.settings, "episodic.steps": 100})  # than the recording
    for row in itertools.chain(
        agreement.compare(bench.apart("graphs"), "fp32", agreement.REPLAYED),
        _at_paper_size(longer, bench, size),
    ):
        yield replace(row, work=f"{row.work}, with CUDA graphs")


@dataclass(frozen=True)
class Item:
    rows: Callable[[Bench, Size], Iterable[Row]]
    weight: float  # its share of the time budget


# What one command runs, in under ten minutes.
FIRST_ITEMS = {
    "agreement": Item(partial(_agreement, "fp32"), 3),
    **{f"agreement_{each}": Item(partial(_agreement, each), 2) for each in ("tf32", "bf16")},
    **{f"{n}_224": Item(partial(_at_paper_size, e), 1.5) for n, e in paper_size.LOADS.items()},
    "graphs": Item(_with_graphs, 2),
}
ITEMS = FIRST_ITEMS | {
    "base_training": Item(_training, 3),
    "fine_affine": Item(_fine_affine, 2),
    "episodes": Item(_episodes, 2),
    "heads": Item(_heads, 1),
    "episodic_step": Item(_episodic_step, 1),
    "shared_card": Item(_shared_card, 1.5),
}
