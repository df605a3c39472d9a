"""Heads with one right answer, for many episodes at once.

Each takes class means [episodes, ways, d] or support features [episodes, ways, shots, d], and
queries [episodes, queries, d], and gives logits [episodes, queries, ways].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fsray.errors import StageError

_TOLERANCE = 1e-4
_MOST_STEPS = 10_000
_MOST_C_IN_FLOAT32 = 10


def class_means(features: Tensor, support: Tensor) -> Tensor:
    """As `features[support].mean(dim=2)` for positions [episodes, ways, shots], with no copy."""
    means = F.embedding_bag(support.flatten(0, 1), features, mode="sum").div_(support.shape[2])
    return means.view(*support.shape[:2], -1)


def centroid_logits(centroids: Tensor, query: Tensor) -> Tensor:
    """Minus half the squared distance to each class mean, but for a term that the classes share."""
    # From the means' own centre, so that a large common offset costs no precision.
    centre = centroids.mean(dim=1, keepdim=True)
    centroids = centroids - centre
    offsets = (centroids * (centre + centroids / 2)).sum(dim=2, keepdim=True)
    return torch.baddbmm(-offsets, centroids, query.mT).mT


def cosine_logits(centroids: Tensor, query: Tensor) -> Tensor:
    """The cosine with each class mean, times the query's length."""
    return (F.normalize(centroids, dim=2) @ query.mT).mT


def logistic_logits(support: Tensor, query: Tensor, c: float) -> Tensor:
    """Multinomial logistic regression with a free bias: c·Σ cross-entropy + ½‖W‖² is least.

    The best W is a mix of the support features, so the search is for that mix.
    """
    ways, support = support.shape[1], support.flatten(1, 2)
    centre = support.mean(dim=1, keepdim=True)  # which only moves the bias
    support = support - centre
    gram = support @ support.mT
    mix, bias = _fit_logistic(gram if c <= _MOST_C_IN_FLOAT32 else gram.double(), ways, c)
    weights = mix.to(support.dtype) @ support
    return torch.baddbmm(bias.to(support.dtype) - weights @ centre.mT, weights, query.mT).mT


def _fit_logistic(gram: Tensor, ways: int, c: float) -> tuple[Tensor, Tensor]:
    """The mix [episodes, ways, support] and the bias [episodes, ways, 1].

    The loss curves by at most ½ (Böhning, 1992), so one fixed matrix stands in for the Hessian.
    Nesterov's momentum, restarted when it overshoots, makes up for the slack.
    """
    episodes, count, _ = gram.shape
    classes = torch.arange(ways, device=gram.device)
    targets = (classes.repeat_interleave(count // ways) == classes[:, None]).to(gram.dtype)
    bound = gram / 2
    bound.diagonal(dim1=1, dim2=2).add_(1 / c)
    # Both are symmetric, and LAPACK takes and gives the transposed layout without reordering.
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(bound.mT, upper=True), upper=True).mT

    # Side by side: the mix, its product with the Gram matrix, and the bias.
    point = ahead = gram.new_zeros(episodes, ways, 2 * count + 1)
    age = gram.new_zeros(episodes, 1, 1)
    for _ in range(_MOST_STEPS):
        mix, scores, bias = ahead.split([count, count, 1], dim=2)
        error = (scores + bias).softmax(dim=1) - targets
        slope, bias_slope = error + mix / c, error.mean(dim=2, keepdim=True)
        # An episode that has arrived stays, so its result does not depend on the others.
        worst = torch.cat([slope, bias_slope], dim=2).abs().amax(dim=(1, 2), keepdim=True)
        is_moving = worst > _TOLERANCE / max(c, 1)
        if not is_moving.any():
            return mix, bias
        step = slope @ inverse
        new = ahead - torch.cat([step, 2 * (slope - step / c), 2 * bias_slope], dim=2)
        moved = new - point
        rise = slope * moved[..., count:-1] + bias_slope * moved[..., -1:]
        age = (age + 1) * (rise.sum(dim=(1, 2), keepdim=True) <= 0)
        point, ahead = new, torch.where(is_moving, new + moved * (age / (age + 3)), ahead)
    raise StageError(f"Logistic regression did not converge. logistic.c={c:g} may be too high.")
