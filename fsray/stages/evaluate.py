"""A head on a cell's episodes: the last stage of every cell."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from fsray.config.settings import FeatureLength, Pool, Precision, added
from fsray.data.sampling import EpisodePool, EpisodeSampler
from fsray.data.variable_episodes import VariableSampler
from fsray.methods.chunks import in_chunks, needing_memory_for
from fsray.methods.loops.predicting import FeatureScene, ImageScene, Predictor
from fsray.methods.prompts import ClassNames, Wording
from fsray.methods.steps.head import Head
from fsray.models.encoder import at_length
from fsray.stages.encoding import EncoderStage, require_finite
from fsray.stages.features import load_features
from fsray.stages.head_inputs import HeadInput, SourceMean, TextFeatures, ViewFeatures, load_values
from fsray.stages.job import Job
from fsray.stages.stage import Outcome, StepStage
from fsray.stages.train_episodes import HEAD_FILE
from fsray.store.accuracies import write_accuracies


class Evaluation(StepStage):
    """Gives the accuracy of each episode."""

    kind = "evaluate"

    precision: Precision
    sampler: EpisodeSampler | VariableSampler
    feature_length: FeatureLength = added("same")
    wording: Wording | None = added(None)

    @abstractmethod
    def predictor(self, job: Job) -> Predictor: ...

    def effort(self, images: int) -> float:
        return float(self.step.step.effort(self.sampler))

    def run(self, job: Job) -> Outcome:
        with needing_memory_for("the evaluation's inputs and a single episode"):
            predictor = self.predictor(job)
        episodes, resumed = predictor.episodes, job.resume()
        predictions = [resumed[0]["predictions"]] if resumed else []
        if resumed:
            job.require_all_restored()
        done = sum(map(len, predictions))

        def predict(part: slice) -> Tensor:
            with job.timed():
                logits = predictor.logits(episodes[part])
                require_finite([logits], f"The logits of the {self.step}", self._advice)
                return logits.argmax(dim=2).cpu()

        for chunk in in_chunks(
            predict, range(done, len(episodes)), predictor.chunk_size, "episode"
        ):
            predictions.append(chunk)
            done += len(chunk)
            job.checkpoint(lambda: {"predictions": torch.cat(predictions)}, {})
            job.progress(done / len(episodes))
        write_accuracies(job.folder, episodes.accuracies(torch.cat(predictions).numpy()))
        saw = {
            "transductive": self.step.step.is_transductive,
            "count_prior": self.step.step.has_count_prior,
            "class_names": self.wording is not None,
        }
        marks = {name: True for name, is_so in saw.items() if is_so}
        return Outcome(predictor.work, {"episodes_digest": episodes.digest, **marks})

    @property
    def _advice(self) -> str:
        if rates := self.step.rates:
            return f"{' or '.join(rates)} may be too high."
        return "Look in it for an overflow, a division by zero or a singular matrix."

    def _head(self) -> Head:
        head: Head = self.step.new(self.sampler.seed)
        return head

    def _scene(self, job: Job, pool: EpisodePool) -> dict[str, Any]:
        trained = job.inputs["head"].folder / HEAD_FILE if "head" in job.inputs else None
        return {
            **{
                "name": self.step.name,
                "episodes": self.sampler.draw(pool),
                "trained_head": trained,
            },
            **{"seed": self.sampler.seed, "device": job.device, "sharing": job.sharing},
            "timed": job.timed,
            "names": self.wording
            and ClassNames(self.wording, pool.labels, _given(job, TextFeatures)),
        }


def _given(job: Job, stage: type[HeadInput]) -> Tensor | None:
    parent = job.inputs.get(stage.gives)
    return load_values(parent.folder, job.device) if parent else None


class FeatureEvaluation(Evaluation):
    uses = ("sampling",)

    def predictor(self, job: Job) -> Predictor:
        features, pool = load_features(job.inputs["features"].folder, job.device)
        views = _given(job, ViewFeatures)
        scene = FeatureScene(
            **self._scene(job, pool),
            features=at_length(features, self.feature_length),
            source_mean=_given(job, SourceMean),
            views=None if views is None else at_length(views, self.feature_length),
        )
        return self._head().on_features(scene)


class ImageEvaluation(Evaluation, EncoderStage):
    uses = ("encoder", "sampling")

    pool: Pool

    def predictor(self, job: Job) -> Predictor:
        bank, encoder = self.open_images(job), self.load_encoder(job)
        pool = EpisodePool.of(bank.labels, bank.groups, self.pool)
        encoder.feature_length = self.feature_length
        images: dict[str, Any] = {
            "encoder": encoder,
            "bank": bank,
            "pool": pool,
            "image_size": self.image_size,
        }
        return self._head().on_images(ImageScene(**self._scene(job, pool) | images))
