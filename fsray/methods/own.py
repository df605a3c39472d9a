"""One episode through a user's own method."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fsray.errors import StageError
from fsray.host.device import upload
from fsray.models.encoder import Encoder
from fsray.parts.registry import Part
from fsray.streams import seeding_globals


def own_logits(
    method: Part,
    encoder: Encoder | None,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    random: np.random.RandomState,
) -> Tensor:
    """[queries, ways]. The method may change all that it is given.

    It meets the queries shuffled, since their order would give their classes away.
    """
    order = upload(random.permutation(len(query)), query.device)
    first = [copy.deepcopy(encoder)] if encoder else []
    with seeding_globals(random), torch.enable_grad():
        logits = method(*first, support.clone(), labels.clone(), query[order])
    expected = len(query), int(labels.max()) + 1
    if not isinstance(logits, Tensor | np.ndarray) or tuple(logits.shape) != expected:
        given = list(logits.shape) if hasattr(logits, "shape") else f"a {type(logits).__name__}"
        raise StageError(
            f"The method {method.name!r} must give logits of shape [queries, ways], here "
            f"{list(expected)}, and gives {given}."
        )
    return torch.as_tensor(logits, device=query.device).detach().double()[order.argsort()]


def require_inductive(name: str, logits: Callable[[Tensor], Tensor], query: Tensor) -> None:
    """The first half of some queries, in order of class, must score alike without the second."""
    half = len(query) // 2
    skewed = torch.cat([query[:half], query[:1].expand_as(query[half:])])
    first = logits(query)[:half]
    gap = (logits(skewed)[:half] - first).abs().max()
    # A GPU need not repeat itself, and a method that trains makes much of that.
    if gap > 1e-4 * first.abs().max() and gap > 10 * (logits(query)[:half] - first).abs().max():
        raise StageError(
            f"In the method {name!r}, a query's logits depend on the other queries. If they are "
            "meant to, write @register.method(transductive=True), and tables will mark its rows."
        )
