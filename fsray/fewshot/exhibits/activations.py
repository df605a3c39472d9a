"""What the `measure` stages saw: sparsity, and the distributions around each norm layer."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from fsray.errors import agreeing
from fsray.fewshot.exhibits import words
from fsray.fewshot.results.cell import FewShotResult
from fsray.fewshot.results.metric_names import ACTIVATIONS
from fsray.fewshot.results.record import FewShotRecord
from fsray.report import wording
from fsray.report.exhibits import drawing
from fsray.report.exhibits.drawing import COLOURS, Chart
from fsray.report.table import Block, Table
from fsray.results.cells import groups, values_of

_MOST_FIGURES = 12
_SIDES = {"input": "into the norm", "output": "out of the norm"}


def sparsity_table(record: FewShotRecord) -> Iterator[Table]:
    if not any(cell.measured("target") for cell in record.cells):
        return
    axes, targets = record.arm_axes, record.values["target"]
    rows = []
    for arm in groups(record.cells, axes).values():
        by_target = groups(arm, ["target"])
        rows.append(
            [
                *wording.labels(arm, axes),
                words.entry(arm, ACTIVATIONS["source"]),
                *(words.entry(by_target.get((t,), []), ACTIVATIONS["target"]) for t in targets),
            ]
        )
    seeds = len(record.values["seed"])
    sources = ", ".join(map(str, values_of(record.cells, "source")))
    notes = [
        f"Mean ± standard deviation over {seeds} seeds." if seeds > 1 else "One seed.",
        f"The source is what an arm was trained on: {sources}.",
        *wording.marks_note(record.cells),
    ]
    block = Block("", [*axes, "source", *map(str, targets)], rows, len(axes))
    question = "Non-zero entries in the maps of the last ReLU, in percent."
    yield Table("Sparsity", question, [block], notes, name="sparsity")


def distributions(record: FewShotRecord) -> Iterator[Chart]:
    axes = [axis for axis in record.varied_arm_axes if axis != "backbone"]
    figures = groups(record.cells, ["backbone", "target"])
    names: set[str] = set()
    for (backbone, target), cells in list(figures.items())[:_MOST_FIGURES]:
        everything = list(groups(cells, axes).values())
        arms = [arm for arm in everything if all(cell.measured("target") for cell in arm)]
        arms = arms[: len(COLOURS)]
        layers = list(dict.fromkeys(layer for arm in arms for layer in _samples(arm, "input")))
        if not layers:
            continue
        height = 0.5 + len(layers) * (0.1 + 0.07 * len(arms))
        figure, grid = drawing.panels(len(_SIDES), height, sharey=True)
        for panel, (side, title) in zip(grid, _SIDES.items(), strict=True):
            _draw(panel, [_samples(arm, side) for arm in arms], layers)
            panel.set_title(title)
        drawing.name_rows(grid[0], layers)
        where = f"{backbone} on {target}"
        figure.supxlabel(f"spatial mean of a channel: {where}")
        drawing.add_legend(figure, drawing.legend_of(wording.arm_name(arm, axes) for arm in arms))
        drawn = f" {len(arms)} of {len(everything)} arms {agreeing(len(arms), 'is')} drawn."
        caption = (
            "Each layer's spatial means, pooled over images, channels and seeds: the median, the "
            "middle half, and the 1st to the 99th percentile."
            + (drawn if len(arms) < len(everything) else "")
            + drawing.only_first(_MOST_FIGURES, len(figures), "pairs of backbone and target")
        )
        name = re.sub(r"[^a-z0-9]+", "_", f"activations {where}".lower().replace(" on ", " "))
        names.add(name := f"{name}_{len(names)}" if name in names else name)
        yield Chart(name, f"Around each norm layer: {where}", caption, figure)


def _samples(cells: Sequence[FewShotResult], side: str) -> dict[str, list[float]]:
    """Each layer's quantiles, pooled over seeds. Evenly spaced ones stand for a sample."""
    stages = {stage.key: stage for cell in cells if (stage := cell.measured("target"))}
    samples: dict[str, list[float]] = {}
    for stage in stages.values():
        for layer in stage.facts["layers"]:
            samples.setdefault(layer["name"], []).extend(layer[side])
    return samples


def _draw(panel: Axes, arms: Sequence[dict[str, list[float]]], layers: Sequence[str]) -> None:
    panel.axvline(0, color="#444444", linewidth=0.8)
    for index, samples in enumerate(arms):
        rows = np.arange(len(layers)) + drawing.dodge(index, len(arms), 0.75)
        boxes = (np.percentile(samples.get(layer, np.nan), [1, 25, 50, 75, 99]) for layer in layers)
        drawing.draw_boxes(panel, rows, boxes, index)
    panel.grid(False, axis="y")
    panel.tick_params(axis="y", length=0)
