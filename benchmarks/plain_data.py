"""The baselines' images: torchvision's ImageFolder and transforms, and torch's DataLoader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import joblib
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fsray.errors import InputError
from fsray.fewshot.data.dataset import Dataset
from fsray.fewshot.data.images import StoredImage
from fsray.fewshot.settings import Experiment

Loader = DataLoader[tuple[Tensor, Tensor]]


class SomeClasses(ImageFolder):  # type: ignore[misc]
    def __init__(self, root: Path, classes: list[str], transform: Any) -> None:
        self._wanted = classes
        super().__init__(root, transform)

    def find_classes(self, directory: object) -> tuple[list[str], dict[str, int]]:
        return self._wanted, {name: label for label, name in enumerate(self._wanted)}


def image_folder(dataset: Dataset | None, transform: Any) -> ImageFolder:
    """The files of one of fsray's data sets, in its order."""
    assert dataset is not None, "a plan is refused without its data"
    paths = [item.path for item in dataset.items if isinstance(item, StoredImage)]
    root = Path(paths[0]).parents[1] if paths else None
    if root and all((root / name).is_dir() for name in dataset.classes):
        folder = SomeClasses(root, dataset.classes, transform)
        if [path for path, _ in folder.samples] == paths:
            return folder
    raise InputError(f"The baselines need {dataset.name} as one folder of images for each class.")


def evaluation_transform(experiment: Experiment) -> Any:
    """To [0, 1]: fsray's encoders, which both sides use, normalise the pixels themselves."""
    size, side = experiment.image_size, int(experiment.image_size * experiment.zoom)
    return transforms.Compose(
        [transforms.Resize((side, side)), transforms.CenterCrop(size), transforms.ToTensor()]
    )


def training_transform(experiment: Experiment) -> Any:
    size, augment = experiment.image_size, experiment.augment
    if augment.crop == "resized":
        steps = [transforms.RandomResizedCrop(size, (augment.min_area, 1))]
    else:
        crop = transforms.RandomCrop(size, augment.shift, padding_mode="edge")
        steps = [transforms.Resize((size, size)), crop]
    if augment.jitter:
        steps.append(transforms.ColorJitter(augment.jitter, augment.jitter, augment.jitter))
    if augment.flip:
        steps.append(transforms.RandomHorizontalFlip())
    return transforms.Compose([*steps, transforms.ToTensor()])


def shuffled_loader(images: Any, batch_size: int, workers: int = 0, pin: bool = False) -> Loader:
    return DataLoader(
        images,
        min(batch_size, len(images)),
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=pin,
    )


def episode_loader(images: Any, episodes: Iterable[list[int]], workers: int = 0) -> Loader:
    """A batch for each episode, from the positions of its support and then its queries."""
    return DataLoader(images, batch_sampler=list(episodes), num_workers=workers)


def worker_counts(device: torch.device) -> tuple[int, ...]:
    """Those worth trying. On a CPU, a loader's workers take their time from the model's threads."""
    return (0, joblib.cpu_count()) if device.type == "cpu" else (joblib.cpu_count(),)


def to_device(images: Tensor, device: torch.device) -> Tensor:
    """The baselines get the memory layout that fsray uses."""
    return images.to(device, non_blocking=True, memory_format=torch.channels_last)
