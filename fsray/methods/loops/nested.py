"""A head's settings, chosen in each episode by cross-validation within its support set."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fsray.data.all_classes import Split, UnevenEpisodes, folds
from fsray.data.dataset import Indices
from fsray.data.sampling import Episodes
from fsray.data.scoring import Floats, episode_scores
from fsray.errors import OutOfMemoryError, StageError
from fsray.methods.loops.predicting import Predictor, all_logits
from fsray.store.manifest import Work
from fsray.streams import stream

INNER_FOLDS = 3
_FIRST_INNER_NUMBER = 10**7  # so that their random draws are not an outer episode's

Candidate = Callable[[Episodes], Predictor]  # the head with one choice of settings


def best_candidates(
    candidates: Sequence[Candidate], episodes: Episodes, groups: Indices | None, seed: int
) -> tuple[Indices, Work]:
    """For each episode, the one with the best balanced accuracy. No query is looked at.

    The first wins a tie, and is taken where the support set is too small to divide.
    """
    splits: list[Split] = []
    owners, numbers = [], []
    for place, number in enumerate(episodes.numbers.tolist()):
        classes = [np.unique(each) for each in episodes.support[place].reshape(episodes.ways, -1)]
        own = folds(classes, groups, INNER_FOLDS, stream(seed, "inner folds", number))
        splits += own
        owners += [place] * len(own)
        numbers += [_FIRST_INNER_NUMBER + INNER_FOLDS * number + fold for fold in range(len(own))]
    totals, work = np.zeros((len(candidates), len(episodes))), Work()
    if splits:
        inner = UnevenEpisodes.of(splits, np.array(numbers))
        for total, candidate in zip(totals, candidates, strict=True):
            scores, spent = _tried(candidate, inner)
            np.add.at(total, owners, scores)
            work += spent
    return totals.round(9).argmax(axis=0), work


def each_with_its_best(
    candidates: Sequence[Candidate], episodes: Episodes, best: Indices, work: Work
) -> Predictor:
    chosen = {
        at: candidates[at](episodes[np.flatnonzero(best == at)])
        for at in dict.fromkeys(best.tolist())
    }
    best_of = dict(zip(episodes.numbers.tolist(), best.tolist(), strict=True))

    def logits(chunk: Episodes) -> Tensor:
        own = np.array([best_of[number] for number in chunk.numbers.tolist()])
        places = {at: np.flatnonzero(own == at) for at in np.unique(own).tolist()}
        parts = [chosen[at].logits(chunk[each]).double() for at, each in places.items()]
        return torch.cat(parts)[np.argsort(own, kind="stable").argsort().tolist()]

    size = min(each.chunk_size for each in chosen.values())
    return Predictor(episodes, logits, size, sum((each.work for each in chosen.values()), work))


def _tried(candidate: Candidate, inner: Episodes) -> tuple[Floats, Work]:
    """Settings with which the head diverges lose."""
    try:
        predictor = candidate(inner)
        logits = all_logits(predictor)
    except OutOfMemoryError:
        raise
    except StageError:
        return np.full(len(inner), -np.inf), Work()
    predictions = logits.argmax(dim=2).numpy()
    scores = episode_scores(inner, predictions, np.ones(predictions.shape))["balanced_accuracy"]
    return np.where(logits.isfinite().flatten(1).all(dim=1), scores, -np.inf), predictor.work
