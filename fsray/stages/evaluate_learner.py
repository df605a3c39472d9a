"""Evaluation of a method that was trained on episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pydantic import SerializeAsAny
from safetensors.torch import load_file
from torch import nn

from fsray.config.settings import Pool
from fsray.data.sampling import Episodes, EpisodeSampler
from fsray.methods.episodic import Domain, prepare
from fsray.methods.learners.learner import Design, LookUp, episode_logits
from fsray.stages.encoding import EncoderStage
from fsray.stages.episodic import HEAD_FILE
from fsray.stages.evaluation import Evaluation, Predictor, feature_look_up
from fsray.stages.features import load_features
from fsray.stages.flops import WorkCounter
from fsray.stages.job import Job

_EPISODES_PER_REPORT = 10


class LearnerEvaluation(Evaluation):
    """The parent `head` has the trained head. Without it, this is the untrained control."""

    sampler: EpisodeSampler
    design: SerializeAsAny[Design]

    @property
    def is_transductive(self) -> bool:
        return bool(getattr(self.design, "transductive", False))

    def load_head(self, head: nn.Module, job: Job) -> None:
        if "head" in job.inputs:
            head.load_state_dict(load_file(job.inputs["head"].folder / HEAD_FILE))

    def predicting(
        self, classify: nn.Module, look_up: LookUp, episodes: Episodes, counter: WorkCounter
    ) -> Predictor:
        logits = partial(episode_logits, classify.eval(), look_up)
        with counter.times(len(episodes)):
            logits(episodes[:1])
        return Predictor(episodes, logits, _EPISODES_PER_REPORT, counter.work)


class MetricEvaluation(LearnerEvaluation):
    uses = ("sampling", "learners")

    def effort(self, images: int) -> float:
        return 20 * self.sampler.episodes

    def predictor(self, job: Job) -> Predictor:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        head = self.design.initial_head(features.shape[1:], self.sampler.seed).to(job.device)
        self.load_head(head, job)
        return self.predicting(
            head, feature_look_up(features), self.sampler.draw(pool), WorkCounter()
        )


class ImageEvaluation(LearnerEvaluation, EncoderStage):
    """For MAML, which changes its encoder, and RelationNet, whose maps are too large to store."""

    uses = ("encoder", "sampling", "features", "learners")

    pool: Pool

    def effort(self, images: int) -> float:
        sampler = self.sampler
        passes = 16 * sampler.shots + sampler.queries if self.design.reads == "images" else 10
        return sampler.episodes * sampler.ways * passes

    def predictor(self, job: Job) -> Predictor:
        domain = Domain.of(self.open_images(job), self.pool)
        learner = self.design.learner(self.load_encoder(job), self.image_size, self.sampler.seed)
        self.load_head(learner.head, job)
        episodes, counter = self.sampler.draw(domain.pool), WorkCounter(learner.encoder)

        @contextmanager
        def charge() -> Iterator[None]:
            with counter.times(1), job.timed():
                yield

        classify, look_up = prepare(learner, domain, episodes, self.image_size, charge)
        return self.predicting(classify, look_up, episodes, counter)
