"""Episodes at four shot counts, from the image files, against the papers' loop."""

import shutil
from collections.abc import Iterator

import joblib

from benchmarks.bench import Bench, Settings
from benchmarks.episode_sample import EpisodeSample
from benchmarks.plain_loops import frozen_episode
from benchmarks.rows import Check, Row, Target
from fsray.fewshot.planning.cell import FewShotCell

FROZEN = {"source": "none", "target": "eurosat", "backbone": "timm:resnet18.a1_in1k"}
AS_THE_LOOP: Settings = {"feature_length": "same", "preprocessing": "protocol"}
FROZEN_STORE = "frozen"
SHOTS = (1, 5, 20, 50)


def run(bench: Bench) -> Iterator[Row]:
    yield compare(bench, FROZEN, sampled=1)


def compare(bench: Bench, settings: Settings, sampled: int) -> Row:
    bench.cell(settings)  # downloads the weights, if it must
    bench = bench.apart(FROZEN_STORE)
    shutil.rmtree(bench.scratch, ignore_errors=True)

    def evaluate(shots: int) -> FewShotCell:
        cell = bench.cell(settings, AS_THE_LOOP, {"shots": shots})
        bench.finish(cell.node)
        return cell

    seconds, cells = bench.time(lambda: list(map(evaluate, SHOTS)))
    loops = [_papers_loop(bench, cell, sampled) for cell in cells]
    checks, first = [check for _, check in loops], cells[0].experiment
    return Row(
        f"{first.episodes} episodes at 1, 5, 20 and 50 shots, from images: "
        f"{first.target}, {first.backbone} at {first.image_size} px",
        seconds,
        Target("speedup", 100),
        "the papers' loop",
        sum(each for each, _ in loops),
        f"fsray whole, from an empty store. The loop on the first {sampled} of each, scaled, "
        "with its loader's time divided by the cores",
        Check(all(each.passed for each in checks), "; ".join(each.text for each in checks)),
    )


def _papers_loop(bench: Bench, cell: FewShotCell, sampled: int) -> tuple[float, Check]:
    sample, experiment = EpisodeSample.of(bench, cell, sampled), cell.experiment
    encoder = bench.encoder(cell, cell.node.parents["features"].parents["encoder"])
    loading, images = bench.time(sample.load_images)
    computing, check = sample.time_loop(
        lambda n, labels, start: frozen_episode(encoder, images[n], labels, start, experiment.head),
        encoder.feature_size(experiment.image_size),
    )
    # A sample is too short to keep a loader's workers busy, so they get their best case.
    loading *= sample.scale / joblib.cpu_count()
    return computing + loading if bench.device.type == "cpu" else max(computing, loading), check
