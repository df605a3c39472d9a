"""A few-shot cell's result: its episodes' scores, and the costs of its stages."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fsray.errors import counted
from fsray.fewshot.data.dataset import Dataset
from fsray.fewshot.data.scoring import INFLUENCE, RECALL
from fsray.fewshot.dotted import experiment_from
from fsray.fewshot.results.metric_names import ACTIVATIONS, SCORES, ignores_confidence, is_score
from fsray.fewshot.settings import ALL, STANDING_AXES, STEP_AXES, Experiment
from fsray.results.cells import CellResult, mean_of
from fsray.settings import Value
from fsray.stats.timings import Stages, timed_alike
from fsray.store.manifest import Manifest

KINDS = ("images", "weights", "pretrain", "adapt", "features", "measure", "evaluate", "metric")

# Every cell reads the other settings that are in no group.
_READ_BY_SOME = {
    *("source", "validation", "transductive", "class_names", "prompts"),
    *("classes", "val_shots", "support_seed"),
}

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
class TargetImages:
    """A target's labels and groups, which are enough to draw a cell's episodes again."""

    labels: list[int]
    groups: list[int] | None
    classes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        groups = None if dataset.groups is None else dataset.groups.tolist()
        return cls(dataset.labels.tolist(), groups, dataset.classes)


@dataclass(frozen=True, eq=False)
class FewShotResult(CellResult):
    # A result's key knows data by content, and not how a method is spelled.
    NAMES = ("source", "target", "backbone", "norm", "method", "arm", "measure", *STEP_AXES)
    FORMS: ClassVar[Mapping[str, str]] = {
        **CellResult.FORMS,
        **dict.fromkeys(("norm", "method", "target", "backbone"), "{}"),
        **{"shots": "{}-shot", "ways": "{}-way"},
    }
    MARKED_AXES = ("method", "head", "training", "adaptation")
    MARK_NOTE = "Transductive: a query's prediction depends on the other queries."

    accuracies: NDArray[np.float64] | None = None
    scores: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)  # of each episode
    images: TargetImages | None = None  # of its target, with fixed weights or all classes

    @classmethod
    def used_settings(
        cls, settings: Mapping[str, Value], reads: Sequence[str] | None
    ) -> dict[str, Value]:
        from fsray.fewshot.results.theta import FT_STAR, THETAS

        unread = () if reads is None else _READ_BY_SOME.difference(reads)
        used = {k: v for k, v in super().used_settings(settings, reads).items() if k not in unread}
        if settings.get("feature_wise") == "ft_star":  # it has a θ of its own
            used = {key: value for key, value in used.items() if not key.startswith("ft.")}
            used |= {f"ft.{name}": value for name, value in zip(THETAS, FT_STAR, strict=True)}
        return used

    @classmethod
    def curves_of(cls, stage: Manifest) -> str:
        names = {"pretrain": "training", "adapt": "adaptation", "evaluate": "head"}
        return names.get(charged_as(stage), "")

    @cached_property
    def experiment(self) -> Experiment:
        of_the_arm = (each for each in self.settings.items() if each[0] not in STANDING_AXES)
        test = dict(zip(STANDING_AXES, self.at(STANDING_AXES), strict=True))
        return _experiment(*of_the_arm).model_copy(update=test)

    @property
    def sole_name(self) -> str:
        return self.experiment.method_name

    @property
    def last_stage(self) -> Manifest:
        return next(stage for stage in self.stages if stage.kind == "evaluate")

    @cached_property
    def by_episode(self) -> dict[str, NDArray[np.float64]]:
        """Each score by episode: values that vary as the results do, and average to the score."""
        return {
            name: each + self.scores.get(INFLUENCE + name, 0)
            for name, each in self._scores.items()
            if not name.startswith(INFLUENCE)
        }

    @property
    def _scores(self) -> dict[str, NDArray[np.float64]]:
        """The stored scores. Without any, classes had equal queries, so accuracy is balanced."""
        if self.accuracies is None:
            return {}
        return {"accuracy": self.accuracies, "balanced_accuracy": self.accuracies, **self.scores}

    @property
    def has_drawn_episodes(self) -> bool:
        """False for the blocks of a fixed split, and for the folds of a cross-validation."""
        return not (self.experiment.has_fixed_split or self.experiment.shots == ALL)

    def half_width(self, metric: str) -> float:
        """Half of a score's 95% interval for this one model. Over episodes it is the papers'."""
        scores = self.by_episode[metric]
        count = int(np.isfinite(scores).sum())
        if self.has_drawn_episodes:
            return float(1.96 * np.nanstd(scores) / np.sqrt(count))
        from scipy import special  # which the GPU benchmark's machine may lack

        # Folds are few, and a test set of few patients has as few blocks.
        reach = special.stdtrit(count - 1, 0.975) * np.nanstd(scores)
        return float(reach / np.sqrt(count - 1)) if count > 1 else np.nan

    @property
    def own_metrics(self) -> dict[str, Manifest]:
        """The stages of the user's metrics, by name."""
        return {e.settings["metric"]["name"]: e for e in self.stages if e.kind == "metric"}

    def fact(self, name: str) -> Any:
        """What the `evaluate` stage reported, or None."""
        return next((s.facts.get(name) for s in self.stages if s.kind == "evaluate"), None)

    @property
    def saw(self) -> list[str]:
        """What it saw of the target besides the support set and the query itself."""
        is_adapted = any(charged_as(stage) == "adapt" for stage in self.stages)
        seen = [words for fact, words in _SEEN.items() if self.fact(fact)]
        if labels := self.validation_labels:
            seen.append(counted(labels, "validation label"))
        return [SAW_UNLABELLED, *seen] if is_adapted else seen

    @property
    def validation_labels(self) -> int:
        """How many validation labels of a fixed split its head or its search chose by."""
        if not self.stages or not (self.fact("validated") or self.tuned_on is not None):
            return 0
        return int(self.last_stage.settings.get("sampler", {}).get("val_labels", 0))

    @property
    def is_marked(self) -> bool:
        return bool(self.fact("transductive"))

    @property
    def has_fixed_weights(self) -> bool:
        is_given = any(e.kind == "weights" and "seed" not in e.settings for e in self.stages)
        return is_given and not self.measures["train_flops"]

    def repeats(self, other: Self, metric: str = "") -> bool:
        """Whether the two are one computation, even if their keys differ by an unread setting.

        That shows in equal accuracies in every episode, unless all are perfect. Costs are then
        their own, and equal predictions can come with other confidences.
        """
        if self.result_key == other.result_key:
            return True
        if (
            not ignores_confidence(metric)
            or metric in self.own_metrics
            or self.accuracies is None
            or other.accuracies is None
        ):
            return False
        own, others = self.by_episode["accuracy"], other.by_episode["accuracy"]
        return np.array_equal(own, others) and self.accuracies.min() < 100

    def gains_from_seeds(self, metric: str) -> bool:
        """Whether seeds are the sample. With fixed weights, the images are."""
        return self.experiment.has_fixed_split or not (is_score(metric) and self.has_fixed_weights)

    @classmethod
    def sampling(
        cls, pairs: Sequence[tuple[Self, Self]], metric: str, weights: Sequence[float] = ()
    ) -> dict[str, float]:
        from fsray.fewshot.results.image_sampling import image_noise

        return {"exact": "flops" in metric, **image_noise(pairs, metric, weights)}

    @classmethod
    def remarks(cls, pairs: Sequence[tuple[Self, Self]], metric: str) -> Iterator[str]:
        cells = [cell for pair in pairs for cell in pair]
        if metric.startswith("adaptation"):
            yield "these costs come from fitting many episodes at once, unlike a paper's timings"
        if not is_score(metric):
            return
        if any(cell.is_marked for cell in cells):
            yield "some cells are transductive"
        if any(a.stages and b.stages and not met_same_episodes(a, b) for a, b in pairs):
            yield "the arms met different episodes, and are paired by seed only"
        if all(cell.experiment.has_fixed_split for cell in cells):
            is_drawn = all(cell.experiment.support_seed == "same" for cell in cells)
            support = "new support sets" if is_drawn else "this one support set"
            yield f"the test is for {support}, and new test images of the same kind"
        elif {cell.has_fixed_weights for cell in cells if cell.stages} == {True}:
            is_general = cls.sampling(pairs, metric)["image_variance"] > 0
            scope = "new images of the same kind" if is_general else "these images only"
            yield "the weights are fixed, so the seeds do not measure the variance of base training"
            yield f"the test is for {scope}"
        elif any(one.has_fixed_weights and other.has_fixed_weights for one, other in pairs):
            yield "only some of its cells have fixed weights, so the test is for these images only"

    def measured(self, domain: str) -> Manifest | None:
        """The `measure` stage on the `source` or the `target` images."""
        measures = (stage for stage in self.stages if stage.kind == "measure")
        return next((stage for stage in measures if stage.settings.get("domain") == domain), None)

    def charged(self, stages: Stages, measure: str) -> Stages:
        return _charged(stages, _TIMES[measure]) if measure in _TIMES else []

    def is_time_ratio(self, measure: str) -> bool:
        return measure in TIME_RATIOS

    def computing(self, stages: Stages) -> Stages:
        return [stage for stage in stages if stage.kind in _COMPUTING]

    @property
    def seconds(self) -> float:
        return _cost(self.stages, _ADAPT + _EVAL)[0]

    @property
    def curves(self) -> dict[str, list[float]]:
        """The curves of its head in the first episode."""
        return self.last_stage.curves if self.stages else {}

    @property
    def tags(self) -> dict[str, str]:
        tags = {"fsray.transductive": "true"} if self.is_marked else {}
        for stage in self.stages:
            if stage.kind == "measure":
                tags[f"fsray.stage.measure_{stage.settings.get('domain', 'domains')}"] = stage.key
            elif stage.kind == "metric":  # a tag, unlike a param, can follow an edit
                metric = stage.settings["metric"]
                tags[f"fsray.metric.{metric['name']}"] = json.dumps(metric)
            elif stage.kind != "images":
                if earlier := tags.get(f"fsray.stage.{stage.kind}"):  # episodes, then an adaptation
                    tags["fsray.stage.training"] = earlier
                tags[f"fsray.stage.{stage.kind}"] = stage.key
                if "images" in stage.parents:
                    role = "source" if stage.kind == "pretrain" else "target"
                    tags[f"fsray.stage.{role}_images"] = stage.parents["images"]
                if "source" in stage.parents:
                    tags["fsray.stage.source_images"] = stage.parents["source"]
        return tags

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Scores and costs. A shared stage is charged in full; a meaningless ratio is left out."""
        if self.accuracies is None:
            return {}
        metrics = {
            "accuracy": float(self.accuracies.mean()),
            "ci95": self.half_width("accuracy"),
            "train_seconds": _cost(self.stages, _TRAIN)[0],
            "adapt_seconds": _cost(self.stages, _ADAPT)[0],
            "eval_seconds": _cost(self.stages, _EVAL)[0],
        }
        named = (name for name in (*SCORES, *self.own_metrics) if name in self._scores)
        metrics |= {name: float(np.nanmean(self._scores[name])) for name in named}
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
            "adaptation_seconds": self.seconds,
        }


@lru_cache(maxsize=1024)  # validating is slow, and an arm's cells share nearly all settings
def _experiment(*settings: tuple[str, Value]) -> Experiment:
    return experiment_from(dict(settings))


def with_class_names(
    scores: Mapping[str, NDArray[np.float64]], classes: Sequence[str]
) -> dict[str, NDArray[np.float64]]:
    """Names the scores' classes. The store has numbers, so a renamed folder keeps its results."""
    return {
        re.sub(rf"(?<={RECALL})\d+$", lambda label: classes[int(label[0])], name): each
        for name, each in scores.items()
        if not np.isnan(each).all()
    }


def met_same_episodes(one: FewShotResult, other: FewShotResult) -> bool:
    digest = one.fact("episodes_digest")
    return digest is not None and digest == other.fact("episodes_digest")


def mean_accuracy(cells: Sequence[FewShotResult]) -> float:
    return mean_of(cells, "accuracy")


def differ_in_training(cells: Sequence[FewShotResult]) -> bool:
    """Whether some cell's training differs from the baseline's in FLOPs. Seconds always do."""
    return any(abs(cell.metrics.get("train_flops_overhead", 1) - 1) > 0.01 for cell in cells)


spell_all = FewShotResult.spell


def spell(axis: str, value: object) -> str:
    return spell_all({axis: value})


def charged_as(stage: Manifest) -> str:
    """The kind that a stage's cost counts under. Episodic training counts as base training."""
    return "pretrain" if stage.kind == "adapt" and "images" not in stage.parents else stage.kind


def _charged(stages: Iterable[Manifest], kinds: tuple[str, ...]) -> Stages:
    return [stage for stage in stages if charged_as(stage) in kinds]


def _cost(stages: Iterable[Manifest], kinds: tuple[str, ...]) -> tuple[float, int]:
    """The seconds and FLOPs of the stages of these kinds."""
    charged = _charged(stages, kinds)
    seconds = float(sum(stage.seconds for stage in charged))
    return seconds, sum(stage.work.flops for stage in charged)
