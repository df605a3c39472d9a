"""A cell's result, and the figures that follow from its stages' manifests."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fsray.fewshot.data.scoring import INFLUENCE, RECALL
from fsray.fewshot.dotted import flatten
from fsray.fewshot.settings import STEP_AXES, Experiment
from fsray.settings import Value
from fsray.stats.timings import Stages, timed_alike
from fsray.store.keys import key_of
from fsray.store.manifest import Manifest

Status = Literal["finished", "failed", "unfinished"]

METRICS = (
    "accuracy",
    "ci95",
    "train_seconds",
    "adapt_seconds",
    "eval_seconds",
    "train_overhead",
    "adaptation_overhead",
    "train_flops_overhead",
    "adaptation_flops_overhead",
)
# Only a cell that measured its activations has these. They are by the domain of the images.
ACTIVATIONS = {"source": "source_nonzero_percent", "target": "nonzero_percent"}
TOTALS = ("adaptation_seconds", "train_flops", "adaptation_flops")
# Like the accuracy, these have a value for each episode.
SCORES = ("balanced_accuracy", "macro_f1", "calibration_error")
MEASURES = (*METRICS, *TOTALS, *ACTIVATIONS.values(), "source_accuracy", *SCORES)

# What a result's key does not tell: it knows data by content, and not how a method is spelled.
CELL_NAMES = ("source", "target", "backbone", "norm", "method", "arm", "measure", *STEP_AXES)

SAW_UNLABELLED = "unlabelled images"
_SEEN = {
    "transductive": "other queries",
    "count_prior": "count prior",
    "query_classes": "queries grouped by class",
    "class_names": "class names",
}

_TRAIN = ("pretrain",)
_ADAPT = ("adapt",)
_EVAL = ("features", "evaluate")
_COMPUTING = _TRAIN + _ADAPT + _EVAL
# The measures that come from a clock, and the kinds of stage whose seconds each has.
TIME_RATIOS = {"train_overhead": _TRAIN, "adaptation_overhead": _ADAPT + _EVAL}
_TIMES = TIME_RATIOS | {
    "train_seconds": _TRAIN,
    "adapt_seconds": _ADAPT,
    "eval_seconds": _EVAL,
    "adaptation_seconds": _ADAPT + _EVAL,
}


@dataclass(frozen=True, eq=False)
class CellResult:
    axes: dict[str, Value]
    experiment: Experiment
    evaluate_key: str
    status: Status
    error: str = ""
    # These are empty unless the cell is finished.
    stages: Sequence[Manifest] = ()
    baseline_stages: Sequence[Manifest] = ()
    accuracies: NDArray[np.float64] | None = None
    untuned_accuracy: float | None = None  # without its search's point, where that was computed
    scores: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)  # of each episode

    @cached_property
    def by_episode(self) -> dict[str, NDArray[np.float64]]:
        """Values that vary as the episodes' results do, and whose mean is the score."""
        return {
            name: each + self.scores.get(INFLUENCE + name, 0)
            for name, each in self._scores.items()
            if not name.startswith(INFLUENCE)
        }

    @property
    def _scores(self) -> dict[str, NDArray[np.float64]]:
        """Where no scores are stored, all classes had as many queries: accuracy is balanced."""
        if self.accuracies is None:
            return {}
        return {"accuracy": self.accuracies, "balanced_accuracy": self.accuracies, **self.scores}

    @cached_property
    def key(self) -> str:
        """Two cells can share their stages, when an axis does not bear on their method."""
        return key_of([self.evaluate_key, self.axes, self.at(CELL_NAMES)])

    @property
    def name(self) -> str:
        return spell_all(self.axes)

    @cached_property
    def settings(self) -> dict[str, Value]:
        return flatten(self.experiment)

    def at(self, axes: Iterable[str]) -> tuple[Value, ...]:
        return tuple(map(self.settings.__getitem__, axes))

    def has(self, settings: Mapping[str, object]) -> bool:
        """Any one value of a list will do."""
        return all(
            self.settings[key] in (value if isinstance(value, list) else [value])
            for key, value in settings.items()
        )

    def fact(self, name: str) -> Any:
        """What the `evaluate` stage reported, or None."""
        return next((s.facts.get(name) for s in self.stages if s.kind == "evaluate"), None)

    @property
    def saw(self) -> list[str]:
        """Of the target, beside the support set and the query itself."""
        is_adapted = any(charged_as(stage) == "adapt" for stage in self.stages)
        seen = (words for fact, words in _SEEN.items() if self.fact(fact))
        return [SAW_UNLABELLED, *seen] if is_adapted else list(seen)

    def repeats(self, other: "CellResult", in_cost: bool = False) -> bool:
        """Whether the two are one computation, so that their difference tells nothing.

        Keys can differ by a setting that was never read. That shows in equal accuracies in every
        episode, unless all are perfect. Costs are then their own.
        """
        if self.evaluate_key == other.evaluate_key:
            return True
        if in_cost or self.accuracies is None or other.accuracies is None:
            return False
        own, others = self.by_episode["accuracy"], other.by_episode["accuracy"]
        return np.array_equal(own, others) and self.accuracies.min() < 100

    def measured(self, domain: str) -> Manifest | None:
        """The `measure` stage on the `source` or the `target` images."""
        measures = (stage for stage in self.stages if stage.kind == "measure")
        return next((stage for stage in measures if stage.settings.get("domain") == domain), None)

    def timed(self, measure: str) -> Stages:
        """The stages whose seconds are in a measure: none, unless it is a time."""
        return _charged(self.stages, _TIMES.get(measure, ()))

    def timed_sides(self, ratio: str) -> tuple[Stages, Stages]:
        return self.timed(ratio), _charged(self.baseline_stages, TIME_RATIOS[ratio])

    @property
    def device(self) -> str:
        """Or several, where the cell's stages did not all run on one."""
        charged = (stage for stage in self.stages if stage.kind in _COMPUTING)
        return " + ".join(dict.fromkeys(stage.provenance.device for stage in charged))

    @cached_property
    def metrics(self) -> dict[str, float]:
        """A shared or reused stage is charged in full. A ratio with no meaning is left out."""
        if self.accuracies is None:
            return {}
        metrics = {
            "accuracy": float(self.accuracies.mean()),
            # The papers' interval, which is conditional on one trained model.
            "ci95": float(1.96 * self.by_episode["accuracy"].std() / np.sqrt(len(self.accuracies))),
            "train_seconds": _cost(self.stages, _TRAIN)[0],
            "adapt_seconds": _cost(self.stages, _ADAPT)[0],
            "eval_seconds": _cost(self.stages, _EVAL)[0],
        }
        metrics |= {n: float(each.mean()) for n, each in self._scores.items() if n in SCORES}
        for phase, kinds in (("train", _TRAIN), ("adaptation", _ADAPT + _EVAL)):
            seconds, flops = _cost(self.stages, kinds)
            baseline_seconds, baseline_flops = _cost(self.baseline_stages, kinds)
            if baseline_flops:
                metrics[f"{phase}_flops_overhead"] = flops / baseline_flops
            if baseline_seconds and timed_alike(*self.timed_sides(f"{phase}_overhead")):
                metrics[f"{phase}_overhead"] = seconds / baseline_seconds
        for stage in self.stages:
            if stage.kind == "pretrain" and stage.curves.get("val_accuracy"):
                metrics["source_accuracy"] = max(stage.curves["val_accuracy"])  # of the kept epoch
        for domain, name in ACTIVATIONS.items():
            if measure := self.measured(domain):
                metrics[name] = measure.facts["nonzero_percent"]
        return metrics

    @cached_property
    def measures(self) -> dict[str, float]:
        """The metrics, and the totals that their ratios come from."""
        if self.accuracies is None:
            return {}
        recalls = {n: float(np.nanmean(e)) for n, e in self.scores.items() if n.startswith(RECALL)}
        return self.metrics | {
            **recalls,
            "train_flops": float(_cost(self.stages, _TRAIN)[1]),
            "adaptation_flops": float(_cost(self.stages, _ADAPT + _EVAL)[1]),
            "adaptation_seconds": _cost(self.stages, _ADAPT + _EVAL)[0],
        }


Pair = tuple[CellResult, CellResult]


def is_measure(name: str) -> bool:
    return name in MEASURES or is_score(name)


def is_score(name: str) -> bool:
    """Whether each episode has a value of it."""
    return name in ("accuracy", *SCORES) or name.startswith((RECALL, INFLUENCE))


def with_class_names(
    scores: Mapping[str, NDArray[np.float64]], classes: Sequence[str]
) -> dict[str, NDArray[np.float64]]:
    """The store knows a class by its number alone, since a renamed folder keeps its results."""
    return {
        re.sub(rf"(?<={RECALL})\d+$", lambda label: classes[int(label[0])], name): each
        for name, each in scores.items()
        if not np.isnan(each).all()
    }


def met_same_episodes(one: CellResult, other: CellResult) -> bool:
    digest = one.fact("episodes_digest")
    return digest is not None and digest == other.fact("episodes_digest")


def has_fixed_weights(cell: CellResult) -> bool:
    is_given = any(each.kind == "weights" and "seed" not in each.settings for each in cell.stages)
    return is_given and not cell.measures["train_flops"]


def groups(
    cells: Iterable[CellResult], key: Sequence[str] | Callable[[CellResult], Hashable]
) -> dict[Any, list[CellResult]]:
    """By their values of some axes, or by a function, in order of first appearance."""
    found: dict[Hashable, list[CellResult]] = {}
    for cell in cells:
        found.setdefault(key(cell) if callable(key) else cell.at(key), []).append(cell)
    return found


def values_of(cells: Iterable[CellResult], setting: str) -> list[Value]:
    """Each once, in order of first appearance."""
    return list(dict.fromkeys(cell.settings[setting] for cell in cells))


def seen_by(cells: Iterable[CellResult]) -> list[str]:
    """All that any of them `saw`."""
    return list(dict.fromkeys(words for cell in cells for words in cell.saw))


def over_seeds(cells: Sequence[CellResult], metric: str) -> list[float] | None:
    """The mean within each seed, or None unless every cell has the metric."""
    if not cells or not all(metric in cell.measures for cell in cells):
        return None
    return [fmean(c.measures[metric] for c in seed) for seed in groups(cells, ["seed"]).values()]


def mean_accuracy(cells: Sequence[CellResult]) -> float:
    return fmean(cell.metrics["accuracy"] for cell in cells)


def differ_in_training(cells: Sequence[CellResult]) -> bool:
    """By FLOPs, since seconds always differ."""
    return any(abs(cell.metrics.get("train_flops_overhead", 1) - 1) > 0.01 for cell in cells)


def spell_all(values: Mapping[str, object]) -> str:
    return "/".join(spell(axis, value) for axis, value in values.items())


def spell(axis: str, value: object) -> str:
    """One axis value as it reads in a name."""
    if axis in ("norm", "method", "target", "backbone", "arm"):
        return str(value)
    forms = {"shots": "{}-shot", "ways": "{}-way", "seed": "seed-{}"}
    return forms.get(axis, axis + "={}").format(value)


def charged_as(stage: Manifest) -> str:
    """Episodic training reads no target, so it is base training, whatever its place in a chain."""
    return "pretrain" if stage.kind == "adapt" and "images" not in stage.parents else stage.kind


def _charged(stages: Iterable[Manifest], kinds: tuple[str, ...]) -> Stages:
    return [stage for stage in stages if charged_as(stage) in kinds]


def _cost(stages: Iterable[Manifest], kinds: tuple[str, ...]) -> tuple[float, int]:
    """Seconds and FLOPs."""
    charged = _charged(stages, kinds)
    seconds = float(sum(stage.seconds for stage in charged))
    return seconds, sum(stage.work.flops for stage in charged)
