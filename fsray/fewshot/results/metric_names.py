"""The built-in few-shot metrics by name: their units, directions and kinds."""

from fsray.fewshot.data.scoring import INFLUENCE, OF_HALVES, RECALL
from fsray.study.metrics import Metric, split_direction

ACCURACY = Metric("accuracy", unit="%")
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
SCORES = (
    *("balanced_accuracy", "macro_f1", "calibration_error", "worst_class_accuracy", "auroc"),
    *OF_HALVES,
)
MEASURES = (*METRICS, *TOTALS, *ACTIVATIONS.values(), "source_accuracy", *SCORES)
_OF_WHOLE_CELLS = set(MEASURES) - {"accuracy", *SCORES}
_OF_PREDICTED_CLASSES = (
    "accuracy",
    "ci95",
    "balanced_accuracy",
    "macro_f1",
    "worst_class_accuracy",
    *OF_HALVES,
)


def metric_named(text: str) -> Metric:
    """A built-in metric by its name. By default accuracies are raised and costs lowered."""
    name, is_higher = split_direction(text)
    is_percent = name.endswith("accuracy") or is_score(name)
    if is_higher is None:
        is_higher = is_percent and name != "calibration_error"
    return Metric(name, is_higher, "%" if is_percent else "")


def is_measure(name: str) -> bool:
    return name in MEASURES or name.startswith((RECALL, INFLUENCE))


def is_score(name: str) -> bool:
    """Whether each episode has a value of that metric, as it has of any of the user's."""
    return name not in _OF_WHOLE_CELLS


def ignores_confidence(name: str) -> bool:
    """Whether a metric follows from the predicted classes alone."""
    return name in _OF_PREDICTED_CLASSES or name.startswith(RECALL)
