"""For a study with `ways=all`: the answer, the arms, the labels needed, and what gets confused."""

import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from fsray.errors import counted, first_few
from fsray.fewshot.data.all_classes import FOLDS
from fsray.fewshot.results.cell import FewShotResult, spell_all
from fsray.fewshot.results.own_classes import METRIC, Ranking, rankings, score, shots_of
from fsray.fewshot.results.record import FewShotRecord
from fsray.fewshot.settings import ALL
from fsray.report import wording
from fsray.report.exhibits import drawing
from fsray.report.exhibits.drawing import COLOURS, MARKERS, Chart
from fsray.report.table import Block, Table
from fsray.results.record import PRIVATE
from fsray.stats.paired import ALPHA

_MOST_CLASSES, _MOST_NUMBERED_CLASSES = 40, 15
_COLUMNS = {
    "balanced accuracy": METRIC,
    "accuracy": "accuracy",
    "macro F1": "macro_f1",
    "calibration error": "calibration_error",
}
_MEANINGS = (
    "Balanced accuracy is the mean over classes of the share of a class's images that get their "
    "right label, which is its recall. Macro F1 also counts the images wrongly given a class.",
    "Calibration error is the mean gap between the head's confidence and how often it is right, in "
    "points. Lower is better. `fsray predict` rescales its confidences to narrow that gap.",
)


def answers(record: FewShotRecord) -> Iterator[str]:
    """The report's opening sentences for each target."""
    for ranking in rankings(record.cells):
        best, name = ranking.best, _name(record, ranking.best)
        classes, counts = ranking.confusion
        text = (
            f"On {best[0].axes['target']}, with {_labels(best)}, the best is {name}. On new images "
            f"expect {ranking.estimate(shots_of(best))} over {len(classes)} classes, where chance "
            f"is {ranking.chance:.1f}%."
        )
        if ties := [_name(record, each) for each in ranking.ties()]:
            text += f" Not shown to be worse: {first_few(ties)}."
        elif ranking.ranked[1:]:
            text += " Every other arm is shown to be worse."
        yield text
        if mistakes := _mistakes(ranking):
            truth, said, share, _ = mistakes[0]
            recalls = counts.diagonal() / counts.sum(axis=1).clip(min=1)
            yield (
                f"Its hardest class is {classes[recalls.argmin()]}, with {recalls.min():.0%} "
                f"right. Its commonest mistake is to label {share:.0%} of {truth} as {said}."
            )
        if (goal := record.heading.goal) is not None:
            yield _about_the_goal(record, ranking, goal)


def _about_the_goal(record: FewShotRecord, ranking: Ranking, goal: float) -> str:
    """Says how many labels reach the goal, which takes a whole interval at or above it."""
    estimates = {shots: ranking.estimate(shots) for shots in ranking.levels}
    best = {shots: max(arms, key=score) for shots, arms in ranking.levels.items()}
    reached = min((shots for shots, each in estimates.items() if each.low >= goal), default=None)
    possible = min((shots for shots, each in estimates.items() if each.high >= goal), default=None)
    if possible is None:
        return f"No arm reaches the goal of {goal:g}% with {_labels(ranking.best)}."
    text = f"These images do not show whether the goal of {goal:g}% is reached."
    if reached is not None:
        text = (
            f"The goal of {goal:g}% is first reached with {_labels(best[reached])}, by "
            f"{_name(record, best[reached])}: {estimates[reached]}."
        )
    if possible != reached:
        text += f" It may be reached with {_labels(best[possible])}: {estimates[possible]}."
    return text


def ranking_tables(record: FewShotRecord) -> Iterator[Table]:
    axes, blocks = record.varied_arm_axes, []
    for ranking in rankings(record.cells):
        gaps = [
            [
                wording.signed(-row["difference"]),
                wording.interval(-row["high"], -row["low"]),
                "yes" if row["is_worse"] else "no",
            ]
            for row in ranking.tests().to_dict("records")
        ]
        rows = [
            [*wording.labels(arm, axes), *(_mean(arm, each) for each in _COLUMNS.values()), *gap]
            for arm, gap in zip(ranking.ranked, [[""] * 3, *gaps], strict=True)
        ]
        header = [*axes, *_COLUMNS, "minus the best", "95% interval", "shown worse"]
        title = f"{ranking.best[0].axes['target']}, with {_labels(ranking.best)}"
        blocks.append(Block(title, header, rows, len(axes), frozenset({(0, len(axes))})))
    if blocks:
        notes = [
            *_MEANINGS,
            f"Shown worse: p < {ALPHA} for the balanced accuracy, after Bonferroni's correction.",
            "The highest of several scores is partly luck. What to expect of the best arm on new "
            "images is in the report's answer, which allows for that.",
            *wording.marks_note(record.cells),
        ]
        question = "Every class in every episode, in percent, as the mean over seeds."
        yield Table("The arms, from the best down", question, blocks, notes, name="ranking")


def labels_needed(record: FewShotRecord) -> Iterator[Chart]:
    for number, ranking in _numbered(record):
        arms = ranking.ranked[: len(COLOURS)]
        curves = [ranking.curve(arm) for arm in arms]
        shots = sorted({shots_of(point) for curve in curves for point in curve})
        if len(shots) < 2:
            continue
        figure = drawing.new_figure(drawing.WIDTH, 4)
        panel = figure.subplots()
        for curve, colour, marker in zip(curves, COLOURS, MARKERS, strict=False):
            places = [shots.index(shots_of(point)) for point in curve]
            panel.plot(places, list(map(score, curve)), color=colour, marker=marker, mfc="none")
        for word, level in (("chance", ranking.chance), ("goal", record.heading.goal)):
            if level is not None:
                panel.axhline(level, color="#555", linestyle="--", linewidth=0.8)
                panel.text(0, level, f"{word}, {level:.3g}%", va="bottom", color="#555", size=8)
        panel.set_xticks(range(len(shots)), [ALL if math.isinf(e) else f"{e:g}" for e in shots])
        panel.set(xlabel="labelled images of each class", ylabel="balanced accuracy, %")
        names = (f"{place}. {_name(record, arm)}" for place, arm in enumerate(arms, 1))
        drawing.add_legend(figure, drawing.legend_of(names, mfc="none"))
        caption = (
            "Means over seeds. A class with too few images gives what it has, and keeps a fifth to "
            f"be tested on. `all` is a {FOLDS}-fold cross-validation."
            + drawing.only_first(len(arms), len(ranking.ranked), "arms")
        )
        yield Chart(f"labels_needed{number}", _title("How many labels", ranking), caption, figure)


def confusions(record: FewShotRecord) -> Iterator[Chart | Table]:
    for number, ranking in _numbered(record):
        classes, counts = ranking.confusion
        shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        about = f"{_name(record, ranking.best)}, with {_labels(ranking.best)}"
        yield _matrix(f"confusion{number}", ranking, classes, shares, about)
        if mistakes := _mistakes(ranking):
            yield _pictures(f"{PRIVATE}{number}", record, ranking, mistakes, about)
        sizes = dict(zip(ranking.images.classes, np.bincount(ranking.images.labels), strict=False))
        others = shares - np.diag(shares.diagonal())
        rows = [
            [name, classes[wrong.argmax()] if wrong.any() else "", f"{sizes[name]:,}", f"{own:.1f}"]
            for name, own, wrong in zip(classes, shares.diagonal(), others, strict=True)
        ]
        block = Block("", ["class", "most often taken for", "images", "recall, %"], rows, 2)
        question = f"The share of each class's images that get their right label from {about}."
        title = _title("Each class", ranking)
        yield Table(title, question, [block], [], f"recall{number}", len(rows) > _MOST_CLASSES)


def _matrix(
    name: str, ranking: Ranking, classes: list[str], shares: np.ndarray, about: str
) -> Chart:
    shown = np.sort(np.argsort(shares.diagonal(), kind="stable")[:_MOST_CLASSES])
    names, shares = [classes[at] for at in shown], shares[np.ix_(shown, shown)]
    side = min(drawing.WIDTH, 2.8 + 0.3 * len(shown))
    figure = drawing.new_figure(side, side)
    panel = figure.subplots()
    panel.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    size = 9 if len(shown) <= _MOST_NUMBERED_CLASSES else 6
    panel.set_xticks(range(len(names)), names, rotation=45, ha="right", size=size)
    panel.set_yticks(range(len(names)), names, size=size)
    panel.set(xlabel="predicted", ylabel="true class")
    panel.grid(False)
    for (row, column), share in np.ndenumerate(shares):
        if len(shown) <= _MOST_NUMBERED_CLASSES and share >= 0.5:
            colour = "white" if share > 55 else "black"
            panel.text(column, row, f"{share:.0f}", ha="center", va="center", color=colour, size=8)
    caption = (
        "Each row shows which labels one class's images were given, in percent. The labels are "
        f"from {about}."
    )
    if len(shown) < len(classes):
        caption += f" Only the {len(shown)} hardest of {len(classes):,} classes are drawn."
    return Chart(name, _title("What gets confused", ranking), caption, figure)


Mistake = tuple[str, str, float, list[int]]  # a class, what it is taken for, how often, and images


def _mistakes(ranking: Ranking) -> list[Mistake]:
    """The best arm's commonest mistakes: the first seed's pairs, with all seeds' shares."""
    (classes, counts), names, found = ranking.confusion, ranking.images.classes, []
    for truth, said, images in ranking.best[0].fact("mistakes"):
        row = counts[classes.index(names[truth])]
        share = row[classes.index(names[said])] / row.sum()
        found.append((names[truth], names[said], share, images))
    return sorted(found, key=lambda each: -each[2])


def _pictures(
    name: str, record: FewShotRecord, ranking: Ranking, mistakes: list[Mistake], about: str
) -> Chart:
    columns = max(len(images) for *_, images in mistakes)
    figure = drawing.new_figure(drawing.WIDTH, 1.05 * len(mistakes) + 0.1)
    grid = figure.subplots(
        len(mistakes), columns + 1, squeeze=False, width_ratios=[2] + [1] * columns
    )
    for panel in grid.flat:
        panel.set_axis_off()
    for (label, *panels), (truth, said, share, images) in zip(grid, mistakes, strict=True):
        pair = "\n".join(textwrap.fill(each, 32) for each in (truth, f"taken for {said}"))
        label.text(1, 0.5, f"{pair}\n{share:.0%} of the time", ha="right", va="center")
        for panel, image in zip(panels, images, strict=False):
            if (key := (ranking.best[0].axes["target"], image)) in record.pictures:
                panel.imshow(record.pictures[key])
    caption = (
        "The images are shown as the backbone saw them. Some may be mislabelled. The mistakes are "
        f"those of {about}."
    )
    return Chart(name, _title("The commonest mistakes", ranking), caption, figure)


def _numbered(record: FewShotRecord) -> Iterator[tuple[str, Ranking]]:
    """Each ranking, after the suffix of its files' names."""
    found = list(rankings(record.cells))[: drawing.MOST_PANELS]
    return ((f"_{at}" if found[1:] else "", each) for at, each in enumerate(found, 1))


def _title(words: str, ranking: Ranking) -> str:
    return f"{words}: {ranking.best[0].axes['target']}"


def _name(record: FewShotRecord, arm: Sequence[FewShotResult]) -> str:
    settings, axes = arm[0].settings, record.varied_arm_axes
    others = {axis: settings[axis] for axis in axes if axis not in ("method", "backbone")}
    name = f"{arm[0].experiment.method_name}{wording.mark(arm)} on {settings['backbone']}"
    return f"{name} ({spell_all(others)})" if others else name


def _labels(arm: Sequence[FewShotResult]) -> str:
    shots = shots_of(arm)
    return "all the labels" if math.isinf(shots) else f"{counted(int(shots), 'label')} a class"


def _mean(arm: Sequence[FewShotResult], metric: str) -> str:
    return wording.ABSENT if math.isnan(value := score(arm, metric)) else f"{value:.1f}"
