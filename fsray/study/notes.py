"""What a reader must know about a cell's data and weights to read its accuracy rightly."""

from collections.abc import Iterator
from functools import lru_cache

from fsray.config.settings import Experiment
from fsray.data.dataset import Dataset
from fsray.models.pretrained import is_pretrained
from fsray.study.inputs import trains_on_source


def notes_on(
    experiment: Experiment, source: Dataset | None, target: Dataset | None
) -> Iterator[str]:
    if is_pretrained(experiment.backbone):
        yield (
            f"{experiment.backbone} has fixed, published weights: it does not use the source, "
            "and its seeds measure episode noise only."
        )
    elif not trains_on_source(experiment):
        yield "With source=none the backbone is untrained, and the norms do not differ."
    if source:
        which = "its training classes" if source.splits else "it has no class split"
        yield f"Source {source.name}: {_size(source)} ({which})."
        yield from source.notes
    if target:
        yield f"Target {target.name}: {_size(target)}; pool={experiment.pool}."
        yield from target.notes
    if source and target and (shared := _shared_images(source, target)):
        yield f"Leak: {shared:,} images of {target.name} are also in the source {source.name}."


def _size(dataset: Dataset) -> str:
    return f"{len(dataset.items):,} images in {len(dataset.classes):,} classes"


@lru_cache(maxsize=64)
def _shared_images(source: Dataset, target: Dataset) -> int:
    seen = {item.digest for item in source.items}
    return sum(item.digest in seen for item in target.items)
