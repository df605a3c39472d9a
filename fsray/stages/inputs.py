"""The stages that bring images and fixed weights into the store."""

import itertools
from pathlib import Path

import numpy as np
import torch
from pydantic import Field, InstanceOf
from torch import Tensor

from fsray.data.bank import PIXELS_FILE, write_index
from fsray.data.dataset import Dataset
from fsray.data.decode import decode
from fsray.data.health import Finding, unreadable, unreadable_error
from fsray.models.encoder import Architecture, Encoder, initial_encoder
from fsray.stages.job import Job
from fsray.stages.stage import Outcome, Stage
from fsray.store.disk import flush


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
        with job.store.scratch(job.key) as pixels:
            findings = self._decode(self.dataset, job, pixels)
            if problems := unreadable(self.dataset.items, findings):
                pixels.unlink()
                raise unreadable_error(self.dataset, problems)
            pixels.rename(job.folder / PIXELS_FILE)
        native_sizes = np.array([finding.size for finding in findings])
        write_index(self.dataset, native_sizes, job.folder)
        facts = {
            "images": len(native_sizes),
            "classes": len(self.dataset.classes),
            "native_size": int(np.median(native_sizes.min(axis=1))),
            "blank_images": sum(finding.is_blank for finding in findings),
        }
        return Outcome(facts=facts)

    def _decode(self, dataset: Dataset, job: Job, pixels: Path) -> list[Finding]:
        findings = []
        if pixels.exists() and (resumed := job.resume()):
            findings = [Finding(row[:2], bool(row[2])) for row in resumed[0]["findings"].tolist()]
            if pixels.stat().st_size < len(findings) * self.side**2 * 3:
                findings = []

        def state() -> dict[str, Tensor]:
            flush(pixels)
            sound = itertools.takewhile(lambda finding: not finding.problem, findings)
            rows = np.array([[*each.size, each.is_blank] for each in sound], dtype=np.int64)
            return {"findings": torch.from_numpy(rows.reshape(-1, 3))}

        with job.timed():
            for block in decode(dataset.items, self.side, pixels, len(findings)):
                findings += block
                job.checkpoint(state, {})
                job.progress(len(findings) / len(dataset.items))
        return findings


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
