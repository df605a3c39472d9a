"""How a few-shot study's figures and tasks read."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from fsray.fewshot.results.cell import TIME_RATIOS, FewShotResult, spell
from fsray.fewshot.settings import ALL
from fsray.report import wording
from fsray.results.cells import over_seeds, values_of


def entry(cells: Sequence[FewShotResult], metric: str, is_main: bool = False) -> str:
    """A cost has no spread. One cell's main score has the interval over its episodes."""
    is_main |= metric == "accuracy"
    text = wording.entry(cells, metric, 2 if is_main else 1)
    if metric in TIME_RATIOS or not (means := over_seeds(cells, metric)):
        return text
    if metric.endswith("overhead"):
        return wording.ratio(fmean(means))
    if metric.endswith("seconds"):
        return wording.seconds(fmean(means))
    if metric.endswith("flops"):
        return f"{fmean(means):.2e}"
    if is_main and len(cells) == 1 and (scores := cells[0].by_episode.get(metric)) is not None:
        return f"{text} ± {1.96 * np.nanstd(scores) / np.sqrt(np.isfinite(scores).sum()):.2f}"
    return text


def episode_counts(cells: Iterable[FewShotResult]) -> str:
    """Such as `600 episodes`, `100 or 600 episodes`, or `a pooled cross-validation`."""
    experiments = [cell.experiment for cell in cells]
    counts = sorted({each.episodes for each in experiments if each.shots != ALL})
    texts = []
    if counts:
        texts.append("1 episode" if counts == [1] else f"{' or '.join(map(str, counts))} episodes")
    if any(each.shots == ALL for each in experiments):
        texts.append("a pooled cross-validation")
    return " or ".join(texts)


def task_name(cells: Sequence[FewShotResult]) -> str:
    """Such as `5-way 1-shot`, with only what these cells have in common."""
    values = {axis: values_of(cells, axis) for axis in ("ways", "shots")}
    return " ".join(spell(axis, each[0]) for axis, each in values.items() if len(each) == 1)
