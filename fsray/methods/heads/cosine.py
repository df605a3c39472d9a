"""The class mean at the smallest angle."""

from collections.abc import Mapping
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from fsray import register
from fsray.methods.heads.centroid import Centroid


@register.head("cosine")
class Cosine(Centroid):
    """The class mean with the highest cosine."""

    version = 0
    also_keyed_by: ClassVar[Mapping[str, str]] = {"metric": "cosine"}

    def logits(self, centroids: Tensor, query: Tensor) -> Tensor:
        """The cosine with each class mean, times the query's length."""
        return (F.normalize(centroids, dim=2) @ query.mT).mT
