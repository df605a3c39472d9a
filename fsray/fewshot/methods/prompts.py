"""Class names as a head gets them, and the texts that prompts make of them."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fsray.errors import InputError
from fsray.fewshot.data.dataset import Indices
from fsray.fewshot.data.sampling import Episodes
from fsray.fewshot.device import upload
from fsray.settings import Settings

TEXT_SCALE = 100  # of a cosine with a text, as CLIP learned it
_NAME = "{}"


class Wording(Settings):
    """The target's class names by label, and the prompts that each is put into."""

    names: tuple[str, ...]
    prompts: tuple[str, ...]

    def texts(self, labels: list[int]) -> list[str]:
        """Every prompt with every one of these classes' names, in order of class."""
        return [each.replace(_NAME, self.names[at]) for at in labels for each in self.prompts]


def parse_prompts(setting: str) -> tuple[str, ...]:
    prompts = tuple(filter(None, map(str.strip, setting.split("|"))))
    if not prompts or any(_NAME not in each for each in prompts):
        raise InputError(
            f"prompts={setting} needs {_NAME} for the class's name in every prompt. Separate "
            "prompts with |."
        )
    return prompts


def class_vectors(text_features: Tensor, classes: int) -> Tensor:
    """The mean direction of each class's texts."""
    return F.normalize(F.normalize(text_features).unflatten(0, (classes, -1)).mean(dim=1))


@dataclass(frozen=True)
class ClassNames:
    wording: Wording
    pool_labels: Indices
    vectors: Tensor | None  # by label, where the backbone has a text tower

    def labels_of(self, episodes: Episodes) -> Indices:
        """[episodes, ways]: which of the target's classes each way is."""
        firsts = episodes.support[:, :: episodes.support.shape[1] // episodes.ways]
        labels: Indices = self.pool_labels[firsts]
        return labels

    def names_of(self, episode: Episodes) -> list[str]:
        return [self.wording.names[label] for label in self.labels_of(episode)[0]]

    def texts_of(self, episode: Episodes) -> list[str]:
        return self.wording.texts(self.labels_of(episode)[0].tolist())

    def vectors_of(self, episodes: Episodes) -> Tensor:
        """[episodes, ways, d]."""
        assert self.vectors is not None, "planning asks for a text tower"
        return self.vectors[upload(self.labels_of(episodes), self.vectors.device)]
