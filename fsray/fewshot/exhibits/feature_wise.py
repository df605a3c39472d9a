"""What the feature-wise transformation did: the domains' features, and the θ that LFT learned."""

from collections.abc import Iterator

import numpy as np

from fsray.fewshot.results.cell import spell_all
from fsray.fewshot.results.record import FewShotRecord
from fsray.fewshot.results.theta import THETAS, learned_theta
from fsray.report import wording
from fsray.report.exhibits import drawing
from fsray.report.exhibits.drawing import COLOURS, MARKERS, Chart
from fsray.results.cells import groups

_MOST_FIGURES = 8


def theta_by_layer(record: FewShotRecord) -> Iterator[Chart]:
    cells = [cell for cell in record.cells if learned_theta([cell], "gamma")]
    axes = [axis for axis in record.arm_axes if axis != "ways" and len(groups(cells, [axis])) > 1]
    everything = list(groups(cells, axes).values())
    if not (arms := everything[: len(COLOURS)]):
        return
    layers = list(learned_theta(cells, "gamma"))
    figure, grid = drawing.panels(2, 0.5 + len(layers) * (0.14 + 0.08 * len(arms)), sharey=True)
    for panel, (name, symbol) in zip(grid, THETAS.items(), strict=True):
        for start in {float(cell.settings[f"ft.{name}"]) for cell in cells}:
            panel.axvline(start, color="#444444", linewidth=0.8, linestyle=":")
        for index, arm in enumerate(arms):
            found = learned_theta(arm, name)
            offset = 0.7 * (index - (len(arms) - 1) / 2) / len(arms)
            rows = [layers.index(layer) + offset for layer in found]
            drawing.draw_boxes(panel, rows, found.values(), index)
        panel.set_xlabel(f"softplus({symbol})")
        panel.grid(False, axis="y")
    grid[0].set_yticks(range(len(layers)), layers)
    grid[0].set_ylim(len(layers) - 0.5, -0.5)
    drawing.add_legend(figure, drawing.legend_of([wording.arm_name(arm, axes) for arm in arms]))
    caption = (
        "Over each layer's channels: the median, the middle half and the whole range, averaged "
        "over the arm's trainings. The dotted line is where LFT started."
        + drawing.only_first(len(arms), len(everything), "arms")
    )
    yield Chart("learned_theta", "The transformation that LFT learned", caption, figure)


def domain_maps(record: FewShotRecord) -> Iterator[Chart]:
    measured = [cell for cell in record.cells if cell.measured("all")]
    cells = [cell for cell in measured if cell.axes["seed"] == measured[0].axes["seed"]]
    axes = [axis for axis in record.arm_axes if len(groups(cells, [axis])) > 1]
    figures = groups(cells, ["source", "target", "shots"])
    for number, ((source, target, shots), group) in enumerate(
        list(figures.items())[:_MOST_FIGURES]
    ):
        shown = group[: drawing.MOST_PANELS]
        figure, grid = drawing.panels(len(shown), height=2.2)
        for panel, cell in zip(grid, shown, strict=True):
            stage = cell.measured("all")
            assert stage
            domains = stage.facts["embedding"]
            for points, colour, marker in zip(domains, COLOURS, MARKERS, strict=False):
                x, y = np.transpose(points)
                panel.scatter(x, y, 7, colour, marker=marker, linewidths=0)
            panel.set(title=wording.arm_name([cell], axes), xticks=[], yticks=[])
            panel.spines[:].set(visible=True, color="#BBBBBB")
        seen = str(source).split("+") if len(domains) > 2 else [str(source)] * (len(domains) - 1)
        drawing.add_legend(
            figure, drawing.legend_of([*seen, f"{target} (target)"], linestyle="none")
        )
        caption = (
            f"t-SNE of the features of each domain's images, for seed {shown[0].axes['seed']}. "
            "Each panel is a map of its own, and distances between its clusters mean little."
            + drawing.only_first(len(shown), len(group), "arms")
            + drawing.only_first(_MOST_FIGURES, len(figures), "figures")
        )
        title = f"Features by domain: {spell_all({'target': target, 'shots': shots})}"
        yield Chart(f"domains_{number + 1}", title, caption, figure)
