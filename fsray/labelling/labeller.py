"""A head on all the labelled images: how well it does on them, and what it says of others."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from fsray.data.all_classes import FOLDS, UnevenEpisodes, folds
from fsray.data.bank import ImageBank
from fsray.data.dataset import Indices
from fsray.data.sampling import PADDING, EpisodePool, Episodes
from fsray.data.scoring import episode_scores
from fsray.labelling.new_images import Decoded
from fsray.methods.choice import Choice
from fsray.methods.features import extract_features
from fsray.methods.loops.predicting import FeatureScene, ImageScene, Scene, all_logits
from fsray.models.encoder import Encoder, at_length
from fsray.stages.encoding import require_finite
from fsray.stages.evaluate import Evaluation
from fsray.stages.job import Job
from fsray.streams import stream

# The new images that share one fit of the head. Features are small, and images are not.
_QUERIES_OF_FEATURES, QUERIES_OF_OTHER_HEADS = 8192, 1024
_LOG_SCALE_REACH = 6


@dataclass(frozen=True)
class Label:
    path: str
    label: str
    confidence: float


class Labeller:
    def __init__(
        self, stage: Evaluation, job: Job, encoder: Encoder, image_size: int, classes: list[str]
    ) -> None:
        self._stage, self._encoder, self._size, self._classes = stage, encoder, image_size, classes
        self._scene, self._pool = stage.scene(job, self._whole)
        self.head: Choice[Any] = stage.best_heads(self._scene, self._pool)[0]
        self._scale = 1.0
        self.scores = self._cross_validate()

    def _whole(self, pool: EpisodePool) -> Episodes:
        random = stream(self._stage.sampler.seed, "all the labels")
        self._members = [random.permutation(each) for each in pool.members(1).values()]
        return self._asking(np.zeros(1, np.int64))

    def _asking(self, query: Indices) -> Episodes:
        nothing = [query[:0]] * (len(self._members) - 1)
        return UnevenEpisodes.of([(self._members, [query, *nothing])])

    def _cross_validate(self) -> dict[str, float]:
        """Also finds the scale of the logits that makes their confidences truest."""
        stage, pool = self._stage, self._pool
        classes = list(pool.members(1).values())
        if not (splits := folds(classes, pool.groups, FOLDS, stream(stage.sampler.seed, "folds"))):
            return {}
        scene = replace(self._scene, episodes=(episodes := UnevenEpisodes.of(splits)))
        logits = all_logits(stage.predictor_on(scene, pool))
        predictions = logits.argmax(dim=2).numpy()
        scores = episode_scores(episodes, predictions, np.ones(predictions.shape))
        if stage.candidates:  # each fold chose its own settings, and so its own scale
            logits = all_logits(stage.fit(self.head, scene))
        require_finite([logits], f"The logits of the {self.head}", "Try another --method.")
        truth = torch.from_numpy(episodes.query_labels)
        self._scale = _truest_scale(logits[truth != PADDING].double(), truth[truth != PADDING])
        means = {name: float(scores[name].mean()) for name in ("balanced_accuracy", "macro_f1")}
        return {"accuracy": float(episodes.accuracies(predictions).mean()), **means}

    def labels(self, parts: Iterable[Decoded], advance: Callable[[int], None]) -> Iterator[Label]:
        """`advance` is told how many more images have been encoded."""
        is_light = isinstance(self._scene, FeatureScene) and not self.head.step.is_transductive
        most = _QUERIES_OF_FEATURES if is_light else QUERIES_OF_OTHER_HEADS
        paths, held = list[str](), list[Tensor]()
        for part in parts:
            paths += part.paths
            held += [self._encoded(part)] if part.paths else []
            advance(len(part.paths) + len(part.problems))
            while len(paths) >= most:
                first, rest = torch.cat(held).split([most, len(paths) - most])
                yield from self._of_group(paths[:most], first)
                paths, held = paths[most:], [rest]
        if paths:
            yield from self._of_group(paths, torch.cat(held))

    def _encoded(self, part: Decoded) -> Tensor:
        """Features, or for a head that reads images their pixels."""
        if isinstance(self._scene, ImageScene):
            return torch.from_numpy(part.pixels)
        count = len(part.paths)
        bank = ImageBank(
            part.pixels, np.zeros(count, int), np.ones((count, 2), int), self._scene.device
        )
        features = extract_features(self._encoder, bank, np.arange(count), self._size)
        return at_length(features, self._stage.feature_length)

    def _of_group(self, paths: list[str], encoded: Tensor) -> Iterator[Label]:
        new = len(self._pool.indices) + np.arange(len(paths))
        scene = replace(_with_more(self._scene, encoded), episodes=self._asking(new))
        logits = all_logits(self._stage.fit(self.head, scene))[0].double()
        require_finite([logits], f"The logits of the {self.head}", "Try another --method.")
        confidences, ways = (self._scale * logits).softmax(dim=1).max(dim=1)
        for path, way, confidence in zip(paths, ways.tolist(), confidences.tolist(), strict=True):
            yield Label(path, self._classes[way], round(confidence, 6))


def _with_more(scene: Scene, encoded: Tensor) -> Scene:
    """With new images after those of its pool, which is the whole of its data set."""
    if isinstance(scene, FeatureScene):
        return replace(scene, features=torch.cat([scene.features, encoded]))
    assert isinstance(scene, ImageScene)
    bank, count = scene.bank, len(scene.bank) + len(encoded)
    own = bank.pixels.cpu().numpy() if isinstance(bank.pixels, Tensor) else bank.pixels
    pixels, labels = np.concatenate([own, encoded.numpy()]), np.resize(bank.labels, count)
    more = ImageBank(pixels, labels, np.resize(bank.native_sizes, (count, 2)), bank.device)
    return replace(scene, bank=more, pool=EpisodePool.of(labels, None, "all"))


def _truest_scale(logits: Tensor, truth: Tensor) -> float:
    """Temperature scaling (Guo et al., 2017), against targets smoothed as Platt's are.

    Without the smoothing, a few labels that are all got right would make every answer certain.
    """
    spread = float((logits - logits.mean(dim=1, keepdim=True)).std()) or 1.0
    smoothing = logits.shape[1] / (len(truth) + logits.shape[1])

    def loss(log_scale: float) -> float:
        scaled = logits * np.exp(log_scale) / spread
        return F.cross_entropy(scaled, truth, label_smoothing=smoothing).item()

    bounds = -_LOG_SCALE_REACH, _LOG_SCALE_REACH
    return float(np.exp(minimize_scalar(loss, bounds=bounds, method="bounded").x)) / spread
