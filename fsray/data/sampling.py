"""Which images are used: the 20/80 split, training batches and episodes."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from pydantic import PositiveInt

from fsray.config.errors import StageError
from fsray.config.settings import Pool, Settings
from fsray.config.streams import stream
from fsray.data.dataset import Dataset, Indices

POOL_WORDS: dict[Pool, str] = {
    "labelled80": "its labelled 80%",
    "test_classes": "its test classes",
    "all": "all its images",
}


def split_20_80(count: int) -> tuple[Indices, Indices]:
    """STARTUP's fixed split by image: the unlabelled fifth and the labelled rest."""
    order = np.random.RandomState(1).permutation(count)
    labelled = count - count // 5
    return np.sort(order[labelled:]), np.sort(order[:labelled])


def pool_indices(count: int, pool: Pool) -> Indices:
    """The images that episodes draw from. For `test_classes`, only those were decoded."""
    return split_20_80(count)[1] if pool == "labelled80" else np.arange(count)


@lru_cache(maxsize=64)
def class_sizes(dataset: Dataset, pool: Pool) -> dict[str, int]:
    labels = dataset.labels[pool_indices(len(dataset.items), pool)]
    counts = np.bincount(labels, minlength=len(dataset.classes))
    return dict(zip(dataset.classes, counts.tolist(), strict=True))


def full_batches(indices: Indices, batch_size: int, random: np.random.RandomState) -> Indices:
    """One shuffled epoch, [steps, batch]. The batch shrinks to the pool; a short one is dropped."""
    if len(indices) < 2:
        raise StageError(f"No step can be taken on {len(indices)} images: a batch needs 2.")
    batch_size = min(batch_size, len(indices))
    steps = len(indices) // batch_size
    return random.permutation(indices)[: steps * batch_size].reshape(steps, batch_size)


@dataclass(frozen=True)
class Episodes:
    """Positions in the pool. Within an episode they are ordered by class."""

    ways: int
    support: Indices  # [episodes, ways × shots]
    query: Indices  # [episodes, ways × queries]
    numbers: Indices  # [episodes]: each one's place in the whole list

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> "Episodes":
        return Episodes(self.ways, self.support[part], self.query[part], self.numbers[part])

    def chunks(self, size: int) -> list["Episodes"]:
        size = max(size, 1)
        return [self[start : start + size] for start in range(0, len(self), size)]

    @property
    def support_labels(self) -> Indices:
        return np.arange(self.ways).repeat(self.support.shape[1] // self.ways)

    @property
    def query_labels(self) -> Indices:
        return np.arange(self.ways).repeat(self.query.shape[1] // self.ways)

    @property
    def digest(self) -> str:
        """Equal on one pool for arms that met the same episodes."""
        return hashlib.sha256(self.support.tobytes() + self.query.tobytes()).hexdigest()


class EpisodeSampler(Settings):
    """Draws classes, then images, uniformly without replacement.

    Each episode has its own stream, so a shorter list is a prefix of a longer one. Queries are
    drawn before support, so shot counts differ in their support sets alone.
    """

    ways: PositiveInt
    shots: PositiveInt
    queries: PositiveInt
    episodes: PositiveInt
    min_class_size: int
    seed: int

    def draw(self, pool_labels: Indices) -> Episodes:
        members = [np.flatnonzero(pool_labels == label) for label in np.unique(pool_labels)]
        members = [images for images in members if len(images) >= self.min_class_size]
        drawn = np.empty((self.episodes, self.ways, self.queries + self.shots), dtype=np.int64)
        for number, episode in enumerate(drawn):
            random = stream(self.seed, "episodes", number)
            for way, label in enumerate(random.choice(len(members), self.ways, replace=False)):
                episode[way] = random.choice(members[label], episode.shape[1], replace=False)
        return Episodes(
            self.ways,
            support=drawn[..., self.queries :].reshape(self.episodes, -1),
            query=drawn[..., : self.queries].reshape(self.episodes, -1),
            numbers=np.arange(self.episodes),
        )
