"""The stages that bring images and fixed weights into the store."""

from pathlib import Path

import numpy as np
from pydantic import Field, InstanceOf

from fsray.data.bank import decode
from fsray.data.dataset import Dataset
from fsray.models.encoder import Architecture, Encoder, initial_encoder
from fsray.stages.job import Job
from fsray.stages.stage import Outcome, Stage


class Images(Stage):
    """A data set decoded to squares. `content` stands for `dataset` in the key."""

    kind = "images"
    uses = ("decode",)
    runs_in_driver = True

    content: str
    side: int
    dataset: InstanceOf[Dataset] | None = Field(default=None, exclude=True, repr=False)

    def run(self, job: Job) -> Outcome:
        assert self.dataset is not None, "a plan without its data cannot run"
        with job.timed():
            native_sizes = decode(self.dataset, self.side, job.folder)
        facts = {
            "images": len(native_sizes),
            "classes": len(self.dataset.classes),
            "native_size": int(np.median(native_sizes.min(axis=1))),
        }
        return Outcome(facts=facts)


class PretrainedWeights(Stage):
    """Published weights. `content` stands for `file` in the key."""

    kind = "weights"
    uses = ("encoder",)
    runs_in_driver = True

    architecture: Architecture
    content: str
    file: Path | None = Field(default=None, exclude=True)

    def run(self, job: Job) -> Outcome:
        assert self.file is not None, "a plan without its weights cannot run"
        Encoder(self.architecture, self.file).save(job.folder)
        return Outcome()


class InitialWeights(Stage):
    """The weights that base training would start from: the control for what it teaches."""

    kind = "weights"
    uses = ("encoder",)
    runs_in_driver = True

    architecture: Architecture
    seed: int

    def run(self, job: Job) -> Outcome:
        initial_encoder(self.architecture, self.seed).save(job.folder)
        return Outcome()
