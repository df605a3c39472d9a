"""The class mean at the smallest angle."""

import torch.nn.functional as F
from torch import Tensor

from fsray.fewshot import register
from fsray.fewshot.methods.heads.centroid import Centroid


@register.head("cosine")
class Cosine(Centroid):
    """The class mean with the highest cosine."""

    def logits(self, centroids: Tensor, query: Tensor) -> Tensor:
        """The cosine with each class mean, times the query's length."""
        return (F.normalize(centroids, dim=2) @ query.mT).mT
