"""Evaluation by nearest centroid, cosine or logistic regression, on stored features."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from fsray.config.settings import Logistic
from fsray.data.sampling import Episodes, EpisodeSampler
from fsray.methods.convex_heads import centroid_logits, cosine_logits, logistic_logits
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

    def predicting(
        self, job: Job, head: Callable[[Tensor, Tensor], Tensor], unit_length: bool = False
    ) -> Predictor:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        look_up = feature_look_up(F.normalize(features) if unit_length else features)
        episodes, counter = self.sampler.draw(pool), WorkCounter()

        def logits(chunk: Episodes) -> Tensor:
            return head(look_up(chunk.support).unflatten(1, (chunk.ways, -1)), look_up(chunk.query))

        with counter.times(len(episodes)):
            logits(episodes[:1])
        floats = (episodes.support.shape[1] + episodes.query.shape[1]) * features.shape[1]
        # A solver takes many small steps, which more episodes make worth their overhead.
        room = CACHED_FLOATS * (4 if unit_length else 1)
        return Predictor(episodes, logits, episodes_within(job, room, floats), counter.work)


class CentroidEvaluation(ConvexEvaluation):
    metric: Literal["euclidean", "cosine"]

    def predictor(self, job: Job) -> Predictor:
        return self.predicting(job, cosine_logits if self.metric == "cosine" else centroid_logits)


class LogisticEvaluation(ConvexEvaluation):
    logistic: Logistic

    def predictor(self, job: Job) -> Predictor:
        return self.predicting(job, partial(logistic_logits, c=self.logistic.c), unit_length=True)
