"""What `gpu.py` runs, with the targets for one H100."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from benchmarks import (
    agreement,
    base_training,
    episodes,
    episodic_step,
    fine_affine,
    heads,
    shared_card,
)
from benchmarks.bench import Bench
from benchmarks.plain_protonet import Plain
from benchmarks.rows import Row
from fsray.presets import SMALL

_SOURCE, _TARGET = "made_source", "made_target"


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
    large={"train.epochs": 4},
    images={_SOURCE: (64, 120, 256), _TARGET: (10, 300, 64)},
    sampled=2,
    trials=4,
).on(_SOURCE, _TARGET)

_TOY = SMALL | {
    "image_size": 16,
    "model.width": 4,
    "train.epochs": 1,
    "train.batch_size": 16,
    "head.epochs": 2,
    "episodic.steps": 2,
    "episodic.queries": 2,
    "episodes": 4,
}
TOY = Size(_TOY, _TOY, {_SOURCE: (6, 10, 16), _TARGET: (5, 90, 16)}, 1, 2).on(_SOURCE, _TARGET)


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


@dataclass(frozen=True)
class Item:
    rows: Callable[[Bench, Size], Iterable[Row]]
    weight: float  # its share of the time budget


ITEMS = {
    "agreement": Item(lambda bench, _: agreement.compare(bench, "fp32"), 2),
    "agreement_bf16": Item(lambda bench, _: agreement.compare(bench, "bf16"), 2),
    "base_training": Item(_training, 3),
    "fine_affine": Item(_fine_affine, 2),
    "episodes": Item(_episodes, 2),
    "heads": Item(_heads, 1),
    "episodic_step": Item(_episodic_step, 1),
    "shared_card": Item(_shared_card, 1.5),
}
