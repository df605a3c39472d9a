"""What the names in a report mean."""

from fsray.results.record import StudyRecord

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
    "time": "Seconds of adaptation and evaluation, divided by the baseline arm's.",
    "FLOPs": "Counted operations of adaptation and evaluation, divided by the baseline arm's.",
    "train time": "Seconds of base training, divided by the baseline arm's.",
    "train FLOPs": "Counted operations of base training, divided by the baseline arm's.",
    "time, 95%": (
        "The 95% interval of the time ratio over seeds. If it includes 1, the arm is not shown to "
        "be slower or faster."
    ),
    "also saw": "What the arm knew about the target besides the support set.",
    "difference": "Accuracy minus the baseline arm's, in points, paired by seed.",
    "95% interval": (
        "The interval of the difference over seeds. It is not corrected for the number of rows."
    ),
    "p": "The p value of a test on this row alone.",
    "p (Holm)": "The p value, corrected for the number of comparisons in this table.",
    "seeds needed": "How many seeds in all would decide a difference of this size.",
    "episodes alone": "The 95% interval for these very models, without the variance of training.",
    "share of variance": "This row's share of the variance of accuracy among all cells.",
    "ratio": "This cost divided by the same cost of the baseline arm.",
}


def meanings(record: StudyRecord) -> dict[str, dict[str, str]]:
    """By axis, of those of its values that have a known meaning."""
    found = {}
    for axis in record.arm_axes:
        known = _VALUES.get(axis, {}) | record.heading.meanings.get(axis, {})
        values = map(str, record.values[axis])
        if own := {value: known[value] for value in values if value in known}:
            found[axis] = own
    return found
