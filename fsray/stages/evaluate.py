"""Few-shot evaluation: the last stage of every cell."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fsray.config.settings import FineAffine, Head, Pool, Precision
from fsray.data.dataset import Indices
from fsray.data.sampling import EpisodePool, Episodes, EpisodeSampler
from fsray.methods.features import images_per_pass
from fsray.methods.fine_affine import fine_affine_logits
from fsray.methods.linear_head import HeadDraws, head_flops, linear_head_logits
from fsray.models.norms import norm_layers
from fsray.stages.encoding import EncoderStage, require_finite
from fsray.stages.features import load_features
from fsray.stages.flops import count_work
from fsray.stages.job import Job
from fsray.stages.stage import Outcome, Stage
from fsray.store.episodes import write_accuracies
from fsray.store.manifest import Work

# The most that a chunk of episodes holds in features or images, by type of device.
_CHUNK_FLOATS = {"cpu": 2**25, "cuda": 2**28}


class Evaluation(Stage):
    """Gives the accuracy of each episode."""

    kind = "evaluate"

    sampler: EpisodeSampler
    head: Head
    precision: Precision

    @property
    def support_passes(self) -> int:
        sampler = self.sampler
        return sampler.episodes * sampler.ways * sampler.shots * self.head.epochs

    def score(
        self,
        job: Job,
        episodes: Episodes,
        d: int,
        chunk_size: int,
        predict: Callable[[Episodes, Tensor, HeadDraws], Tensor],
    ) -> None:
        """Run `predict(chunk, support labels, draws)` over the episodes; store the accuracies."""
        labels = torch.from_numpy(episodes.support_labels).to(job.device)
        resumed = job.resume()
        predictions = [resumed[0]["predictions"]] if resumed else []
        for chunk in episodes[sum(map(len, predictions)) :].chunks(chunk_size):
            with job.timed():
                draws = HeadDraws.of(chunk, d, self.head.epochs, self.sampler.seed, job.device)
                logits = predict(chunk, labels, draws)
            require_finite([logits], "The query logits")
            predictions.append(logits.argmax(dim=2).cpu())
            job.checkpoint(lambda: {"predictions": torch.cat(predictions)}, {})
            job.progress((int(chunk.numbers[-1]) + 1) / len(episodes))
        correct = torch.cat(predictions).numpy() == episodes.query_labels
        write_accuracies(job.folder, 100 * correct.mean(axis=1))


class LinearHeadEvaluation(Evaluation):
    uses = ("sampling", "linear_head")

    def effort(self, images: int) -> float:
        return self.support_passes / 500

    def run(self, job: Job) -> Outcome:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        episodes, d = self.sampler.draw(pool), features.shape[1]

        def predict(chunk: Episodes, labels: Tensor, draws: HeadDraws) -> Tensor:
            support, query = (
                features[torch.from_numpy(positions).to(job.device)]
                for positions in (chunk.support, chunk.query)
            )
            return linear_head_logits(support, labels, query, draws, self.head)

        support, queries = episodes.support.shape[1], episodes.query.shape[1]
        floats = (support + queries) * d + support * (support + self.head.epochs)
        self.score(job, episodes, d, _CHUNK_FLOATS[job.device.type] // floats, predict)
        work = Work(flops=head_flops(episodes, d, self.head.epochs))
        return Outcome(work, {"episodes_digest": episodes.digest})


class FineAffineEvaluation(Evaluation, EncoderStage):
    uses = ("encoder", "sampling", "linear_head", "fine_affine")

    pool: Pool
    fine_affine: FineAffine

    def effort(self, images: int) -> float:
        return 2 * self.support_passes

    def run(self, job: Job) -> Outcome:
        bank, encoder = self.open_images(job), self.load_encoder(job)
        pool = EpisodePool.of(bank.labels, bank.groups, self.pool)
        episodes, d = self.sampler.draw(pool), encoder.feature_size(self.image_size)

        def images(positions: Indices) -> Tensor:
            crops = bank.centre_crops(pool.indices[positions.ravel()], self.image_size)
            return torch.unflatten(crops, 0, positions.shape)

        def predict(chunk: Episodes, labels: Tensor, draws: HeadDraws) -> Tensor:
            support, query = images(chunk.support), images(chunk.query)
            return fine_affine_logits(
                encoder, support, labels, query, draws, self.head, self.fine_affine
            )

        floats = (episodes.support.shape[1] + episodes.query.shape[1]) * math.prod(
            bank.pixels.shape[1:]
        )
        chunk_size = min(
            images_per_pass(self.image_size, job.device) // self.head.batch_size,
            _CHUNK_FLOATS[job.device.type] // floats,
        )
        self.score(job, episodes, d, chunk_size, predict)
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
        return Outcome(work, {"episodes_digest": episodes.digest})


def _affines(network: nn.Module) -> Iterator[nn.Parameter]:
    for layer in norm_layers(network).values():
        yield from layer.parameters()
