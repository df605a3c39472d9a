"""What a reader must know about a cell's data and weights to read its accuracy rightly."""

from collections.abc import Iterator
from functools import lru_cache

from fsray.config.errors import first_few
from fsray.config.settings import Experiment
from fsray.data.dataset import Dataset
from fsray.data.health import duplicates, suspect_labels
from fsray.data.sampling import POOL_WORDS, class_sizes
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
        size = f"{len(source.items):,} images in {len(source.classes):,} classes"
        yield f"Source {source.name}: {size} ({which}). Layout: {source.layout}."
    if target:
        sizes = class_sizes(target, experiment.pool)
        small = [name for name, count in sizes.items() if count < experiment.min_class_size]
        images = sum(sizes.values()) - sum(sizes[name] for name in small)
        size = f"{images:,} images in {len(sizes) - len(small):,} classes"
        without = f", without the small classes {first_few(small)}" if small else ""
        yield (
            f"Target {target.name}: {size} ({POOL_WORDS[experiment.pool]}{without}). "
            f"Layout: {target.layout}."
        )


def warnings_on(source: Dataset | None, target: Dataset | None) -> Iterator[str]:
    """What a user may want to mend before the compute is spent."""
    for dataset in filter(None, (source, target)):
        yield from _warnings_of(dataset)
    if source and target and (shared := _shared_images(source, target)):
        yield f"Leak: {shared:,} images of {target.name} are also in the source {source.name}."


@lru_cache(maxsize=64)
def _warnings_of(dataset: Dataset) -> list[str]:
    copies = [
        f"{dataset.name}: {len(sets):,} images are repeated {reach}, such as {sets[0]}."
        for reach, sets in duplicates(dataset).items()
    ]
    return [*dataset.warnings, *copies, *suspect_labels(dataset)]


@lru_cache(maxsize=64)
def _shared_images(source: Dataset, target: Dataset) -> int:
    seen = {item.content for item in source.items}
    return sum(item.content in seen for item in target.items)
