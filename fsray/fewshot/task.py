"""Few-shot learning as a task of the study system."""

from dataclasses import replace

from fsray.errors import InputError, unknown
from fsray.fewshot.parts.registry import REGISTRY
from fsray.fewshot.parts.values import default_settings, parse_value
from fsray.fewshot.settings import TEST_AXES
from fsray.host.output import Reporter
from fsray.results.cells import MEASURES, is_measure, is_score
from fsray.settings import Value
from fsray.store.manifest import KINDS
from fsray.study.metrics import Metric, split_direction
from fsray.study.places import Places
from fsray.study.plan import TaskPlanner
from fsray.study.task import Task

# A trial has no baseline to have an overhead over.
_OF_TRIALS = [name for name in MEASURES if not name.endswith("overhead")]


class FewShot(Task):
    name = "fewshot"
    test_axes = TEST_AXES
    test_settings = (
        *("seed", "target", "pool", "source", "ways", "shots", "queries", "episodes", "dirichlet"),
        *("min_class_size", "novel_classes", "index_split", "skip_unreadable", "transductive"),
        *("published_leaks", "target_without"),
    )
    kinds = KINDS
    holds_out_for_searches = True

    def defaults(self) -> dict[str, Value]:
        return default_settings()

    def parse(self, key: str, value: object) -> Value:
        return parse_value(key, value)

    def planner(self, places: Places, report: Reporter, download: bool) -> TaskPlanner:
        from fsray.fewshot.planning.planner import FewShotPlanner

        return FewShotPlanner.at(places, report, download)

    def is_typed_by_the_user(self, key: str) -> bool:
        return key.partition(".")[0] in REGISTRY

    def metric_named(self, text: str) -> Metric:
        """Accuracies are raised and costs lowered."""
        name, is_higher = split_direction(text)
        if not is_measure(name):
            raise unknown("metric", text, [*MEASURES, "recall:CLASS"])
        is_percent = name.endswith("accuracy") or is_score(name)
        if is_higher is None:
            is_higher = is_percent and name != "calibration_error"
        return Metric(name, is_higher, "%" if is_percent else "")

    def claim_metric(self, text: str) -> Metric:
        """A claim about a cost says that it is higher, unless it says `min:`."""
        metric = self.metric_named(text)
        if split_direction(text)[1] is None and metric.name != self.metric.name:
            return replace(metric, higher_is_better=True)
        return metric

    def search_metric(self, text: str) -> Metric:
        name, is_higher = split_direction(text)
        if name not in _OF_TRIALS and not is_score(name):
            raise unknown("search.metric", text, [*_OF_TRIALS, "recall:CLASS"])
        if is_higher is None and name.endswith("percent"):
            raise InputError(f"Say which way is better: min:{name} or max:{name}.")
        return self.metric_named(text)
