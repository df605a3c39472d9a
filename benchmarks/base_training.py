"""Base training, against the same model on one resident batch and torchvision's pipeline."""

import math
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.bench import Bench, Settings
from benchmarks.plain_data import image_folder, to_device, training_transform, worker_counts
from benchmarks.plain_loops import Batches, train_epoch
from benchmarks.rows import Check, Row, Target
from fsray.fewshot.methods.loops.trainer import fused_adam
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.classifiers import initial_classifier
from fsray.fewshot.models.encoder import initial_encoder
from fsray.fewshot.planning.cell import FewShotCell
from fsray.presets import SMALL

ONE_EPOCH = SMALL | {"train.epochs": 1}
_ROUNDS = 2
_LOSS_TOLERANCE = 0.04  # of the loss at chance: the two sides draw different orders and views


def run(bench: Bench) -> Iterator[Row]:
    yield from compare(bench, ONE_EPOCH, target=0.92)


def compare(bench: Bench, settings: Settings, target: float) -> Iterator[Row]:
    cell = bench.cell(settings)
    node, experiment = bench.base_training(cell), cell.experiment
    folder = image_folder(cell.datasets.sources[0].dataset, training_transform(experiment))
    batch_size, classes = experiment.train.batch_size, len(folder.classes)
    steps = experiment.train.epochs * (len(folder) // batch_size)

    def loader(workers: int) -> Batches:
        torch.manual_seed(experiment.seed)
        order = RandomSampler(folder, num_samples=steps * batch_size)
        pin = bench.device.type == "cuda"
        return iter(
            DataLoader(folder, batch_size, sampler=order, num_workers=workers, pin_memory=pin)
        )

    images = to_device(next(iter(loader(0)))[0], bench.device)
    # Fresh labels keep it from being learned by heart, where tiny gradients would slow a CPU.
    labels = torch.randint(classes, (steps, batch_size), device=bench.device)
    resident = [(images, each) for each in labels]
    _train(bench, cell, classes, resident[:3])  # to warm up

    manifests, limits = [], []
    for _ in range(_ROUNDS):
        manifests.append(bench.time_stage(node)[1].manifest)
        limits.append(_train(bench, cell, classes, resident)[0])
    seconds = min(manifest.elapsed for manifest in manifests)
    work = (
        f"Base training, {steps} steps of {batch_size} images: {experiment.backbone} of width "
        f"{experiment.model.width} at {experiment.image_size} px in {experiment.precision}"
    )
    sample = f"The stage's own seconds. Each side's best of {_ROUNDS}, in turn"
    yield Row(work, seconds, Target("speedup", target), "one resident batch", min(limits), sample)

    pipelines = {n: _train(bench, cell, classes, loader(n)) for n in worker_counts(bench.device)}
    workers = min(pipelines, key=pipelines.__getitem__)
    # Each count of workers draws other views, and the check must not hang on which was fastest.
    theirs, loss = pipelines[workers][0], pipelines[min(pipelines)][1]
    curve = manifests[0].curves["train_loss"]
    own, decoding = sum(curve) / len(curve), bench.finish(node.parents["images"]).manifest.elapsed
    alike = abs(own - loss) <= _LOSS_TOLERANCE * math.log(classes)
    yield Row(
        "The same",
        seconds,
        Target("speedup", 1),
        "torchvision's ImageFolder pipeline",
        theirs,
        f"The loader with {workers} workers, the fastest of {list(pipelines)}. "
        f"Without the {decoding:.1f} s in which fsray decodes once for all epochs and arms",
        Check(alike, f"mean loss {own:.3f} and {loss:.3f}"),
    )


def _train(bench: Bench, cell: FewShotCell, classes: int, batches: Batches) -> tuple[float, float]:
    """Seconds and mean loss, with fsray's initial weights, memory layout and optimiser."""
    experiment = cell.experiment
    encoder = initial_encoder(Architecture.of(experiment), experiment.seed)
    d = encoder.feature_size(experiment.image_size)
    classifier = initial_classifier(d, classes, experiment.seed)
    model = nn.Sequential(encoder.on(bench.device), classifier.to(bench.device))
    optimiser = fused_adam(list(model.parameters()), experiment.train.lr)
    bf16 = experiment.precision == "bf16"
    seconds, losses = bench.time(lambda: train_epoch(model, optimiser, batches, bf16))
    return seconds, losses.mean().item()
