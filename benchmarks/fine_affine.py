"""Fine-Affine, against an episode at a time."""

from collections.abc import Iterator

from benchmarks.base_training import ONE_EPOCH
from benchmarks.bench import Bench, Settings
from benchmarks.episode_sample import EpisodeSample
from benchmarks.episodes import AS_THE_LOOP
from benchmarks.plain_loops import fine_affine_episode
from benchmarks.rows import Row, Target
from fsray.fewshot.methods.heads.fine_affine import FineAffine
from fsray.fewshot.methods.method import method_of


def run(bench: Bench) -> Iterator[Row]:
    yield compare(bench, ONE_EPOCH | {"episodes": 32}, target=3, sampled=2)


def compare(bench: Bench, settings: Settings, target: float, sampled: int) -> Row:
    cell = bench.cell(settings, AS_THE_LOOP, {"method": "fine_affine"})
    experiment, sample = cell.experiment, EpisodeSample.of(bench, cell, sampled)
    seconds, _ = bench.time_stage(cell.node)
    encoder, images = bench.encoder(cell, cell.node.parents["encoder"]), sample.load_images()
    step = method_of(experiment).head.step
    assert isinstance(step, FineAffine)
    recipe = experiment.head, step
    loop, check = sample.time_loop(
        lambda n, labels, start: fine_affine_episode(encoder, images[n], labels, start, *recipe),
        encoder.feature_size(experiment.image_size),
    )
    return Row(
        f"Fine-Affine, {experiment.episodes} episodes of {experiment.shots} shots and "
        f"{experiment.head.epochs} epochs at {experiment.image_size} px",
        seconds,
        Target("speedup", target),
        "an episode at a time",
        loop,
        f"fsray's whole stage. The loop on {len(images)} episodes, scaled, and given its images",
        check,
    )
