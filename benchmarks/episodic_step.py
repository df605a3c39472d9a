"""Steps of episodic training, against easyfsl's ProtoNet with its loader."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.bench import Bench, Settings
from benchmarks.plain_data import image_folder, to_device, training_transform, worker_counts
from benchmarks.plain_protonet import EasyFsl, Episode, Peer
from benchmarks.rows import Check, Row, Target
from fsray.fewshot.methods.episodic.protonet import ProtoNet
from fsray.fewshot.methods.loops.on_episodes import Routine
from fsray.fewshot.methods.loops.trainer import fused_adam, percent_correct
from fsray.presets import SMALL

_PROTONET = {"method": "protonet", "episodic.epochs": 1, "episodic.validation_episodes": 0}
_CHECKED_EPISODES = 10


def run(bench: Bench) -> Iterator[Row]:
    yield compare(bench, SMALL, EasyFsl)


def compare(bench: Bench, settings: Settings, kind: type[Peer]) -> Row:
    cell = bench.cell(settings, _PROTONET)
    node, experiment = cell.node.parents["head"], cell.experiment
    folder = image_folder(cell.datasets.sources[0].dataset, training_transform(experiment))
    routine = Routine.of(experiment, ProtoNet())

    def train(steps: int, workers: int) -> tuple[float, float]:
        peer = kind(bench.encoder(cell, node.parents["encoder"]).train(), routine.sampler)
        optimiser = fused_adam(list(peer.encoder.parameters()), routine.lr)
        episodes = peer.episodes(folder, steps, workers)
        return bench.time(lambda: _train(peer, optimiser, episodes, bench.device))

    train(2, 0)  # to warm up
    manifests, theirs = [], {}
    for workers in worker_counts(bench.device):
        manifests.append(bench.time_stage(node)[1].manifest)
        theirs[workers] = train(routine.steps, workers)
    workers = min(theirs, key=theirs.__getitem__)

    trained = kind(bench.encoder(cell, node), routine.sampler)
    learner = ProtoNet().model(bench.encoder(cell, node), experiment.image_size, experiment.seed)
    alike = []
    with torch.no_grad():
        for episode in trained.episodes(folder, _CHECKED_EPISODES, 0):
            support, labels, query, _ = _on(bench.device, episode)
            by_class = support[labels.argsort()].unflatten(0, (routine.sampler.ways, -1))
            own, other = learner(by_class, query), trained.logits(support, labels, query)
            alike += (own.argmax(dim=1) == other.argmax(dim=1)).tolist()
    (accuracy,) = manifests[0].curves["train_accuracy"]
    return Row(
        f"Episodic training, {routine.steps} steps at {experiment.image_size} px",
        min(manifest.elapsed for manifest in manifests),
        Target("speedup", 1.3),
        kind.name,
        theirs[workers][0],
        f"The stage's own seconds, the best of {len(manifests)}. The loader with {workers} "
        f"workers, the fastest of {list(theirs)}. Both with fsray's memory layout and optimiser",
        Check(
            alike.count(False) <= 1,
            f"with equal weights, {alike.count(False)} of {len(alike)} queries apart; training "
            f"accuracy {accuracy:.1f}% and {theirs[workers][1]:.1f}%",
        ),
    )


def _train(
    peer: Peer, optimiser: torch.optim.Optimizer, episodes: Iterable[Episode], device: torch.device
) -> float:
    """Gives the mean accuracy."""
    accuracies = []
    for episode in episodes:
        support, labels, query, truth = _on(device, episode)
        optimiser.zero_grad()
        logits = peer.logits(support, labels, query)
        F.cross_entropy(logits, truth).backward()
        optimiser.step()
        accuracies.append(percent_correct(logits, truth))
    return torch.stack(accuracies).mean().item()


def _on(device: torch.device, episode: Episode) -> list[Tensor]:
    return [to_device(each, device) if each.ndim > 1 else each.to(device) for each in episode]
