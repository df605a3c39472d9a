"""Runs one stage and publishes its artifact, in a Tune trial or anywhere else."""

import sys
import time
import uuid
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from fsray.engine.provenance import commit, provenance
from fsray.engine.stage import Node, Outcome, Stage
from fsray.errors import CheckpointError, OutOfMemoryError, StageError
from fsray.fewshot.data.feed import Feed
from fsray.fewshot.device import release_memory
from fsray.fewshot.methods.chunks import needing_memory_for
from fsray.fewshot.models.precision import products_in
from fsray.fewshot.stages.encoding import precision_of
from fsray.fewshot.stages.job import Job, Observer
from fsray.host.memory import forget_peak, peak_bytes
from fsray.parts.code import bundle_of
from fsray.parts.copies import Bundle, copies_of
from fsray.parts.reads import READS, inputs_among, watching
from fsray.store.manifest import Report
from fsray.store.store import Artifact, Store


@dataclass(frozen=True)
class Order:
    """A node without its ancestors, small enough to send to a worker."""

    key: str
    stage: Stage
    description: dict[str, Any]
    commit: str
    run: str  # shared by the stages whose seconds can be compared
    parts: Bundle | None = None  # the user's
    folder: str = ""  # where the command was typed, from which their relative paths start

    @classmethod
    def of(cls, node: Node, run: str = "") -> Self:
        run, parts = run or uuid.uuid4().hex, bundle_of(*node.stage.own_code)
        return cls(node.key, node.stage, node.description, commit(), run, parts, str(Path.cwd()))

    def carry_out(self, job: Job) -> Outcome:
        if not self.parts:
            with copies_of(None):
                return self.stage.run(job)
        with (
            chdir(self.folder if Path(self.folder).is_dir() else "."),
            copies_of(self.parts),
            watching(job.reads, self.parts.installed_folders),
        ):
            outcome = self.stage.run(job)
            reads = inputs_among(job.reads)
        return replace(outcome, facts=outcome.facts | {READS: reads}) if reads else outcome


@torch.enable_grad()  # whatever a calling program has set
def execute(
    order: Order,
    store: Store,
    device: torch.device,
    sharing: int = 1,
    progress: Callable[[float], None] = lambda _: None,
    observe: Observer = lambda _: None,
    alone: bool = False,
    readers: int = 0,
) -> Artifact:
    """The parents must be in the store. If the stage raises, nothing is published.

    `readers` are the threads that read images, where those should be more than torch's.
    """
    if order.stage.code != order.description["code"]:
        raise StageError("fsray's code changed after this study was planned. Run it again.")
    parents = {role: store.get(key) for role, key in order.description["parents"].items()}
    if (finished := store.find(order.key)) and not finished.manifest.is_partial:
        if finished.was_made_from(parents):  # another study did it, or a parent came out the same
            return finished
        store.withdraw(order.key)
    for parent in parents.values():
        store.fetch(parent)
    if not order.stage.runs_in_driver:
        _warm_up(device)
    with store.attempt(order.key) as folder, products_in(precision_of(order.stage)):
        feed = Feed(max(readers, torch.get_num_threads()))
        job = Job(
            order.key, store, parents, folder, device, progress, observe, sharing, alone, feed
        )
        progress(0)
        forget_peak(device)
        job, outcome = _with_second_tries(order, job)
        report = Report(
            key=order.key,
            **order.description,
            **vars(outcome),
            inputs=job.input_contents,
            seconds=job.seconds,
            waited_seconds=job.waited,
            peak_bytes=peak_bytes(device),
            finished_at=time.time(),
            provenance=provenance(device, job.sharing, order.commit, order.run, alone),
        )
        return store.publish(folder, report)


def _with_second_tries(order: Order, fresh: Job) -> tuple[Job, Outcome]:
    """One after a checkpoint that is of no use, and one after a lack of memory."""
    has_restarted = False
    while True:
        try:
            with needing_memory_for("a step of this stage"):
                return (job := replace(fresh)), order.carry_out(job)
        except CheckpointError as error:
            if has_restarted:
                raise
            print(f"It starts again, since its checkpoint is of no use: {error}", file=sys.stderr)
            fresh.store.drop_checkpoint(order.key)
            has_restarted = True
        except OutOfMemoryError:
            if fresh.is_short_of_memory:
                raise
            fresh = replace(fresh, is_short_of_memory=True)
        release_memory()  # only now that the error is gone does nothing hold the failed try


@cache
def _warm_up(device: torch.device) -> None:
    """The first step in a process loads libraries for seconds. No stage should be charged that."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(6, 2)).to(device)
    model(torch.ones(2, 3, 8, 8, device=device)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
