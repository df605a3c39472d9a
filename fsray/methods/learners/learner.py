"""What an episodic method is: an encoder, and a head that classifies queries given a support."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from fsray.config.settings import Settings
from fsray.data.dataset import Indices
from fsray.data.sampling import Episodes
from fsray.models.encoder import Encoder
from fsray.models.weights import draw_weights
from fsray.streams import stream

Reads = Literal["features", "maps", "images"]
# From positions in a pool, in any shape, to the features or images at those positions.
LookUp = Callable[[Indices], Tensor]


class Learner(nn.Module):
    """The head takes support [ways, shots, ...] and queries [queries, ...], and gives logits."""

    def __init__(self, encoder: Encoder, head: nn.Module, reads: Reads) -> None:
        super().__init__()
        self.encoder, self.head, self.reads = encoder, head, reads

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """From images. Support and queries share one pass through the encoder."""
        images = torch.cat([support.flatten(0, 1), query])
        encoded = self.encoder.maps(images) if self.reads == "maps" else self.encoder(images)
        count = len(images) - len(query)
        logits: Tensor = self.head(encoded[:count].unflatten(0, support.shape[:2]), encoded[count:])
        return logits


class Design(Settings):
    """Enough to build a learner. It is hashed into the keys of the stages that use one."""

    reads: ClassVar[Reads] = "features"
    # Whether the authors warm-start it, and whether from a cosine classifier's encoder.
    warm_start: ClassVar[bool] = True
    cosine: ClassVar[bool] = False

    name: str

    @abstractmethod
    def head(self, shape: torch.Size) -> nn.Module:
        """For one image's features or maps of this shape."""

    def initial_head(self, shape: torch.Size, seed: int) -> nn.Module:
        return draw_weights(self.head(shape), stream(seed, "learner's head"))

    def learner(self, encoder: Encoder, image_size: int, seed: int) -> Learner:
        with torch.no_grad():
            encode = encoder.eval().maps if self.reads == "maps" else encoder.eval()
            encoded = encode(encoder.mean.new_zeros(2, 3, image_size, image_size))
        return Learner(encoder, self.initial_head(encoded.shape[1:], seed).to(encoded), self.reads)


def episode_logits(classify: nn.Module, look_up: LookUp, episodes: Episodes) -> Tensor:
    """[episodes, queries, ways]. `look_up` gives what `classify` reads, for pool positions."""
    with torch.no_grad():
        return torch.stack(
            [
                classify(look_up(support).unflatten(0, (episodes.ways, -1)), look_up(query))
                for support, query in zip(episodes.support, episodes.query, strict=True)
            ]
        )


def class_labels(ways: int, images: int, device: torch.device) -> Tensor:
    """Of images that stand in order of their class."""
    return torch.arange(images, device=device) // (images // ways)
