"""Evaluation by nearest centroid, cosine or logistic regression, on stored features."""

from collections.abc import Callable
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from fsray.config.settings import Logistic
from fsray.data.sampling import Episodes, EpisodeSampler
from fsray.host.device import upload
from fsray.methods.convex_heads import centroid_logits, class_means, cosine_logits, logistic_logits
from fsray.stages.evaluation import (
    CACHED_FLOATS,
    Evaluation,
    Predictor,
    episodes_within,
    feature_look_up,
)
from fsray.stages.features import load_features
from fsray.stages.flops import WorkCounter
from fsray.stages.job import Job


class ConvexEvaluation(Evaluation):
    uses = ("sampling", "convex_heads")

    sampler: EpisodeSampler

    def effort(self, images: int) -> float:
        return self.sampler.episodes * self.sampler.shots / 10


class CentroidEvaluation(ConvexEvaluation):
    metric: Literal["euclidean", "cosine"]

    def predictor(self, job: Job) -> Predictor:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        episodes, look_up = self.sampler.draw(pool), feature_look_up(features)
        head = cosine_logits if self.metric == "cosine" else centroid_logits

        def logits(chunk: Episodes) -> Tensor:
            support = upload(chunk.support.reshape(len(chunk), chunk.ways, -1), job.device)
            return head(class_means(features, support), look_up(chunk.query))

        floats = episodes.query.shape[1] * features.shape[1]
        return _predictor(episodes, logits, episodes_within(job, 2 * CACHED_FLOATS, floats))


class LogisticEvaluation(ConvexEvaluation):
    logistic: Logistic

    def predictor(self, job: Job) -> Predictor:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        episodes, look_up = self.sampler.draw(pool), feature_look_up(F.normalize(features))

        def logits(chunk: Episodes) -> Tensor:
            support = look_up(chunk.support).unflatten(1, (chunk.ways, -1))
            return logistic_logits(support, look_up(chunk.query), self.logistic.c)

        floats = (episodes.support.shape[1] + episodes.query.shape[1]) * features.shape[1]
        # A solver takes many small steps, which more episodes make worth their overhead.
        return _predictor(episodes, logits, episodes_within(job, 4 * CACHED_FLOATS, floats))


def _predictor(
    episodes: Episodes, logits: Callable[[Episodes], Tensor], chunk_size: int
) -> Predictor:
    counter = WorkCounter()
    with counter.times(len(episodes)):
        logits(episodes[:1])
    return Predictor(episodes, logits, chunk_size, counter.work)
