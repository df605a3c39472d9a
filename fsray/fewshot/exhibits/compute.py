"""Every arm's accuracy against all the arithmetic behind it."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from fsray.errors import counted
from fsray.fewshot.results.cell import SAW_UNLABELLED, FewShotResult, mean_accuracy
from fsray.fewshot.results.record import FewShotRecord
from fsray.report import wording
from fsray.report.exhibits import drawing
from fsray.report.exhibits.drawing import COLOURS, Chart
from fsray.results.cells import groups, over_seeds

_FEWEST_METHODS = 6  # with fewer, the figure of overheads tells them apart
_MOST_ARMS = 80
_ROW_INCHES, _PLOT_INCHES = 0.135, 2.2
# An arm is coloured by the first of these that it saw.
_KINDS = ("class names", "other queries", SAW_UNLABELLED)


def accuracy_against_compute(record: FewShotRecord) -> Iterator[Chart]:
    axes = record.varied_arm_axes
    tasks = len(groups(record.cells, ["target", "shots"]))
    every = groups(record.cells, axes).values()
    arms = [
        arm
        for arm in every
        if over_seeds(arm, "accuracy") and len(groups(arm, ["target", "shots"])) == tasks
    ]
    if len({arm[0].experiment.method_name for arm in arms}) < _FEWEST_METHODS:
        return
    shown = sorted(arms, key=mean_accuracy, reverse=True)[:_MOST_ARMS]
    episodes = max(len(cell.by_episode["accuracy"]) for arm in shown for cell in arm)
    rows = math.ceil(len(shown) / 2)
    heights = [2 * _PLOT_INCHES, rows * _ROW_INCHES]
    figure = drawing.new_figure(drawing.WIDTH, sum(heights) + 0.8)
    panel, key = figure.subplots(2, height_ratios=heights)
    key.set_axis_off()
    for place, arm in enumerate(shown):
        colour = COLOURS[_kind(arm)]
        flops = fmean(_flops(cell, episodes) + record.search_cost(cell.axes).flops for cell in arm)
        point = flops, mean_accuracy(arm)
        panel.plot(*point, "o", color=colour, markersize=10, mfc="white", alpha=0.9)
        panel.text(*point, str(place + 1), color=colour, size=6, ha="center", va="center_baseline")
        name = wording.arm_name(arm, axes)
        at = place // rows / 2 - 0.05, 1 - (place % rows + 0.5) / rows
        key.text(*at, f"{place + 1:>2}  {name}", color=colour, size=7, va="center")
    panel.set(xscale="log", xlabel="FLOPs of a cell", ylabel="accuracy, %")
    legend = {
        f"saw {_KINDS[kind - 1]}" if kind else "saw the support set alone": {
            **{"color": COLOURS[kind], "marker": "o", "mfc": "white", "linestyle": "none"}
        }
        for kind in sorted(set(map(_kind, shown)))
    }
    drawing.add_legend(figure, legend)
    has_fixed, lacking = any(e[0].has_fixed_weights for e in shown), len(every) - len(arms)
    caption = (
        "Means over targets, shot counts and seeds, numbered from the most accurate. FLOPs are "
        f"those of any search, training, adaptation and {counted(episodes, 'episode')}. The cost "
        "of an arm with fewer episodes is scaled up to that number."
        + (" The training of fixed weights is not counted." if has_fixed else "")
        + (f" Arms that lack a result for some task are not drawn: {lacking}." if lacking else "")
        + drawing.only_first(len(shown), len(arms), "arms")
    )
    yield Chart("accuracy_against_compute", "Accuracy against compute", caption, figure)


def _flops(cell: FewShotResult, episodes: int) -> float:
    evaluating = sum(each.work.flops for each in cell.stages if each.kind == "evaluate")
    more = evaluating * (episodes / len(cell.by_episode["accuracy"]) - 1)
    return cell.measures["train_flops"] + cell.measures["adaptation_flops"] + more


def _kind(arm: Sequence[FewShotResult]) -> int:
    return next((number for number, words in enumerate(_KINDS, 1) if words in arm[0].saw), 0)
