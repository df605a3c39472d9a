"""A study as plain Ray Tune: one self-contained trial a cell, and the stock MLflow callback."""

import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

from benchmarks import plain_data, plain_loops
from fsray.engine.cluster import ray_for
from fsray.engine.resources import Resources
from fsray.fewshot.data.sampling import EpisodePool, split_20_80
from fsray.fewshot.methods.adaptation.adabn import VIEWS
from fsray.fewshot.methods.loops.trainer import fused_adam
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.encoder import initial_encoder
from fsray.fewshot.parts.registry import built_in
from fsray.fewshot.planning.cell import FewShotCell
from fsray.fewshot.settings import Experiment
from fsray.fewshot.stages.recipes import sampler_of
from fsray.host.paths import sqlite_url

_STEPS, _EPISODES = 40, 10
SAMPLE = f"{_STEPS} training steps, one pass of AdaBN and {_EPISODES} episodes each"


def seconds_for(cells: Sequence[FewShotCell], workers: int, folder: Path) -> float:
    """The measured time of the sampled trials, and that of the steps and episodes they left out."""
    import fsray.tracking  # noqa: F401 (turns MLflow's telemetry off)

    folder.mkdir(parents=True)
    with (
        ray_for(Resources(workers, 1, 0)),
        (folder / "output").open("w") as output,
        redirect_stdout(output),
    ):
        from ray import tune
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        callback = MLflowLoggerCallback(sqlite_url(folder / "mlflow.db"), experiment_name="plain")
        tuner = tune.Tuner(
            tune.with_parameters(_trial, inputs=list(map(_inputs, cells))),
            param_space={"cell": tune.grid_search(list(range(len(cells))))},
            run_config=tune.RunConfig(storage_path=str(folder), callbacks=[callback], verbose=0),
        )
        start = time.perf_counter()
        with chdir(folder):  # MLflow keeps artifacts under the working directory
            results = tuner.fit()
        seconds = time.perf_counter() - start
    if results.errors:
        raise results.errors[0]
    return seconds + float(results.get_dataframe()["seconds_left_out"].sum()) / workers


def _inputs(cell: FewShotCell) -> tuple[Experiment, Any, Any, Any]:
    experiment, target = cell.experiment, cell.datasets.target.dataset
    augment = plain_data.training_transform(experiment)
    return (
        experiment,
        plain_data.image_folder(cell.datasets.sources[0].dataset, augment),
        plain_data.image_folder(target, augment),
        plain_data.image_folder(target, plain_data.evaluation_transform(experiment)),
    )


def _trial(config: dict[str, int], inputs: list[tuple[Experiment, Any, Any, Any]]) -> Any:
    """A trial has one core and the other is busy too, so its loaders get no workers."""
    experiment, source, augmented, target = inputs[config["cell"]]
    left_out = 0.0

    @contextmanager
    def standing_for(times: float) -> Iterator[None]:
        nonlocal left_out
        start = time.perf_counter()
        yield
        left_out += (time.perf_counter() - start) * (times - 1)

    encoder = initial_encoder(Architecture.of(experiment), experiment.seed).on(torch.device("cpu"))
    d, train, head = encoder.feature_size(experiment.image_size), experiment.train, experiment.head
    model = nn.Sequential(encoder, nn.Linear(d, len(source.classes)))
    optimiser = fused_adam(list(model.parameters()), train.lr)
    loader = plain_data.shuffled_loader(source, train.batch_size)
    plain_loops.train_epoch(model, optimiser, islice(loader, 2))  # first steps are slow
    with standing_for(train.epochs * len(loader) / _STEPS):
        plain_loops.train_epoch(model, optimiser, islice(loader, _STEPS))

    if experiment.method == "adabn":
        unlabelled = Subset(augmented, split_20_80(len(target), None)[0].tolist())
        adabn = built_in()["adabn"].settings_in(experiment.of_parts)
        loader = plain_data.shuffled_loader(unlabelled, int(adabn["batch_size"]))
        with standing_for(VIEWS * int(adabn["epochs"])):
            plain_loops.adabn_epoch(encoder, loader)

    pool = EpisodePool.of(np.array(target.targets), None, experiment.pool)
    episodes = sampler_of(experiment, ()).draw(pool)[:_EPISODES]
    positions = pool.indices[np.hstack([episodes.support, episodes.query])].tolist()
    labels, logits = torch.from_numpy(episodes.support_labels), []
    with standing_for(experiment.episodes / _EPISODES):
        for images, _ in plain_data.episode_loader(target, positions):
            start = plain_loops.Start.random(d, int(experiment.ways), len(labels), head)
            logits.append(plain_loops.frozen_episode(encoder, images, labels, start, head))
    accuracy = episodes.accuracies(torch.stack(logits).argmax(dim=2).numpy()).mean()
    return {"accuracy": accuracy, "seconds_left_out": left_out}
