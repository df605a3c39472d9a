"""Evaluation with a classifier that is fitted to each episode."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fsray.config.settings import AdamHead, FineAffine, Head, Pool
from fsray.data.dataset import Indices
from fsray.data.sampling import EpisodePool, Episodes, EpisodeSampler
from fsray.data.variable_episodes import VariableSampler
from fsray.device import spare_bytes, upload
from fsray.methods import adam_head
from fsray.methods.features import images_per_pass
from fsray.methods.fine_affine import fine_affine_logits
from fsray.methods.learners.learner import LookUp
from fsray.methods.linear_head import HeadDraws, fit_heads, head_flops, head_logits
from fsray.models.norms import norm_layers
from fsray.stages.encoding import EncoderStage
from fsray.stages.evaluation import Evaluation, Predictor, feature_look_up
from fsray.stages.features import load_features
from fsray.stages.flops import count_work
from fsray.stages.job import Job
from fsray.store.manifest import Work

# The most that a chunk of episodes holds in features or images on a CPU.
_CHUNK_FLOATS = 2**25
# The same, where it should stay in the cache: Adam passes over all of a chunk at each step.
_CACHED_FLOATS = 2**20
_GPU_BYTES_PER_FLOAT = 16  # with room for the copies that are made along the way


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
        queried_together = _episodes_within(job, _CACHED_FLOATS, queries * d)

        def logits(chunk: Episodes) -> Tensor:
            heads = fit_heads(*self.inputs(chunk, look_up, d, job.device), self.head)
            parts = zip(heads.split(queried_together), chunk.chunks(queried_together), strict=True)
            return torch.cat([head_logits(own, look_up(part.query)) for own, part in parts])

        floats = support * (d + support + 2 * self.head.epochs) + 2 * d * episodes.ways
        work = Work(flops=head_flops(episodes, d, self.head.epochs))
        return Predictor(episodes, logits, _episodes_within(job, _CHUNK_FLOATS, floats), work)


class FineAffineEvaluation(SgdEvaluation, EncoderStage):
    uses = ("encoder", "sampling", "linear_head", "fine_affine")

    pool: Pool
    fine_affine: FineAffine

    def effort(self, images: int) -> float:
        return 2 * self.support_passes

    def predictor(self, job: Job) -> Predictor:
        bank, encoder = self.open_images(job), self.load_encoder(job)
        pool = EpisodePool.of(bank.labels, bank.groups, self.pool)
        episodes, d = self.sampler.draw(pool), encoder.feature_size(self.image_size)

        def look_up(positions: Indices) -> Tensor:
            crops = bank.centre_crops(pool.indices[positions.ravel()], self.image_size)
            return torch.unflatten(crops, 0, positions.shape)

        def logits(chunk: Episodes) -> Tensor:
            support, labels, draws = self.inputs(chunk, look_up, d, job.device)
            query, settings = look_up(chunk.query), self.fine_affine
            return fine_affine_logits(encoder, support, labels, query, draws, self.head, settings)

        images = episodes.support.shape[1] + episodes.query.shape[1]
        chunk_size = min(
            images_per_pass(self.image_size, bank) // self.head.batch_size,
            _episodes_within(job, _CHUNK_FLOATS, images * 3 * self.image_size**2),
        )
        work = count_work(
            encoder,
            self.image_size,
            forward_only=episodes.query.size,
            trained=self.support_passes,
            learned=_affines,
            # The head also passes a gradient back to the features.
            head_flops=head_flops(episodes, d, self.head.epochs)
            + 2 * d * episodes.ways * self.support_passes,
        )
        return Predictor(episodes, logits, chunk_size, work)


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

        chunk_size = _episodes_within(job, _CACHED_FLOATS, episodes.support.shape[1] * d)
        work = Work(flops=adam_head.adam_head_flops(episodes, d, self.adam_head.steps))
        return Predictor(episodes, logits, chunk_size, work)


def _episodes_within(job: Job, floats_on_a_cpu: int, floats_per_episode: int) -> int:
    """On a GPU, as many as the trial's share of the free memory holds."""
    floats = floats_on_a_cpu
    if job.device.type == "cuda":
        floats = spare_bytes(job.device, job.sharing) // _GPU_BYTES_PER_FLOAT
    return max(floats // floats_per_episode, 1)


def _affines(network: nn.Module) -> Iterator[nn.Parameter]:
    for layer in norm_layers(network).values():
        yield from layer.parameters()
