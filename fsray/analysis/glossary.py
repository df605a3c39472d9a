"""What the names in a report mean."""

from fsray.analysis.cells import groups
from fsray.analysis.record import StudyRecord

_VALUES = {
    "norm": {
        "bn": "Batch norm, with its learnable scale γ and shift β.",
        "bn_gamma": "Batch norm with the scale γ only.",
        "bn_beta": "Batch norm with the shift β only.",
        "fn": "Feature normalisation: batch norm with neither γ nor β.",
    },
    "feature_wise": {
        "none": "No feature-wise transformation.",
        "ft": "Random scales and shifts of the features in training, of a fixed size θ.",
        "ft_star": "The feature-wise transformation with θ = 1.",
        "lft": "The feature-wise transformation with a learned θ.",
        "searched": "The feature-wise transformation with the θ that a search found.",
    },
}
HEADINGS = {
    "mean": "The mean over the targets within each seed, and then over the seeds.",
    "time": "Seconds of adaptation and evaluation, over the baseline arm's.",
    "FLOPs": "Counted operations of adaptation and evaluation, over the baseline arm's.",
    "train time": "Seconds of base training, over the baseline arm's.",
    "train FLOPs": "Counted operations of base training, over the baseline arm's.",
    "time, 95%": "The interval of that ratio over seeds. If it holds 1, no difference is shown.",
    "also saw": "What the arm had of the target beside the support set.",
    "difference": "Accuracy minus the baseline arm's, in points, paired by seed.",
    "95% interval": "Of the difference over seeds, with no correction for the number of rows.",
    "p": "Of a test on this row alone.",
    "p (Holm)": "Corrected for the number of comparisons in this table.",
    "seeds needed": "How many seeds in all would decide a difference of this size.",
    "episodes alone": "The 95% interval for these very models, without the variance of training.",
    "share of variance": "Of the variance of accuracy among all cells.",
    "ratio": "Over the same cost of the baseline arm.",
}


def meanings(record: StudyRecord) -> dict[str, dict[str, str]]:
    """By axis, of those of its values that have a known meaning."""
    found = {}
    for axis in record.arm_axes:
        known = _VALUES.get(axis, {}) | record.heading.meanings.get(axis, {})
        values = (str(value) for (value,) in groups(record.cells, [axis]))
        if own := {value: known[value] for value in values if value in known}:
            found[axis] = own
    return found
