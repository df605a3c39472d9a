"""Evaluation with a classifier that is fitted to each episode."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from fsray.config.settings import AdamHead, FineAffine, Finetune, Head, Pool
from fsray.data.sampling import EpisodePool, Episodes, EpisodeSampler
from fsray.data.variable_episodes import VariableSampler
from fsray.host.device import upload
from fsray.methods import adam_head
from fsray.methods.features import images_per_pass
from fsray.methods.fine_affine import can_share_passes, fine_affine_logits
from fsray.methods.finetune import tuned_logits
from fsray.methods.learners.learner import LookUp
from fsray.methods.linear_head import HeadDraws, fit_heads, head_flops, head_logits
from fsray.models.encoder import Encoder
from fsray.models.norms import affines
from fsray.stages.encoding import EncoderStage
from fsray.stages.evaluation import (
    CACHED_FLOATS,
    CHUNK_FLOATS,
    Evaluation,
    Predictor,
    episodes_within,
    feature_look_up,
    image_look_up,
)
from fsray.stages.features import load_features
from fsray.stages.flops import count_work
from fsray.stages.job import Job
from fsray.store.manifest import Work
from fsray.streams import seeding_globals, stream


class SgdEvaluation(Evaluation):
    sampler: EpisodeSampler
    head: Head

    @property
    def support_passes(self) -> int:
        sampler = self.sampler
        return sampler.episodes * sampler.ways * sampler.shots * self.head.epochs

    def inputs(
        self, chunk: Episodes, look_up: LookUp, d: int, device: torch.device
    ) -> tuple[Tensor, Tensor, HeadDraws]:
        """The support set, its labels and the heads' random draws."""
        draws = HeadDraws.of(chunk, d, self.head.epochs, self.sampler.seed, device)
        return look_up(chunk.support), upload(chunk.support_labels, device), draws


class LinearHeadEvaluation(SgdEvaluation):
    uses = ("sampling", "linear_head")

    def effort(self, images: int) -> float:
        return self.support_passes / 500

    def predictor(self, job: Job) -> Predictor:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        episodes, d, look_up = self.sampler.draw(pool), features.shape[1], feature_look_up(features)
        support, queries = episodes.support.shape[1], episodes.query.shape[1]
        queried_together = episodes_within(job, CACHED_FLOATS, queries * d)

        def logits(chunk: Episodes) -> Tensor:
            heads = fit_heads(*self.inputs(chunk, look_up, d, job.device), self.head)
            parts = zip(heads.split(queried_together), chunk.chunks(queried_together), strict=True)
            return torch.cat([head_logits(own, look_up(part.query)) for own, part in parts])

        floats = support * (d + support + 2 * self.head.epochs) + 2 * d * episodes.ways
        work = Work(flops=head_flops(episodes, d, self.head.epochs))
        return Predictor(episodes, logits, episodes_within(job, CHUNK_FLOATS, floats), work)


class TuningEvaluation(SgdEvaluation, EncoderStage):
    """Some of the encoder's parameters are fitted with each episode's head."""

    pool: Pool

    @property
    @abstractmethod
    def tuning(self) -> FineAffine: ...

    @abstractmethod
    def learned(self, network: nn.Module) -> Iterator[nn.Parameter]: ...

    def shares_passes(self, encoder: Encoder) -> bool:
        return False

    def effort(self, images: int) -> float:
        return 2 * self.support_passes

    def predictor(self, job: Job) -> Predictor:
        bank, encoder = self.open_images(job), self.load_encoder(job)
        pool = EpisodePool.of(bank.labels, bank.groups, self.pool)
        episodes, d = self.sampler.draw(pool), encoder.feature_size(self.image_size)
        look_up, is_shared = image_look_up(bank, pool, self.image_size), self.shares_passes(encoder)
        fit = fine_affine_logits if is_shared else partial(tuned_logits, learned=self.learned)

        def together(chunk: Episodes) -> Tensor:
            support, labels, draws = self.inputs(chunk, look_up, d, job.device)
            with seeding_globals(stream(self.sampler.seed, "tuning", int(chunk.numbers[0]))):
                query = look_up(chunk.query)
                return fit(encoder, support, labels, query, draws, self.head, self.tuning)

        def logits(chunk: Episodes) -> Tensor:
            return torch.cat(list(map(together, [chunk] if is_shared else chunk.chunks(1))))

        images = episodes.support.shape[1] + episodes.query.shape[1]
        chunk_size = min(
            images_per_pass(self.image_size, bank) // self.head.batch_size,
            episodes_within(job, CHUNK_FLOATS, images * 3 * self.image_size**2),
        )
        work = count_work(
            encoder,
            self.image_size,
            forward_only=episodes.query.size,
            trained=self.support_passes,
            learned=self.learned,
            # The head also passes a gradient back to the features.
            head_flops=head_flops(episodes, d, self.head.epochs)
            + 2 * d * episodes.ways * self.support_passes,
        )
        return Predictor(episodes, logits, chunk_size if is_shared else 1, work)


class FineAffineEvaluation(TuningEvaluation):
    uses = ("encoder", "sampling", "linear_head", "fine_affine")

    fine_affine: FineAffine

    @property
    def tuning(self) -> FineAffine:
        return self.fine_affine

    def learned(self, network: nn.Module) -> Iterator[nn.Parameter]:
        return affines(network)

    def shares_passes(self, encoder: Encoder) -> bool:
        return can_share_passes(encoder)


class FinetuneEvaluation(TuningEvaluation):
    uses = ("encoder", "sampling", "linear_head", "finetune")

    finetune: Finetune

    @property
    def tuning(self) -> FineAffine:
        return self.finetune

    def learned(self, network: nn.Module) -> Iterator[nn.Parameter]:
        return network.parameters()


class AdamHeadEvaluation(Evaluation):
    uses = ("sampling", "variable_episodes", "adam_head")

    sampler: EpisodeSampler | VariableSampler
    adam_head: AdamHead

    def effort(self, images: int) -> float:
        return self.sampler.episodes * self.adam_head.steps / 10

    def predictor(self, job: Job) -> Predictor:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        episodes, d, look_up = self.sampler.draw(pool), features.shape[1], feature_look_up(features)

        def logits(chunk: Episodes) -> Tensor:
            labels = upload(adam_head.labels_by_episode(chunk), job.device)
            initial = adam_head.initial_weights(chunk, d, self.sampler.seed)
            support, query = look_up(chunk.support), look_up(chunk.query)
            return adam_head.adam_head_logits(support, labels, query, initial, self.adam_head)

        chunk_size = episodes_within(job, CACHED_FLOATS, episodes.support.shape[1] * d)
        work = Work(flops=adam_head.adam_head_flops(episodes, d, self.adam_head.steps))
        return Predictor(episodes, logits, chunk_size, work)
