"""Few-shot evaluation: the last stage of every cell."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fsray.config.settings import Precision
from fsray.data.bank import ImageBank
from fsray.data.dataset import Indices
from fsray.data.sampling import EpisodePool, Episodes
from fsray.host.device import spare_bytes, upload
from fsray.methods.chunks import in_chunks, needing_memory_for
from fsray.methods.learners.learner import LookUp
from fsray.stages.encoding import require_finite
from fsray.stages.job import Job
from fsray.stages.stage import Outcome, Stage
from fsray.store.accuracies import write_accuracies
from fsray.store.manifest import Work

# The most that a chunk of episodes holds in features or images on a CPU.
CHUNK_FLOATS = 2**25
# The same, where it should stay in the cache.
CACHED_FLOATS = 2**20
_GPU_BYTES_PER_FLOAT = 16  # with room for the copies that are made along the way


@dataclass(frozen=True)
class Predictor:
    """A method, ready for its episodes."""

    episodes: Episodes
    logits: Callable[[Episodes], Tensor]  # [episodes, queries, ways]
    chunk_size: int
    work: Work


class Evaluation(Stage):
    """Gives the accuracy of each episode."""

    kind = "evaluate"

    precision: Precision

    @abstractmethod
    def predictor(self, job: Job) -> Predictor: ...

    @property
    def is_transductive(self) -> bool:
        """Whether a query's prediction can depend on the other queries."""
        return False

    def run(self, job: Job) -> Outcome:
        with needing_memory_for("the evaluation's inputs and a single episode"):
            predictor = self.predictor(job)
        episodes, resumed = predictor.episodes, job.resume()
        predictions = [resumed[0]["predictions"]] if resumed else []
        done = sum(map(len, predictions))

        def predict(part: slice) -> Tensor:
            with job.timed():
                logits = predictor.logits(episodes[part])
                require_finite([logits], "The query logits")
                return logits.argmax(dim=2).cpu()

        for chunk in in_chunks(
            predict, range(done, len(episodes)), predictor.chunk_size, "episode"
        ):
            predictions.append(chunk)
            done += len(chunk)
            job.checkpoint(lambda: {"predictions": torch.cat(predictions)}, {})
            job.progress(done / len(episodes))
        write_accuracies(job.folder, episodes.accuracies(torch.cat(predictions).numpy()))
        marks = {"transductive": True} if self.is_transductive else {}
        return Outcome(predictor.work, {"episodes_digest": episodes.digest, **marks})


def feature_look_up(features: Tensor) -> LookUp:
    def look_up(positions: Indices) -> Tensor:
        rows = upload(positions.ravel().clip(min=0), features.device)  # padding can be any image
        return torch.unflatten(features.index_select(0, rows), 0, positions.shape)

    return look_up


def image_look_up(bank: ImageBank, pool: EpisodePool, size: int) -> LookUp:
    def look_up(positions: Indices) -> Tensor:
        crops = bank.centre_crops(pool.indices[positions.ravel()], size)
        return torch.unflatten(crops, 0, positions.shape)

    return look_up


def episodes_within(job: Job, floats_on_a_cpu: int, floats_per_episode: int) -> int:
    """On a GPU, as many as the trial's share of the free memory holds."""
    floats = floats_on_a_cpu
    if job.device.type == "cuda":
        floats = spare_bytes(job.device, job.sharing) // _GPU_BYTES_PER_FLOAT
    return max(floats // floats_per_episode, 1)
