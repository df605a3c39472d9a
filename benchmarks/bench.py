"""What a benchmark is given, and fsray's side of a comparison: its real stages, without Ray."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

import torch

from fsray.engine.execute import Order, execute
from fsray.engine.stage import Node
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.planning.cell import FewShotCell, cells_of
from fsray.fewshot.planning.planner import FewShotPlanner
from fsray.fewshot.stages.job import TorchJob
from fsray.store.store import Artifact, Store
from fsray.study.grid import Grid
from fsray.study.plan import make_plan

T = TypeVar("T")
Settings = Mapping[str, object]


@dataclass(frozen=True)
class Bench:
    data: Path  # data sets by name
    scratch: Path  # shared by the benchmarks of one run, and removed after it
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    sharing: int = 1  # the trials on the device
    readers: int = 0  # the threads that read images, if more than torch's

    @cached_property
    def store(self) -> Store:
        return Store(self.scratch / "store")

    @cached_property
    def inputs(self) -> FewShotPlanner:
        return FewShotPlanner(self.data, Workspace(self.scratch / "cache"), download=True)

    def apart(self, name: str) -> Self:
        """With a store and a cache of its own."""
        return replace(self, scratch=self.scratch / name)

    def cell(self, *settings: Settings) -> FewShotCell:
        plan = make_plan(Grid.of(*settings), {}, self.inputs, self.store)
        plan.prepare(self.store)
        (cell,) = cells_of(plan)
        return cell

    @staticmethod
    def base_training(cell: FewShotCell) -> Node:
        return next(node for node in cell.lineage.values() if node.stage.kind == "pretrain")

    def finish(self, node: Node) -> Artifact:
        """Run whatever the store lacks of the task and its ancestors."""
        for each in node.lineage.values():
            device = torch.device("cpu") if each.stage.runs_in_driver else self.device
            artifact = execute(
                Order.of(each), self.store, device, self.sharing, readers=self.readers
            )
        return artifact

    def job(self, node: Node) -> TorchJob:
        parents = {role: self.finish(parent) for role, parent in node.parents.items()}
        return TorchJob(
            node.key, self.store, parents, self.scratch, self.device.type, lambda _: None
        )

    def time_stage(self, node: Node) -> tuple[float, Artifact]:
        """The whole stage, afresh: loading and publishing too, which its own seconds leave out."""
        for parent in node.parents.values():
            self.finish(parent)
        self.store.withdraw(node.key)
        return self.time(lambda: self.finish(node))

    def encoder(self, cell: FewShotCell, node: Node) -> Encoder:
        """The one that a task gives, for a baseline to use."""
        return Encoder.load(Architecture.of(cell.experiment), self.finish(node).folder, self.device)

    def time(self, work: Callable[[], T]) -> tuple[float, T]:
        start = self._now()
        result = work()
        return self._now() - start, result

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
