"""Few-shot learning as a task of the study system."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from fsray.errors import InputError, unknown
from fsray.fewshot.data.scoring import OF_HALVES
from fsray.fewshot.parts.registry import REGISTRY, registered
from fsray.fewshot.parts.values import default_settings, parse_value
from fsray.fewshot.results.cell import KINDS
from fsray.fewshot.results.metric_names import MEASURES, is_measure, metric_named
from fsray.fewshot.settings import ALL, TEST_AXES
from fsray.host.output import Reporter
from fsray.host.paths import Location
from fsray.settings import Value
from fsray.study.grid import Grid
from fsray.study.metrics import Metric, split_direction
from fsray.study.places import Places
from fsray.study.plan import Plan, TaskPlanner
from fsray.study.task import Task

# A trial has no baseline to have an overhead over.
_TRIAL_METRICS = [name for name in MEASURES if not name.endswith("overhead")]


class FewShot(Task):
    name = "fewshot"
    test_axes = TEST_AXES
    test_settings = (
        *("seed", "target", "pool", "source", "ways", "shots", "queries", "episodes", "dirichlet"),
        *("min_class_size", "novel_classes", "index_split", "skip_unreadable", "transductive"),
        *("published_leaks", "target_without", "classes", "val_shots", "support_seed"),
    )
    kinds = KINDS
    result_kinds = ("evaluate", "metric")
    data_settings = ("source", "target", "backbone", "search.scored_on")
    holds_out_for_searches = True

    def defaults(self) -> dict[str, Value]:
        return default_settings()

    def parse(self, key: str, value: object) -> Value:
        return parse_value(key, value)

    def planner(self, places: Places, report: Reporter, download: bool) -> TaskPlanner:
        from fsray.fewshot.planning.planner import FewShotPlanner

        return FewShotPlanner.at(places, report, download)

    def count_gpus(self) -> int:
        from fsray.fewshot.device import usable_gpus

        return usable_gpus()

    def declared(
        self, heading: Any, grid: Grid, published: Sequence[Location], goal: float | None
    ) -> Any:
        from fsray.fewshot.api.steps import meanings_of
        from fsray.fewshot.results.published_tables import read_published

        if goal is not None and not (1 < goal <= 100 and ALL in grid.values("ways")):
            raise InputError("--goal is a balanced accuracy in percent, such as 80, for ways=all.")
        if isinstance(published, str | PathLike):
            raise InputError(f"Give `published` as a list: [{published!r}].")
        if any(grid.values("published_leaks")) and not published:
            raise InputError(
                "published_leaks=true lets related images fall on both sides, and is only for "
                "repeating a published table. Name that table in `published`, or leave it out."
            )
        tables = list(map(read_published, published))
        meanings = meanings_of(grid) | heading.meanings
        return replace(heading, published=tables, goal=goal, meanings=meanings)

    def planned(self, heading: Any, plan: Plan) -> Any:
        from fsray.fewshot.planning.outlining import targets_of

        return replace(heading, targets=targets_of(plan), own_metrics=list(registered("metric")))

    @property
    def has_own_data(self) -> bool:
        return bool(registered("dataset"))

    def check_columns(self, columns: Sequence[str], tests: Sequence[str]) -> None:
        from fsray.fewshot.exhibits.presentation import FewShotPresentation

        known = [*FewShotPresentation.COLUMNS, *tests, *MEASURES, *registered("metric")]
        for column in columns:
            if column not in known and not is_measure(column):
                raise unknown("column", column, known)

    def is_typed_by_the_user(self, key: str) -> bool:
        return key.partition(".")[0] in REGISTRY

    def metric_named(self, text: str) -> Metric:
        (name, is_higher), own = split_direction(text), registered("metric")
        if name in own:
            return Metric(name, own[name].higher_is_better if is_higher is None else is_higher)
        if not is_measure(name):
            raise unknown("metric", text, [*MEASURES, *own, "recall:CLASS"])
        return metric_named(text)

    def claim_metric(self, text: str) -> Metric:
        """A claim's metric. A claim about a cost says that it is higher, unless it says `min:`."""
        metric = self.metric_named(text)
        if split_direction(text)[1] is not None:
            return metric
        if metric.name == self.metric.name:
            return self.metric
        is_own = metric.name in registered("metric")
        return metric if is_own else replace(metric, higher_is_better=True)

    def search_metric(self, text: str) -> Metric:
        name, is_higher = split_direction(text)
        if name in registered("metric"):
            return self.metric_named(text)
        if name in OF_HALVES:  # a trial sees the base classes alone
            return self.metric_named("accuracy")
        if name not in _TRIAL_METRICS and (name in MEASURES or not is_measure(name)):
            known = [*_TRIAL_METRICS, *registered("metric"), "recall:CLASS"]
            raise unknown("search.metric", text, known)
        if is_higher is None and name.endswith("percent"):
            raise InputError(f"Say which way is better: min:{name} or max:{name}.")
        return self.metric_named(text)
