"""A learner on episodes that it does not learn from: those of validation and of a target."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from fsray.fewshot.data.dataset import Indices
from fsray.fewshot.data.sampling import Episodes, EpisodeSampler
from fsray.fewshot.device import upload
from fsray.fewshot.methods.features import Charge, extract_features
from fsray.fewshot.methods.loops.on_episodes import Domain
from fsray.fewshot.methods.loops.predicting import LookUp
from fsray.fewshot.methods.steps.learner import EpisodeModel


def episode_logits(classify: nn.Module, look_up: LookUp, episodes: Episodes) -> Tensor:
    """[episodes, queries, ways]. `look_up` gives what `classify` reads, for pool positions."""
    with torch.no_grad():
        return torch.stack(
            [
                classify(look_up(support).unflatten(0, (episodes.ways, -1)), look_up(query))
                for support, query in zip(episodes.support, episodes.query, strict=True)
            ]
        )


def prepare(
    learner: EpisodeModel,
    domain: Domain,
    episodes: Episodes,
    size: int,
    charge: Charge = nullcontext,
) -> tuple[nn.Module, LookUp]:
    """What classifies these episodes, and what it reads. A frozen encoder sees each image once."""
    bank, pool = domain.bank, domain.pool.indices
    if learner.eval().reads == "images":
        return learner, lambda positions: bank.centre_crops(pool[positions], size)
    used = np.union1d(episodes.support, episodes.query)
    maps = learner.reads == "maps"
    encoded = extract_features(learner.encoder, bank, pool[used], size, maps, charge)

    def look_up(positions: Indices) -> Tensor:
        return encoded[upload(used.searchsorted(positions), bank.device)]

    return learner.head, look_up


def validate(
    learner: EpisodeModel, domain: Domain, sampler: EpisodeSampler, size: int, epoch: int
) -> float:
    """The mean accuracy over fresh episodes, or NaN if a query's highest logit is not finite."""
    episodes = sampler.draw(domain.pool, "validation episodes", epoch)
    logits = episode_logits(*prepare(learner, domain, episodes, size), episodes)
    if not logits.amax(dim=2).isfinite().all():
        return float("nan")
    return float(episodes.accuracies(logits.argmax(dim=2).cpu().numpy()).mean())
