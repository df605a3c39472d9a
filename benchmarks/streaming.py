"""Base training on streamed JPEGs of ImageNet's size, with two cores for the trial against one."""

import os
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.made_images import write_images
from benchmarks.rows import Check, Row, Target
from fsray.fewshot.device import using_threads
from fsray.store.manifest import Manifest

_IMAGES = 8, 128, 448  # as many pixels as ImageNet's usual 500 × 400
# So small a network costs next to nothing, as a large one does on a GPU.
_SETTINGS = {
    **{"source": "photos", "target": "digits", "train.stream": True, "augment.jitter": 0.0},
    **{"image_size": 32, "model.width": 4, "train.epochs": 3, "train.batch_size": 128},
}
_ROUNDS = 3


def run(bench: Bench) -> Iterator[Row]:
    bench = replace(bench.apart("streaming"), data=bench.scratch / "streaming" / "data")
    write_images(bench.data / "photos", *_IMAGES, grain=_IMAGES[2] // 2)
    node, cores = bench.base_training(bench.cell(_SETTINGS)), sorted(os.sched_getaffinity(0))
    bench.finish(node)
    made: dict[int, list[Manifest]] = {1: [], 2: []}
    try:
        for count in [*made] * _ROUNDS:
            os.sched_setaffinity(0, cores[:count])  # the readers' threads inherit it
            with using_threads(1):
                made[count].append(replace(bench, readers=count).time_stage(node)[1].manifest)
    finally:
        os.sched_setaffinity(0, cores)
    one, two = (min(each, key=lambda manifest: manifest.elapsed) for each in made.values())
    yield Row(
        f"Base training on {3 * _IMAGES[0] * _IMAGES[1]:,} streamed JPEGs, with 2 cores",
        two.elapsed,
        Target("speedup", 1.8),
        "1 core",
        one.elapsed,
        f"A tiny network stands in for a GPU. The stage's own seconds, the best of {_ROUNDS}",
        Check(one.checksums == two.checksums, "equal weights"),
    )
