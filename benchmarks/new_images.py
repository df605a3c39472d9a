"""Whether an interval of fixed weights holds for other images: disjoint parts of one data set.

python -m benchmarks.new_images isic hf:facebook/dinov2-small --data data
"""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fsray.engine.in_process import run_here
from fsray.engine.schedule import Schedule
from fsray.fewshot.data.dataset import Indices
from fsray.fewshot.data.sampling import EpisodePool
from fsray.fewshot.dotted import flatten
from fsray.fewshot.methods.loops.predicting import FeatureScene
from fsray.fewshot.planning.cell import FewShotCell, cells_of
from fsray.fewshot.planning.planner import FewShotPlanner
from fsray.fewshot.results.cell import FewShotResult, TargetImages
from fsray.fewshot.results.record import FewShotHeading, FewShotRecord
from fsray.fewshot.stages.evaluate import Evaluation
from fsray.fewshot.stages.features import load_features
from fsray.store.manifest import Manifest
from fsray.study.grid import Grid
from fsray.study.places import Places
from fsray.study.plan import make_plan

HEADING = FewShotHeading("parts", "", "", "", baseline={"method": "baseline"})
GRID = {
    "source": "none",
    "pool": "all",
    "method": ["baseline", "logistic"],
    "seed": [0, 1, 2],
    "feature_length": "same",
    "preprocessing": "protocol",
}


def parts_of(pool: EpisodePool, count: int, random: np.random.RandomState) -> Iterator[Indices]:
    """Each class's groups are dealt in turn."""
    groups = np.arange(len(pool.labels)) if pool.groups is None else pool.groups
    part_of = np.zeros(groups.max() + 1, int)
    for members in pool.members(0).values():
        units = random.permutation(np.unique(groups[members]))
        part_of[units] = np.arange(len(units)) % count
    return (np.flatnonzero(part_of[groups] == part) for part in range(count))


def result_of(
    cell: FewShotCell, stages: list[Manifest], features: torch.Tensor, pool: EpisodePool
) -> FewShotResult:
    """What the cell's last stage would give on these images."""
    stage = cell.node.stage
    assert isinstance(stage, Evaluation)
    episodes, seed = stage.sampler.draw(pool), stage.sampler.seed
    scene = FeatureScene("", episodes, seed, features.device, 1, nullcontext, None, features)
    logits = stage.step.new(seed).on_features(scene).logits(episodes)
    facts = {"episodes_digest": episodes.digest}
    stages = [*stages[:-1], stages[-1].model_copy(update={"facts": facts})]
    accuracies = episodes.accuracies(logits.argmax(dim=2).numpy())
    return FewShotResult(
        cell.axes, flatten(cell.experiment), cell.node.key, "finished", "", stages, (), accuracies
    )


def measure(options: argparse.Namespace, out: Path) -> Iterator[pd.DataFrame]:
    """For each split, a row for each part."""
    places = Places.of(options.data, out, None)
    places.create()
    settings = {key: vars(options)[key] for key in ("target", "backbone", "image_size", "episodes")}
    inputs, store = FewShotPlanner.at(places, lambda *_: None, download=True), places.store
    plan = make_plan(Grid.of(GRID, settings), {}, inputs, store)
    run_here(Schedule(plan.pending), store, "cpu", lambda: None)
    lineages = [[store.get(key).manifest for key in cell.lineage] for cell in cells_of(plan)]
    keys = {stage.kind: stage.key for stage in lineages[0]}
    features, whole = load_features(store.get(keys["features"]).folder, torch.device("cpu"))

    def differences(part: Indices) -> pd.DataFrame:
        groups = None if whole.groups is None else pd.factorize(whole.groups[part])[0]
        pool = EpisodePool.of(whole.labels[part], groups, "all")
        cells = [
            result_of(cell, stages, features[part], pool)
            for cell, stages in zip(cells_of(plan), lineages, strict=True)
        ]
        images = TargetImages(pool.labels.tolist(), None if groups is None else groups.tolist())
        return FewShotRecord(HEADING, [replace(cell, images=images) for cell in cells]).differences

    for split in range(options.splits):
        parts = parts_of(whole, options.parts, np.random.RandomState(split))
        yield pd.concat(map(differences, parts), ignore_index=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.new_images", description=__doc__)
    parser.add_argument("target")
    parser.add_argument("backbone")
    parser.add_argument("--data", required=True)
    for name, default in {"parts": 2, "splits": 30, "image-size": 224, "episodes": 300}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as out:
        splits = [each.to_dict("records") for each in measure(parser.parse_args(), Path(out))]
    pairs = [pair for rows in splits for pair in itertools.combinations(rows, 2)]
    print(f"Logistic minus linear, in {len(pairs)} pairs of disjoint parts\n")
    print("| Interval | Median half-width | Opposite verdicts | Further apart than allowed |")
    print("|---|--:|--:|--:|")
    for name, of in (("New images", ""), ("These images only", "these_images_")):
        means, highs, p = (
            np.array([[row[column] for row in pair] for pair in pairs])
            for column in ("difference", f"{of}high", f"{of}p")
        )
        opposite = ((p < 0.05).all(axis=1) & (means.prod(axis=1) < 0)).sum()
        apart = (np.abs(means[:, 0] - means[:, 1]) > np.hypot(*(highs - means).T)).sum()
        print(f"| {name} | {np.median(highs - means):.2f} | {opposite} | {apart} |")


if __name__ == "__main__":
    main()
