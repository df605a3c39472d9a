"""From a cell's predictions to its scores: in percent, and for each episode in order of number."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsray.data.dataset import Indices
from fsray.data.sampling import PADDING, EpisodePool, Episodes

Floats = NDArray[np.float64]

RECALL = "recall:"  # and a class
MOST_RECALLED_CLASSES = 200
_CONFIDENCE_BINS = 15
_MISTAKES, _IMAGES_OF_A_MISTAKE = 6, 5


def episode_scores(
    episodes: Episodes, predictions: Indices, confidences: Floats
) -> dict[str, Floats]:
    """From two arrays [episodes, queries]. Each score is as scikit-learn defines it."""
    truth = np.broadcast_to(episodes.query_labels, predictions.shape)
    asked, said, right = _counts(episodes, predictions)
    with np.errstate(invalid="ignore"):
        scores = {
            "balanced_accuracy": np.nanmean(right / asked, axis=1),
            "macro_f1": np.nanmean(2 * right / (asked + said), axis=1),
            "calibration_error": _calibration(predictions == truth, confidences, truth != PADDING),
        }
    return {name: 100 * each[np.argsort(episodes.numbers)] for name, each in scores.items()}


def class_recalls(episodes: Episodes, predictions: Indices, pool: EpisodePool) -> dict[str, Floats]:
    """Of episodes that all have the same classes. NaN where a class has no query."""
    asked, _, right = _counts(episodes, predictions)
    with np.errstate(invalid="ignore"):
        recalls = 100 * (right / asked)[np.argsort(episodes.numbers)]
    labels = _labels_of_ways(episodes, pool) if episodes.ways <= MOST_RECALLED_CLASSES else []
    return {f"{RECALL}{label}": recalls[:, way] for way, label in enumerate(labels)}


def confusion_facts(episodes: Episodes, predictions: Indices, pool: EpisodePool) -> dict[str, Any]:
    """Of episodes that all have the same classes, by the data set's labels.

    `confusion` has a class, what it was taken for and how often. `mistakes` has the pairs that take
    the largest share of their class, each with the images that it happened to most.
    """
    labels, is_asked = _labels_of_ways(episodes, pool), episodes.query_labels != PADDING
    truth, said = (
        np.take(labels, e[is_asked]).tolist() for e in (episodes.query_labels, predictions)
    )
    images: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for *pair, image in zip(
        truth, said, pool.indices[episodes.query[is_asked]].tolist(), strict=True
    ):
        images[pair[0], pair[1]][image] += 1
    totals = Counter(truth)
    wrong = sorted(
        (e for e in images if e[0] != e[1]), key=lambda e: -images[e].total() / totals[e[0]]
    )
    return {
        "confusion": [[*pair, images[pair].total()] for pair in sorted(images)],
        "mistakes": [
            [*pair, [image for image, _ in images[pair].most_common(_IMAGES_OF_A_MISTAKE)]]
            for pair in wrong[:_MISTAKES]
        ],
    }


def _labels_of_ways(episodes: Episodes, pool: EpisodePool) -> list[int]:
    labels: list[int] = pool.labels[episodes.support[0].reshape(episodes.ways, -1)[:, 0]].tolist()
    return labels


def _counts(episodes: Episodes, predictions: Indices) -> tuple[Indices, Indices, Indices]:
    """[episodes, ways]: each class's queries, its predictions, and those of them that are right."""
    truth = np.broadcast_to(episodes.query_labels, predictions.shape)
    starts, is_asked = np.arange(len(truth))[:, None] * episodes.ways, truth != PADDING

    def count(classes: Indices, chosen: NDArray[np.bool_]) -> Indices:
        counts = np.bincount((starts + classes)[chosen], minlength=len(truth) * episodes.ways)
        return counts.reshape(-1, episodes.ways)

    return count(truth, is_asked), count(predictions, is_asked), count(truth, truth == predictions)


def _calibration(
    is_right: NDArray[np.bool_], confidences: Floats, is_asked: NDArray[np.bool_]
) -> Floats:
    """Each episode's part of the expected calibration error of all the queries together.

    Their mean is that error. Taken within single episodes it would be mostly noise.
    """
    bins = np.minimum(confidences * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(np.int64)
    gaps = (confidences - is_right) * is_asked
    signs = np.sign(np.bincount(bins.ravel(), gaps.ravel(), _CONFIDENCE_BINS))
    parts: Floats = (signs[bins] * gaps).sum(axis=1) / is_asked.sum(axis=1).mean()
    return parts
