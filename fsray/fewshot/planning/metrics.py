"""The metrics that come from stored predictions: the stages and the files that they need."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from fsray.engine.stage import Node
from fsray.errors import InputError
from fsray.fewshot.parts.declaration import Registered
from fsray.fewshot.parts.registry import part_with, registered
from fsray.fewshot.results.metric_names import MEASURES
from fsray.fewshot.results.predictions import LOGITS_FILE, PREDICTIONS_FILE
from fsray.fewshot.settings import ALL, Experiment
from fsray.fewshot.stages.metric import OwnMetric

# An evaluation has these two scores if it has their file.
_SHIPPED = {"auroc": LOGITS_FILE, "worst_class_accuracy": PREDICTIONS_FILE}
_COLUMNS = (
    *("status", "run_id", "preset", "device", "error", "saw", "episode", "head"),
    *("ran_transductive", "validation_labels", *Experiment.model_fields),
)


@dataclass(frozen=True)
class Derived:
    own: dict[str, Registered] = field(default_factory=dict)
    shipped: frozenset[str] = frozenset()

    @classmethod
    def of(cls, named: Collection[str], with_all_own: bool) -> Self:
        own = {
            name: each
            for name, each in registered("metric").items()
            if with_all_own or name in named
        }
        for name, each in own.items():
            if name in _COLUMNS or (name in MEASURES and name not in _SHIPPED):
                raise InputError(f"The {each} has the name of one of fsray's columns. Rename it.")
        return cls(own, frozenset(_SHIPPED.keys() & named))

    @property
    def files(self) -> frozenset[str]:
        """The files that each evaluation must have."""
        return frozenset([LOGITS_FILE] if self.own else map(_SHIPPED.__getitem__, self.shipped))

    def nodes(self, evaluation: Node, experiment: Experiment) -> list[Node]:
        parts = (part_with(e, e.settings_in(experiment.of_parts)) for e in self.own.values())
        are_folds = experiment.shots == ALL or experiment.has_fixed_split
        stages = (OwnMetric(metric=each, are_folds=are_folds) for each in parts)
        return [Node(stage, {"evaluation": evaluation}) for stage in stages]
