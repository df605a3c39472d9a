"""ProtoNet as others train it: with easyfsl, or with a plain DataLoader where that is absent."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler

from benchmarks.plain_data import episode_loader
from fsray.fewshot.data.sampling import EpisodeSampler

Episode = tuple[Tensor, Tensor, Tensor, Tensor]  # support, its labels, queries, their labels


class Peer(ABC):
    name: str

    def __init__(self, encoder: nn.Module, shape: EpisodeSampler) -> None:
        self.encoder, self.shape = encoder, shape

    @abstractmethod
    def episodes(self, folder: Any, count: int, workers: int) -> Iterator[Episode]:
        """Its workers have started when this returns."""

    @abstractmethod
    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor: ...


class EasyFsl(Peer):
    name = "easyfsl's ProtoNet with its loader"

    def __init__(self, encoder: nn.Module, shape: EpisodeSampler) -> None:
        from easyfsl.methods import PrototypicalNetworks

        super().__init__(encoder, shape)
        self.model = PrototypicalNetworks(encoder)

    def episodes(self, folder: Any, count: int, workers: int) -> Iterator[Episode]:
        from easyfsl.samplers import TaskSampler

        shape, folder.get_labels = self.shape, folder.targets.copy
        # easyfsl 1.5 passes it an argument that torch no longer takes.
        with patch.object(Sampler, "__init__", return_value=None):
            nodes = TaskSampler(folder, shape.ways, shape.shots, shape.queries, count)
        loader = DataLoader(
            folder, batch_sampler=nodes, num_workers=workers, collate_fn=nodes.episodic_collate_fn
        )
        return (episode[:4] for episode in loader)

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        self.model.process_support_set(support, labels)
        logits: Tensor = self.model(query)
        return logits


class Plain(Peer):
    name = "a plain ProtoNet with a DataLoader"

    def episodes(self, folder: Any, count: int, workers: int) -> Iterator[Episode]:
        shape = self.shape
        classes: list[list[int]] = [[] for _ in folder.classes]
        for index, label in enumerate(folder.targets):
            classes[label].append(index)

        def draw() -> list[int]:
            chosen = random.sample(classes, shape.ways)
            images = [random.sample(each, shape.shots + shape.queries) for each in chosen]
            return [index for one_of_each in zip(*images, strict=True) for index in one_of_each]

        labels = torch.arange(shape.ways).repeat(shape.shots + shape.queries)
        known = shape.ways * shape.shots
        return (
            (images[:known], labels[:known], images[known:], labels[known:])
            for images, _ in episode_loader(folder, (draw() for _ in range(count)), workers)
        )

    def logits(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """The support holds one image of each class after another."""
        known, asked = self.encoder(torch.cat([support, query])).split([len(support), len(query)])
        prototypes = known.unflatten(0, (-1, self.shape.ways)).mean(dim=0)
        return -torch.cdist(asked, prototypes).square()
