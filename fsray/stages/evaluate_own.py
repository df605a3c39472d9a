"""Evaluation with a user's own method, an episode at a time."""

from functools import partial

import torch
from torch import Tensor

from fsray.config.settings import Pool
from fsray.data.sampling import EpisodePool, Episodes, EpisodeSampler
from fsray.host.device import upload
from fsray.methods.learners.learner import LookUp
from fsray.methods.own import own_logits, require_inductive
from fsray.models.encoder import Encoder
from fsray.parts.registry import Part
from fsray.stages.encoding import EncoderStage
from fsray.stages.evaluation import Evaluation, Predictor, feature_look_up, image_look_up
from fsray.stages.features import load_features
from fsray.stages.flops import WorkCounter
from fsray.stages.job import Job
from fsray.streams import stream

_EPISODES_PER_REPORT = 10


class OwnEvaluation(Evaluation):
    sampler: EpisodeSampler
    own_method: Part
    declared_transductive: bool

    @property
    def is_transductive(self) -> bool:
        return self.declared_transductive

    def predicting(
        self, job: Job, pool: EpisodePool, look_up: LookUp, encoder: Encoder | None = None
    ) -> Predictor:
        episodes, counter = self.sampler.draw(pool), WorkCounter(encoder)
        labels = upload(episodes.support_labels, job.device)

        def of_episode(episode: Episodes, query: Tensor) -> Tensor:
            random = stream(self.sampler.seed, "own method", int(episode.numbers[0]))
            support = look_up(episode.support[0])
            return own_logits(self.own_method, encoder, support, labels, query, random)

        def logits(chunk: Episodes) -> Tensor:
            return torch.stack([of_episode(e, look_up(e.query[0])) for e in chunk.chunks(1)])

        if not self.is_transductive:  # planning had only made-up inputs to try
            first = partial(of_episode, episodes[:1])
            require_inductive(self.own_method.name, first, look_up(episodes.query[0]))
        with counter.times(len(episodes)):
            logits(episodes[:1])
        return Predictor(episodes, logits, 1 if encoder else _EPISODES_PER_REPORT, counter.work)


class OwnFeatureEvaluation(OwnEvaluation):
    uses = ("sampling", "own_method")

    def effort(self, images: int) -> float:
        return 20 * self.sampler.episodes

    def predictor(self, job: Job) -> Predictor:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        return self.predicting(job, pool, feature_look_up(features))


class OwnImageEvaluation(OwnEvaluation, EncoderStage):
    uses = ("encoder", "sampling", "own_method")

    pool: Pool

    def effort(self, images: int) -> float:
        sampler = self.sampler
        return sampler.episodes * sampler.ways * (30 * sampler.shots + sampler.queries)

    def predictor(self, job: Job) -> Predictor:
        bank, encoder = self.open_images(job), self.load_encoder(job)
        pool = EpisodePool.of(bank.labels, bank.groups, self.pool)
        return self.predicting(job, pool, image_look_up(bank, pool, self.image_size), encoder)
