"""Batches whose shuffled passes run on across the epochs of another loop."""

from functools import lru_cache

from fsray.fewshot.data.dataset import Indices
from fsray.fewshot.data.sampling import full_batches
from fsray.streams import stream


class EndlessBatches:
    """A batch depends on its step alone, so a checkpoint need not hold a position."""

    def __init__(self, indices: Indices, batch_size: int, seed: int, name: str) -> None:
        self._steps = max(len(indices) // batch_size, 1)
        self._pass = lru_cache(maxsize=1)(
            lambda number: full_batches(indices, batch_size, stream(seed, name, number))
        )

    def at(self, step: int) -> Indices:
        batch: Indices = self._pass(step // self._steps)[step % self._steps]
        return batch
