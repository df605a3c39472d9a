"""Few-shot evaluation: the last stage of every cell."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fsray.config.settings import Precision
from fsray.data.sampling import Episodes
from fsray.methods.learners.learner import LookUp
from fsray.stages.encoding import require_finite
from fsray.stages.job import Job
from fsray.stages.stage import Outcome, Stage
from fsray.store.episodes import write_accuracies
from fsray.store.manifest import Work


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
        predictor = self.predictor(job)
        episodes, resumed = predictor.episodes, job.resume()
        predictions = [resumed[0]["predictions"]] if resumed else []
        done = sum(map(len, predictions))
        for chunk in episodes[done:].chunks(predictor.chunk_size):
            with job.timed():
                logits = predictor.logits(chunk)
            require_finite([logits], "The query logits")
            predictions.append(logits.argmax(dim=2).cpu())
            done += len(chunk)
            job.checkpoint(lambda: {"predictions": torch.cat(predictions)}, {})
            job.progress(done / len(episodes))
        write_accuracies(job.folder, episodes.accuracies(torch.cat(predictions).numpy()))
        marks = {"transductive": True} if self.is_transductive else {}
        return Outcome(predictor.work, {"episodes_digest": episodes.digest, **marks})


def feature_look_up(features: Tensor) -> LookUp:
    return lambda positions: features[torch.from_numpy(positions).to(features.device)]
