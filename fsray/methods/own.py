"""One episode through a user's own method."""

import copy

import numpy as np
import torch
from torch import Tensor

from fsray.config.errors import StageError
from fsray.config.parts import Part
from fsray.config.streams import seeding_globals
from fsray.device import upload
from fsray.models.encoder import Encoder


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
