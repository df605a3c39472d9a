"""The first episodes of a cell, for a plain loop to be timed on and checked against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from benchmarks.bench import Bench
from benchmarks.plain_data import episode_loader, evaluation_transform, image_folder
from benchmarks.plain_loops import Start
from benchmarks.rows import Check
from fsray.fewshot.data.sampling import EpisodePool, Episodes
from fsray.fewshot.methods.heads.linear import HeadDraws
from fsray.fewshot.planning.cell import FewShotCell
from fsray.fewshot.results.accuracies import read_accuracies
from fsray.fewshot.stages.recipes import sampler_of

_QUERIES_PER_NEAR_TIE = 500  # rounding may tip one of so many


@dataclass(frozen=True)
class EpisodeSample:
    bench: Bench
    cell: FewShotCell
    pool: EpisodePool
    episodes: Episodes

    @classmethod
    def of(cls, bench: Bench, cell: FewShotCell, count: int) -> Self:
        target = cell.datasets.target.dataset
        assert target is not None
        pool = EpisodePool.of(target.labels, target.groups, cell.experiment.pool)
        return cls(bench, cell, pool, sampler_of(cell.experiment, ()).draw(pool)[:count])

    @property
    def scale(self) -> float:
        return self.cell.experiment.episodes / len(self.episodes)

    def load_images(self) -> list[Tensor]:
        """From the files: for each episode, its support and then its queries."""
        transform = evaluation_transform(self.cell.experiment)
        folder = image_folder(self.cell.datasets.target.dataset, transform)
        positions = np.hstack([self.episodes.support, self.episodes.query])
        return [each for each, _ in episode_loader(folder, self.pool.indices[positions].tolist())]

    def time_loop(
        self, episode: Callable[[int, Tensor, Start], Tensor], d: int
    ) -> tuple[float, Check]:
        """Seconds scaled to all the cell's episodes, and whether the accuracies are fsray's.

        `episode` gives query logits from an episode's number, its labels and fsray's draws.
        """
        experiment, cpu = self.cell.experiment, torch.device("cpu")
        draws = HeadDraws.of(self.episodes, d, experiment.head.epochs, experiment.seed, cpu)
        starts = list(map(Start, draws.weights, draws.orders))
        labels = torch.from_numpy(self.episodes.support_labels).to(self.bench.device)
        episode(0, labels, Start(starts[0].weights, starts[0].orders[:1]))  # to warm up
        seconds, logits = self.bench.time(
            lambda: [episode(number, labels, start) for number, start in enumerate(starts)]
        )
        return seconds * self.scale, self.check(torch.stack(logits))

    def check(self, logits: Tensor) -> Check:
        loop = self.episodes.accuracies(logits.argmax(dim=2).cpu().numpy())
        own = read_accuracies(self.bench.finish(self.cell.node).folder)[: len(loop)]
        queries = self.episodes.query
        apart = round(np.abs(loop - own).sum() / 100 * queries.shape[1])
        return Check(
            apart <= 1 + queries.size // _QUERIES_PER_NEAR_TIE,
            f"{own.mean():.2f}% and {loop.mean():.2f}%, {apart} of {queries.size:,} queries apart",
        )
