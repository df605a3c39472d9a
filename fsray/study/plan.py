"""A plan: the cells of a grid, the stages that they need, and which of those the store has."""

import gc
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from fsray.engine.stage import Node
from fsray.errors import InputError
from fsray.fewshot.data.catalog import MissingDataError
from fsray.fewshot.methods.steps.step import Situation
from fsray.fewshot.planning.chains import Chain, Inputs
from fsray.fewshot.planning.data_checks import check_data
from fsray.fewshot.planning.datasets import Datasets
from fsray.fewshot.planning.network_checks import check_network
from fsray.fewshot.planning.notes import notes_on, notes_on_uneven_queries, warnings_on
from fsray.fewshot.planning.step_checks import check_steps_on_made_up_images
from fsray.fewshot.settings import Experiment
from fsray.fewshot.stages.recipes import Materials
from fsray.settings import Value
from fsray.store.manifest import KINDS
from fsray.store.store import Store
from fsray.study.grid import Grid, Point, experiment_reader
from fsray.study.pending import find_pending
from fsray.study.repeats import Repeats

_MOST_PROBLEMS_SHOWN = 8
_INPUT_SETTINGS = {
    *("source", "target", "backbone", "weights", "pool", "validation", "arm"),
    *("skip_unreadable", "index_split", "novel_classes", "published_leaks", "target_without"),
}


@dataclass(frozen=True)
class Cell:
    axes: dict[str, Value]
    experiment: Experiment
    node: Node
    baseline: Node | None  # the same cell in the baseline arm, which need not be in the grid
    measures: list[Node]
    datasets: Datasets
    materials: Materials
    untuned: "Cell | None" = None  # the same without its search's point, where tables show both

    @property
    def needs(self) -> dict[str, Node]:
        return self.lineage | self.untuned.node.lineage if self.untuned else self.lineage

    @cached_property
    def lineage(self) -> dict[str, Node]:
        """Every node that the cell needs, parents first and `evaluate` last."""
        ends = (*self.measures, self.node)
        return {key: node for end in ends for key, node in end.lineage.items()}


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
            for kind in KINDS
            if total[kind]
        }

    def narrowed(self, indices: Iterable[int], store: Store | None = None) -> "Plan":
        """Given the store, it leaves alone what is damaged and only the other cells would read."""
        cells = [self.cells[index] for index in indices]
        nodes = {key: node for cell in cells for key, node in cell.needs.items()}
        pending = {key: node for key, node in nodes.items() if key in self.pending}
        damaged = self.damaged
        if damaged and store:
            ends = {e.node.key for cell in cells for e in (cell, cell.untuned) if e}
            pending, damaged = find_pending(nodes, ends, store)
        return replace(self, cells=cells, nodes=nodes, pending=pending, damaged=damaged)

    def with_untuned(self, plain: "Plan", wanted: Container[Hashable]) -> "Plan":
        """`plain` is of this grid with nothing tuned. `wanted` has the items of cells' axes."""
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


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A plan keeps what it makes, and searching that for garbage takes a quarter of its time."""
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
    inputs: Inputs,
    store: Store,
    timed_alone: bool = False,
    is_trial: bool = False,
) -> Plan:
    """Changes nothing in the store. It refuses what cannot run, unless data is still to come."""
    # A baseline outside the grid may be in the store, but must not bring inputs of its own.
    has_baseline = bool(baseline) and all(
        baseline[key] in grid.values(key) for key in baseline.keys() & _INPUT_SETTINGS
    )
    repeats, cells = Repeats(store, timed_alone), []
    chains = _Chains(grid, inputs, repeats, is_trial)
    refusals: list[str] = []
    notes: dict[str, None] = {}
    warnings: dict[str, None] = {}
    checked: set[Hashable] = set()
    for axes in grid.points():
        experiment, chain, kin = chains.at(axes)
        target = chain.datasets.target.dataset
        # The seed bears on a check only where groups can keep an episode from being drawn.
        if kin not in checked or (target and target.groups is not None):
            checked.add(kin)
            situation = Situation(
                experiment, chain.method, tuple(inputs.finder.domains(experiment))
            )
            check_network(situation)
            notes |= dict.fromkeys(notes_on(experiment, chain.datasets, chain.materials.wording))
            warnings |= dict.fromkeys(warnings_on(chain.datasets))
            try:
                check_data(experiment, chain.datasets)
            except InputError as error:
                refusals.append(str(error))
            else:  # only now is an episode known to be no larger than the data
                notes |= dict.fromkeys(notes_on_uneven_queries(experiment, target))
                source = next((each.dataset for each in chain.datasets.sources), None)
                check_steps_on_made_up_images(situation, len(source.classes) if source else None)
        compared = chains.node_if_any({**axes, **baseline}) if has_baseline else None
        cells.append(
            Cell(
                axes,
                experiment,
                chain.node,
                compared,
                chain.measures,
                chain.datasets,
                chain.materials,
            )
        )

    problems = [*map(str, inputs.problems), *refusals]
    notes |= dict.fromkeys(repeats.notes())
    notes |= dict.fromkeys(grid.spell_arms())
    if grid.holes:
        notes[f"The study leaves out {grid.spell_holes()}."] = None
    problems = list(dict.fromkeys(problems))
    if not any(isinstance(problem, MissingDataError) for problem in inputs.problems):
        _refuse(problems)

    nodes = {key: node for cell in cells for key, node in cell.lineage.items()}
    pending, damaged = find_pending(nodes, {cell.node.key for cell in cells}, store)
    return Plan(grid, cells, nodes, pending, damaged, list(notes), list(warnings), problems)


class _Chains:
    """Each point's chain, made once. Points that differ in the seed alone are of one kin."""

    def __init__(self, grid: Grid, inputs: Inputs, repeats: Repeats, is_trial: bool) -> None:
        self._grid, self._inputs, self._repeats, self._is_trial = grid, inputs, repeats, is_trial
        self._experiment = experiment_reader(grid.fixed)
        self._made: dict[Hashable, dict[Value, tuple[Experiment, Chain]]] = defaultdict(dict)

    def at(self, point: Point) -> tuple[Experiment, Chain, Hashable]:
        own = self._grid.own_settings(point)
        kin = tuple((own | {"seed": None}).items())
        by_seed = self._made[kin]
        if own["seed"] not in by_seed:
            experiment, resolve = self._experiment(own), self._repeats.resolve
            like = next((chain for _, chain in by_seed.values()), None)
            new = self._inputs.chain(experiment, self._is_trial, like)
            measures = list(map(resolve, new.measures))
            chain = Chain(resolve(new.node), measures, new.datasets, new.materials, new.method)
            by_seed[own["seed"]] = experiment, chain
        return *by_seed[own["seed"]], kin

    def node_if_any(self, point: Point) -> Node | None:
        """None where the baseline arm has no meaning among a cell's other settings."""
        try:
            return self.at(point)[1].node
        except InputError:
            return None


def _refuse(problems: list[str]) -> None:
    if problems:
        hidden = len(problems) - _MOST_PROBLEMS_SHOWN
        more = [f"... and {hidden} more."] if hidden > 0 else []
        raise InputError("\n".join(problems[:_MOST_PROBLEMS_SHOWN] + more))
