"""Linear heads on stored features, against the papers' loop on the same features."""

from collections.abc import Iterator

import torch

from benchmarks.bench import Bench, Settings
from benchmarks.episode_sample import EpisodeSample
from benchmarks.episodes import AS_THE_LOOP, FROZEN, FROZEN_STORE, SHOTS
from benchmarks.plain_loops import head_episode
from benchmarks.rows import Row, Target
from fsray.fewshot.stages.features import load_features


def run(bench: Bench) -> Iterator[Row]:
    for shots in SHOTS:
        target = 200 if shots <= 5 else 100
        yield compare(bench, FROZEN | {"shots": shots}, target, sampled=max(40 // shots, 2))


def compare(bench: Bench, settings: Settings, target: float, sampled: int) -> Row:
    bench = bench.apart(FROZEN_STORE)
    cell = bench.cell(settings, AS_THE_LOOP)
    experiment, sample = cell.experiment, EpisodeSample.of(bench, cell, sampled)
    features, _ = load_features(bench.finish(cell.node.parents["features"]).folder, bench.device)
    support, query = (
        features[torch.from_numpy(each)]
        for each in (sample.episodes.support, sample.episodes.query)
    )
    rounds = 3 if int(experiment.shots) <= 5 else 1
    seconds, loops = [], []
    for _ in range(rounds):
        seconds.append(bench.time_stage(cell.node)[0])
        loop, check = sample.time_loop(
            lambda n, y, start: head_episode(support[n], y, query[n], start, experiment.head),
            features.shape[1],
        )
        loops.append(loop)
    return Row(
        f"{experiment.episodes} linear heads, {experiment.shots}-shot",
        min(seconds),
        Target("speedup", target),
        "the loop on cached features",
        min(loops),
        f"fsray's whole stage. The loop on {len(support)} episodes, scaled, and given its draws"
        + (f". Each side's best of {rounds}" if rounds > 1 else ""),
        check,
    )
