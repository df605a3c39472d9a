"""How figures and arms read, the same in every table and on every page."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import pandas as pd

from fsray.errors import first_few
from fsray.fewshot.settings import ALL
from fsray.results.cells import (
    TIME_RATIOS,
    CellResult,
    groups,
    over_seeds,
    spell,
    spell_all,
    values_of,
)
from fsray.results.time_ratios import time_ratio
from fsray.stats.paired import ALPHA, FEWEST_SEEDS, why_untested
from fsray.stats.power import MOST_SEEDS, POWER
from fsray.stats.timings import ran_unlike

_METHOD_AXES = ("method", "head", "training", "adaptation")
ABSENT = "\N{EN DASH}"
TRANSDUCTIVE = "†"
TRANSDUCTIVE_NOTE = (
    f"{TRANSDUCTIVE} Transductive: a query's prediction depends on the other queries."
)
_OTHER_DEVICE = "‡"
OTHER_DEVICE_NOTE = (
    f"{_OTHER_DEVICE} For at least one seed, this arm and the baseline arm ran on different kinds "
    "of device, or under different versions of torch or timm."
)
SAW_NOTE = (
    "Also saw: what an arm knew about the target besides the support set. That can be the target's "
    "unlabelled images, the episode's other queries, the prior that classes have equal counts of "
    "queries, groups of queries that were formed by their true classes, or the class names."
)
TIME_RATIO_NOTE = (
    "A ratio of times is a geometric mean, with its 95% t interval over seeds. If it was timed "
    "once, or its interval includes 1, it does not show that an arm is slower or faster."
)
TIMED_ALIKE = (
    "by the same command, on the same kind of device, with the same number of threads and of "
    "trials at a time"
)
TEST = "a paired t test and a sign test over seeds"
TEST_NOTE = (
    "p is the larger of the two-sided t test's and the one-sided sign test's, so it takes "
    f"{FEWEST_SEEDS} seeds to get below {ALPHA}. The worst seed is the one that speaks most "
    "against the mean."
)
SEEDS_NEEDED_NOTE = (
    f"Seeds needed: how many fresh seeds would pass the corrected test {POWER:.0%} of the time, "
    "if the difference and its spread stay as they are. With few seeds, this is only a rough guide."
)
LOOKS_NOTE = (
    "Seeds were added while the results were watched. The intervals and p values allow for testing "
    "after every seed, and stay valid if more seeds are added with --until-resolved."
)
NEW_IMAGES_NOTE = (
    "Where both arms have fixed weights, the images are the sample: intervals and p values hold "
    "for new images of the same kind. They come from the t test alone, with any number of seeds."
)


def entry(cells: Sequence[CellResult], metric: str = "accuracy") -> str:
    """A mean over the seeds that happened to finish would not compare with its neighbours."""
    for status in ("failed", "unfinished"):
        if count := sum(cell.status == status for cell in cells):
            return status if count == len(cells) else f"{status} {count}/{len(cells)}"
    if metric in TIME_RATIOS:
        value, sureness = ratio_entries(cells, metric)
        return f"{value} ({sureness})" if sureness else value or ABSENT
    means = over_seeds(cells, metric)
    if means is None:
        return ABSENT
    if form := _cost_form(metric):
        return form(fmean(means))
    digits = 2 if metric == "accuracy" else 1
    text, is_one_accuracy = mean_and_spread(means, digits), metric == "accuracy" and len(cells) == 1
    return f"{text} ± {cells[0].metrics['ci95']:.2f}" if is_one_accuracy else text


def ratio_entries(cells: Sequence[CellResult], metric: str) -> tuple[str, str]:
    """A ratio of times and its interval."""
    found = time_ratio(cells, metric)
    if found is None:
        return "", ""
    if found.interval:
        lacks_seeds = found.seeds < len(groups(cells, ["seed"]))
        ends = " to ".join(ratio(end).removesuffix("×") for end in found.interval)
        return ratio(found.value), ends + f", n={found.seeds}" * lacks_seeds
    return ratio(found.value), "" if found.is_exact else "timed once"


def mean_and_spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if values[1:] else "")


def ratio(value: float) -> str:
    if value < 0.1:
        return f"{value:.2g}×"
    return f"{value:.2f}×" if value < 100 else f"{value:,.0f}×"


def _cost_form(metric: str) -> Callable[[float], str] | None:
    if metric.endswith("overhead"):
        return ratio
    if metric.endswith("seconds"):
        return lambda seconds: f"{seconds:,.0f}" if seconds >= 100 else f"{seconds:.3g}"
    return "{:.2e}".format if metric.endswith("flops") else None


def signed(value: float, digits: int = 2) -> str:
    if math.isnan(value):
        return ABSENT
    return (f"{value:+z.{digits}f}" if abs(value) < 1e6 else f"{value:+.2e}").replace("-", "−")


def interval(low: float, high: float, digits: int = 2) -> str:
    return ABSENT if math.isnan(low) else f"{signed(low, digits)} to {signed(high, digits)}"


def p_value(p: float) -> str:
    """Rounding must not carry a p across the level."""
    if math.isnan(p):
        return ABSENT
    if p < 0.001:
        return "<0.001"
    return f"{min(p, ALPHA - 0.001) if p < ALPHA else p:.3f}"


def seeds_needed(count: float) -> str:
    if math.isnan(count):
        return ""
    return f"over {MOST_SEEDS:,}" if math.isinf(count) else f"{count:.0f}"


def difference_entries(row: Mapping[Any, Any], digits: int = 2) -> dict[str, str]:
    """A row of paired differences, by heading."""
    entries = {
        "difference": signed(row["difference"], digits),
        "95% interval": interval(row["low"], row["high"], digits),
        "worst seed": signed(row["worst"], digits),
        "p": p_value(row["p"]),
        "p (Holm)": p_value(row["p_holm"]),
        "seeds": f"{row['seeds']}"
        + (f" of {row['seeds'] + row['missing']}" * (row["missing"] > 0)),
        "seeds needed": seeds_needed(row["seeds_needed"]),
    }
    if "these_images_p" in row:
        entries["these images only"] = interval(row["these_images_low"], row["these_images_high"])
    if "is_negligible" in row:
        entries["negligible"] = "yes" * row["is_negligible"]
    return entries


def untested_notes(differences: pd.DataFrame) -> list[str]:
    untested = differences[differences["p"].isna()]
    reasons = map(why_untested, untested.to_dict("records"))
    return [f"No p value: {why}." for why in dict.fromkeys(reasons)]


def labels(cells: Sequence[CellResult], axes: Sequence[str]) -> list[str]:
    """The label columns of a row. A table with no such column marks its block's title."""
    texts = [str(cells[0].settings[axis]) for axis in axes]
    if texts:
        texts[next((axes.index(each) for each in _METHOD_AXES if each in axes), -1)] += mark(cells)
    return texts


def arm_name(cells: Sequence[CellResult], axes: Iterable[str]) -> str:
    """Cells that span several methods, as those of one norm do, are marked only if all are."""
    first = cells[0].settings
    name = spell_all({axis: first[axis] for axis in axes}) or cells[0].experiment.method_name
    return name + min(map(mark, groups(cells, _METHOD_AXES).values()))


def mark(cells: Iterable[CellResult]) -> str:
    return f" {TRANSDUCTIVE}" if any(cell.fact("transductive") for cell in cells) else ""


def marks_note(cells: Iterable[CellResult]) -> list[str]:
    return [TRANSDUCTIVE_NOTE] if mark(cells) else []


def device_mark(cells: Sequence[CellResult]) -> str:
    is_mixed = any(ran_unlike(each.stages, each.baseline_stages) for each in cells)
    return f" {_OTHER_DEVICE}" * is_mixed


def episode_counts(cells: Iterable[CellResult]) -> str:
    """Such as `600 episodes`, `100 or 600 episodes`, or `a pooled cross-validation`."""
    experiments = [cell.experiment for cell in cells]
    counts = sorted({each.episodes for each in experiments if each.shots != ALL})
    texts = []
    if counts:
        texts.append("1 episode" if counts == [1] else f"{' or '.join(map(str, counts))} episodes")
    if any(each.shots == ALL for each in experiments):
        texts.append("a pooled cross-validation")
    return " or ".join(texts)


def first_seeds(count: int) -> str:
    return "first seed" if count == 1 else f"first {count} seeds"


def scope(values: Mapping[str, Iterable[object]], limit: int = 5) -> str:
    """Such as `target eurosat, isic; shots 1, 5`, with up to `limit` values of each setting."""
    return "; ".join(f"{key} {first_few(map(str, each), limit)}" for key, each in values.items())


def task_name(cells: Sequence[CellResult]) -> str:
    """Such as `5-way 1-shot`, with only what these cells have in common."""
    values = {axis: values_of(cells, axis) for axis in ("ways", "shots")}
    return " ".join(spell(axis, each[0]) for axis, each in values.items() if len(each) == 1)
