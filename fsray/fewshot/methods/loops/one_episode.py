"""A head that is called with one episode at a time, as a user's is."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsray.errors import StageError
from fsray.fewshot.data.sampling import Episodes
from fsray.fewshot.device import upload
from fsray.fewshot.methods.flops import WorkCounter
from fsray.fewshot.methods.loops.predicting import EPISODES_PER_REPORT, LookUp, Predictor, Scene
from fsray.fewshot.models.encoder import Encoder
from fsray.streams import seeding_globals, stream


def one_at_a_time(
    head: Callable[..., Any],
    scene: Scene,
    look_up: LookUp,
    encoder: Encoder | None,
    is_transductive: bool,
    counter: WorkCounter | None = None,
) -> Predictor:
    episodes, counter = scene.episodes, counter or WorkCounter(encoder)
    labels = upload(episodes.support_labels, scene.device)

    def of_episode(episode: Episodes, query: Tensor) -> Tensor:
        random = stream(scene.seed, "own method", int(episode.numbers[0]))
        support = look_up(episode.support[0])
        named = with_names(head, scene.names.names_of(episode)) if scene.names else head
        return shuffled_logits(named, scene.name, encoder, support, labels, query, random)

    def logits(chunk: Episodes) -> Tensor:
        return torch.stack([of_episode(e, look_up(e.query[0])) for e in chunk.chunks(1)])

    if not is_transductive:  # planning had only made-up inputs to try
        require_inductive(scene.name, partial(of_episode, episodes[:1]), look_up(episodes.query[0]))
    with counter.times(len(episodes)):
        logits(episodes[:1])
    return Predictor(episodes, logits, 1 if encoder else EPISODES_PER_REPORT, counter.work)


def with_names(head: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    return lambda *inputs: head(*inputs, list(names))


def shuffled_logits(
    head: Callable[..., Any],
    name: str,
    encoder: Encoder | None,
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    random: np.random.RandomState,
) -> Tensor:
    """[queries, ways]. The head may change all that it is given.

    It meets the queries shuffled, since their order would give their classes away.
    """
    order = upload(random.permutation(len(query)), query.device)
    first = [copy.deepcopy(encoder)] if encoder else []
    with seeding_globals(random), torch.enable_grad():
        logits = head(*first, support.clone(), labels.clone(), query[order])
    expected = len(query), int(labels.max()) + 1
    if not isinstance(logits, Tensor | np.ndarray) or tuple(logits.shape) != expected:
        given = list(logits.shape) if hasattr(logits, "shape") else f"a {type(logits).__name__}"
        raise StageError(
            f"The head {name!r} must give logits of shape [queries, ways], here "
            f"{list(expected)}, and gives {given}."
        )
    return torch.as_tensor(logits, device=query.device).detach().double()[order.argsort()]


def require_inductive(name: str, logits: Callable[[Tensor], Tensor], query: Tensor) -> None:
    """The first half of some queries, in order of class, must score alike without the second."""
    half = len(query) // 2
    skewed = torch.cat([query[:half], query[:1].expand_as(query[half:])])
    first = logits(query)[:half]
    gap = (logits(skewed)[:half] - first).abs().max()
    # A GPU need not repeat itself, and a head that trains makes much of that.
    if gap > 1e-4 * first.abs().max() and gap > 10 * (logits(query)[:half] - first).abs().max():
        raise StageError(
            f"In the head {name!r}, a query's logits depend on the other queries. If they are "
            "meant to, write @register.head(transductive=True), or transductive = True in its "
            "class, and tables will mark its rows."
        )
