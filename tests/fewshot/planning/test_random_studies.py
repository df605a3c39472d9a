"""Random studies, in which each row must be what its labels give as a study of one cell."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import BRIEF, TINY, run_without_ray
from torch import nn

from fsray import Study
from fsray.engine.in_process import run_here
from fsray.engine.schedule import Schedule
from fsray.fewshot import register
from fsray.fewshot.results.accuracies import read_accuracies
from fsray.results.outline import outline_of
from fsray.results.record_files import read_record
from fsray.running.collect import Collector
from fsray.store.store import Store
from fsray.study.places import Places

SIZE = TINY | BRIEF | {"train.epochs": 1, "episodic.epochs": 1, "episodes": 4, "queries": 2}
VALUES = {
    "norm": ["bn", "fn", "bn_gamma"],
    "backbone": ["resnet10", "conv4", "layered"],
    "training": ["supervised", "noisy"],
    "adaptation": ["none", "adabn"],
    "head": ["linear", "centroid", "fine_affine", "drifting"],
    "noisy.scale": [0.0, 0.5],
    "train.lr": [0.001, 0.03],
    "head.lr": [0.01, 0.2],
    "transductive": [False, True],
    "target": ["novel", "other"],
    "shots": [1, 2],
}
OF_ARMS = [key for key in VALUES if key not in ("target", "shots")]


@pytest.fixture(autouse=True)
def parts_with_a_memory():
    """Each would show what ran before it in its process."""
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    calls = [0]

    @register.backbone
    def layered():
        return nn.Sequential(layer, nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())

    @register.training
    def noisy(model, images, labels, scale: float = 0.1):
        return nn.functional.cross_entropy(model(images + scale * torch.randn_like(images)), labels)

    @register.head
    def drifting(support, labels, query):
        calls[0] += 1
        means = torch.stack([support[labels == each].mean(0) for each in labels.unique()])
        return -torch.cdist(query, means).roll(calls[0] // 3, dims=1)


@dataclass
class Draw:
    study: Study
    narrowing: dict
    rows: list  # the labels that the narrowed study must give, each with all its settings


def draw(chance):
    def some(values, count):
        return chance.sample(values, count)

    keys = some(list(VALUES), len(VALUES))
    axes = {key: some(VALUES[key], 2) for key in keys[:2]} | {"seed": some(range(4), 2)}
    free = [key for key in keys[2:] if key in OF_ARMS]
    fixed = SIZE | {key: chance.choice(VALUES[key]) for key in some(keys[2:], 5)}
    arms = {
        name: {key: chance.choice(VALUES[key]) for key in some(free, chance.randint(1, 2))}
        for name in some(["ours", "theirs"], chance.choice([0, 2]))
    }
    baseline = {key: axes[key][0] for key in keys[:2] if key in OF_ARMS}
    one_at_a_time = bool(baseline) and chance.random() < 0.3
    study = Study(
        "drawn",
        presets={"demo": fixed},
        axes=axes,
        arms=arms,
        baseline=baseline,
        one_at_a_time=one_at_a_time,
    )

    every = ({"arm": list(arms)} if arms else {}) | axes
    centre = baseline | ({"arm": every["arm"][0]} if arms else {}) if one_at_a_time else {}
    narrowed, changed = chance.choice(list(every)), chance.choice(free)
    narrowing = {narrowed: chance.choice(every[narrowed])}
    override = {changed: chance.choice(VALUES[changed])} if chance.random() < 0.5 else {}
    rows = []
    for values in itertools.product(*(every | {narrowed: [narrowing[narrowed]]}).values()):
        labels = dict(zip(every, values, strict=True))
        if sum(labels[key] != value for key, value in centre.items()) < 2:
            settings = fixed | arms.get(labels.get("arm"), {}) | labels | override
            rows.append((labels, {key: each for key, each in settings.items() if key != "arm"}))
    return Draw(study, narrowing | override, rows)


def run_in_any_order(study, overrides, places, chance):
    plan = study._planner("demo", overrides, places, lambda *_: None, for_run=True).plan()
    cells = chance.sample(plan.cells, len(plan.cells))
    order = {key: node for cell in cells for key, node in cell.lineage.items()}
    for key, node in order.items():
        if key in plan.pending:
            run_here(Schedule({key: node}), places.store, "cpu", lambda: None)
    outline = outline_of(plan, study._heading("demo", plan.grid))
    return Collector(outline, places.store, lambda _: False, {}).record({}, (), False, 0)


def check(drawn, cells, episodes, record, data, folder):
    assert len(cells) == len(record.cells) == len(drawn.rows)
    for number, (labels, settings) in enumerate(drawn.rows):
        alone = run_without_ray(data, store := folder / f"alone{number}", settings).cells[0]
        expected = read_accuracies(Store(store).get(alone.node.key).folder)

        def labelled(frame, labels=labels):
            return frame[(frame[list(labels)] == pd.Series(labels)).all(axis="columns")]

        np.testing.assert_array_equal(labelled(episodes)["accuracy"], expected)
        assert labelled(cells)["accuracy"].tolist() == [pytest.approx(expected.mean())]
        (cell,) = (each for each in record.cells if each.has(labels))
        assert cell.has(settings)
        assert [(stage.key, stage.checksums) for stage in cell.stages] == [
            (key, Store(store).get(key).manifest.checksums) for key in alone.lineage
        ]


@pytest.mark.parametrize("seed", range(8))
def test_neither_order_nor_narrowing_nor_other_cells_change_a_row(seed, data, tmp_path):
    drawn = draw(chance := random.Random(seed))
    places = Places.of(data, tmp_path / "out", None)
    places.create()
    if seed % 2:  # the whole study first, whose stages the narrowed one then finds
        run_in_any_order(drawn.study, {}, places, chance)
    record = run_in_any_order(drawn.study, drawn.narrowing, places, chance)
    check(drawn, record.frame, record.episodes, record, data, tmp_path)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_nor_does_the_number_of_workers(workers, data, tmp_path):
    drawn = draw(random.Random(100 + workers))
    options = {"data": data, "out": tmp_path / "out", "workers": workers, "progress": False}
    folder = drawn.study.run(set=drawn.narrowing, **options).folder
    cells = pd.read_csv(folder / "cells.csv", keep_default_na=False)
    episodes = pd.read_parquet(folder / "episodes.parquet")
    check(drawn, cells, episodes, read_record(folder), data, tmp_path)
