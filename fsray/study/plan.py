"""A plan: the cells of a grid, the stages that they need, and which of those the store has."""

import gc
from abc import abstractmethod
from collections import Counter
from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from fsray.engine.resources import DeviceKind, Resources
from fsray.engine.stage import Node
from fsray.errors import InputError
from fsray.settings import Dimension, Value
from fsray.store.store import Store
from fsray.study.grid import Grid, Point
from fsray.study.metrics import Metric
from fsray.study.reuse import Repeats, find_pending

if TYPE_CHECKING:
    import pandas as pd

_MOST_PROBLEMS_SHOWN = 8


Resolve = Callable[[Node], Node]  # gives a node a key of its own if its stored result will not do


@dataclass(frozen=True)
class CurveSource:
    """Where the curve comes from by which a search can prune a trial."""

    key: str  # of the stage
    name: str
    steps: int | None = None  # of the whole curve, if that is known beforehand


@dataclass(frozen=True)
class Cell:
    axes: dict[str, Value]
    node: Node  # the stage that gives its result
    baseline: Node | None  # the same cell in the baseline arm, which need not be in the grid
    _: KW_ONLY
    measures: Sequence[Node] = ()  # other stages that it ends in
    untuned: "Cell | None" = None  # the same without its search's point, where tables show both

    def check_metric(self, name: str, asker: str) -> None:
        """Refuses a metric that its result is known to lack."""

    def curve_of(self, metric: Metric, kind: str) -> CurveSource | None:
        """The curve of its stage of that kind that foretells the metric, if it has one."""
        return CurveSource(self.node.key, metric.name)

    def gains_from_seeds(self, metric: str) -> bool:
        """Whether seeds are the sample, so that `--until-resolved` adds them."""
        return True

    def reads(self) -> list[str] | None:
        """The settings and groups that its stages read, if not all."""
        return None

    def identity_of(self, node: Node, grid: Grid) -> dict[str, Value]:
        """The settings that name one of its stages. The cell itself names the last."""
        return {}

    @property
    def ends(self) -> list[Node]:
        return [*self.measures, self.node]

    @property
    def needs(self) -> dict[str, Node]:
        return self.lineage | self.untuned.scored if self.untuned else self.lineage

    @property
    def scored(self) -> dict[str, Node]:
        """Its lineage, without what neither leads to its result nor follows from that."""
        ends = (end for end in self.ends if self.node.key in end.lineage)
        return {key: node for end in ends for key, node in end.lineage.items()}

    @cached_property
    def lineage(self) -> dict[str, Node]:
        """Every node that the cell needs, parents first."""
        return {key: node for end in self.ends for key, node in end.lineage.items()}


@dataclass(frozen=True)
class Plan:
    grid: Grid
    cells: list[Cell]
    nodes: dict[str, Node]  # parents first
    pending: dict[str, Node]
    damaged: list[str]
    notes: list[str]
    warnings: list[str]
    problems: list[str]  # what stands in the way of a run; not empty only while data is missing

    def counts(self) -> dict[str, dict[str, int]]:
        """For each kind of stage, how many there are and how many the store has."""
        total = Counter(node.stage.kind for node in self.nodes.values())
        pending = Counter(node.stage.kind for node in self.pending.values())
        return {
            kind: {"total": total[kind], "cached": total[kind] - pending[kind]}
            for kind in self.grid.task.in_order(total)
        }

    def narrowed(self, indices: Iterable[int], store: Store | None = None) -> "Plan":
        """The plan of some cells. Given the store, only damage that they would read is repaired."""
        cells = [self.cells[index] for index in indices]
        nodes = {key: node for cell in cells for key, node in cell.needs.items()}
        pending = {key: node for key, node in nodes.items() if key in self.pending}
        damaged = self.damaged
        if damaged and store:
            ends = {end.key for cell in cells for e in (cell, cell.untuned) if e for end in e.ends}
            pending, damaged = find_pending(nodes, ends, store)
        return replace(self, cells=cells, nodes=nodes, pending=pending, damaged=damaged)

    def with_untuned(self, plain: "Plan", wanted: Container[Hashable]) -> "Plan":
        """Adds to the cells in `wanted`, by their axes' items, their untuned ones from `plain`."""
        both = replace(
            self,
            cells=[
                replace(cell, untuned=other) if tuple(cell.axes.items()) in wanted else cell
                for cell, other in zip(self.cells, plain.cells, strict=True)
            ],
            pending=plain.pending | self.pending,
            damaged=list(dict.fromkeys([*self.damaged, *plain.damaged])),
        )
        return both.narrowed(range(len(self.cells)))

    def prepare(self, store: Store) -> None:
        """Before a run: refuse it if data is missing, and make way for what was damaged."""
        _refuse(self.problems)
        for key in self.damaged:
            store.withdraw(key)
        for key, node in self.pending.items() if store.takeover.checkpoints else ():
            store.takeover.resume_training(store.files, key, node.description)


@dataclass
class Draft:
    """A grid's cells as a task makes them, before the store is asked."""

    cells: list[Cell] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    awaits_data: bool = False  # so that `--plan` can go on in spite of the problems


@dataclass(frozen=True)
class Due:
    """A stage that a run has yet to do, for an estimate."""

    node: Node
    cell: Cell  # one that needs it
    times: int


class TaskPlanner(Protocol):
    """Makes a task's stages for one command. Only `node` has no default."""

    @abstractmethod
    def node(self, settings: Point, is_trial: bool = False) -> Node:
        """The last stage of a cell, or of a search's trial. Refuses settings that cannot run."""

    def draft(self, grid: Grid, baseline: Point, resolve: Resolve, is_trial: bool) -> Draft:
        def node_at(point: Point) -> Node:
            return resolve(self.node(grid.settings(point), is_trial))

        points = grid.points()
        return Draft(
            [Cell(e, node_at(e), node_at(e | baseline) if baseline else None) for e in points]
        )

    def expect(self, reported: Collection[str], searched: Collection[str]) -> None:
        """Takes, before any plan, the metrics that the study reports and that its searches use."""
        return

    def completed(self, grid: Grid, store: Store, device: DeviceKind) -> Grid:
        """The grid with any defaults that follow from its inputs, or from the device."""
        return grid

    def described(self, heading: Any, grid: Grid) -> Any:
        """The study's heading with what is known only from the task's inputs."""
        return heading

    def download(self, grid: Grid) -> None:
        raise InputError("--download fetches few-shot data sets, and this study has none.")

    def disk_warnings(self, plan: Plan, store: Store) -> Iterable[str]:
        return ()

    def estimate(
        self, works: Sequence[Sequence[Due]], resources: Resources
    ) -> list[dict[str, Any]]:
        """The hours and the disk that each list of stages will take."""
        raise InputError(
            "--estimate times a few steps of a stage, and fsray cannot cut your code short. Run "
            "one seed, as with --set seed=0: a later run reuses it."
        )

    def space(self, settings: Point) -> dict[str, Dimension]:
        """The ranges that a cell's code declares for its settings, for `Search("auto")`."""
        return {}

    def trial_settings(
        self, settings: Point, scored_on: str | None, goals: Sequence[Metric]
    ) -> Point:
        """The settings of the trials that tune a cell. The search then gives them its seed."""
        if scored_on:
            raise InputError("search.scored_on names a few-shot data set, and this study has none.")
        return settings

    def monitoring(self, kind: str) -> "TaskPlanner":
        """A planner whose trials give a curve in their stage of that kind, where they can."""
        return self

    def data_of(self, trial: Point) -> Hashable:
        """What a trial sees. Searches that see other data must not share their points."""
        return None

    def check_value(self, settings: Point) -> None:
        """Refuses a value in a search's space that no trial could have, as one past a limit."""
        return

    def check_unsearched(self, settings: Point) -> None:
        """Refuses a cell that needs a search and has none."""
        return

    def check_trial(self, trial: Cell, served: Iterable[Point]) -> None:
        """Refuses a trial that would see what the cells with these settings are tested on."""
        return

    def scored_on(self, trial: Point, goals: Sequence[Metric]) -> str:
        """What scores a trial, in a few words."""
        return " and ".join(each.name for each in goals)

    def definitions(self, trial: Point, goals: Sequence[Metric]) -> list[object]:
        """What decides a trial's score beside its last stage, for the search's key."""
        return []

    def predictions(self, cells: Sequence[Cell], store: Store) -> "pd.DataFrame":
        """A row for each prediction of these finished cells."""
        raise InputError("Only a few-shot study keeps predictions.")

    def search_name(self, trial: Point) -> str:
        """The start of a search's name in Optuna. No rename may change it."""
        return "search"


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Makes garbage collection rare, since it would take a quarter of a plan's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_collecting_seldom()
def make_plan(
    grid: Grid,
    baseline: Mapping[str, Value],
    planner: TaskPlanner,
    store: Store,
    timed_alone: bool = False,
    is_trial: bool = False,
) -> Plan:
    """Plans a grid and writes nothing. Refuses what cannot run, unless data is still to come."""
    repeats = Repeats(store, timed_alone)
    draft = planner.draft(grid, dict(baseline), repeats.resolve, is_trial)
    cells, problems = draft.cells, list(dict.fromkeys(draft.problems))
    if not draft.awaits_data:
        _refuse(problems)
    notes = [*draft.notes, *repeats.notes(), *grid.spell_arms()]
    if grid.holes:
        notes.append(f"The study leaves out {grid.spell_holes()}.")
    nodes = {key: node for cell in cells for key, node in cell.lineage.items()}
    pending, damaged = find_pending(nodes, {end.key for e in cells for end in e.ends}, store)
    words = list(dict.fromkeys(notes)), list(dict.fromkeys(draft.warnings))
    return Plan(grid, cells, nodes, pending, damaged, *words, problems)


def _refuse(problems: list[str]) -> None:
    if problems:
        hidden = len(problems) - _MOST_PROBLEMS_SHOWN
        more = [f"... and {hidden} more."] if hidden > 0 else []
        raise InputError("\n".join(problems[:_MOST_PROBLEMS_SHOWN] + more))
