"""What all figures share: colour-blind safe styles, panels, legends and file formats."""

import io
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fsray.errors import agreeing
from fsray.report import wording
from fsray.results.cells import CellResult, groups

if TYPE_CHECKING:  # importing matplotlib is slow, and a finished study's command draws nothing
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMN, WIDTH = 3.3, 7.0  # inches: a column of a paper, and its two columns
MOST_PANELS = 12
DPI = 180

# Okabe and Ito's palette, with grey for the yellow that is lost on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
MARKERS = ("o", "s", "^", "D", "v", "P", "<", ">")
_DASHES = ("-", "--", ":", "-.", (0, (6, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (3, 4)))

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.labelsize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#E8E8E8",
    "axes.titley": 1.0,  # spares the search for a title's place
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}

Legend = dict[str, dict[str, Any]]  # the style of a line, by its label


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    title: str
    caption: str
    figure: "Figure"


@contextmanager
def house_style() -> Iterator[None]:
    """Applies fsray's matplotlib settings in place of the user's. Draw and save within it."""
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def chart_files(chart: Chart) -> dict[str, bytes]:
    """The PNG and the PDF, by suffix. Their metadata has the title and the caption."""
    figure, about = chart.figure, {"Title": chart.title, "Subject": chart.caption}
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, metadata=about)
    figure.savefig(pdf, format="pdf", metadata={**about, "CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure of so many inches."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def panels(
    count: int, height: float, columns: int | None = None, **sharing: Any
) -> tuple["Figure", list["Axes"]]:
    """A figure with a grid of panels. `height` is that of one row, in inches."""
    columns = columns or (2 if count == 4 else min(count, 3))
    rows = math.ceil(count / columns)
    figure = new_figure(WIDTH if count > 1 else COLUMN, rows * height + 0.8)
    grid = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def name_rows(panel: "Axes", names: Sequence[str]) -> None:
    """Labels the heights 0, 1 and so on, from the top down."""
    panel.set_yticks(range(len(names)), names)
    panel.set_ylim(len(names) - 0.5, -0.5)


def dodge(series: int, count: int, room: float) -> float:
    """A series' offset from its row, which `count` series share."""
    return room * (series - (count - 1) / 2) / count


def add_legend(figure: "Figure", *kinds: Legend) -> None:
    """Adds a legend above the panels. Each kind of entry starts a row."""
    from matplotlib.lines import Line2D

    labels = [label for entries in kinds for label in entries]
    if not labels:
        return
    fitting = max(int(figure.get_figwidth() / (0.55 + 0.06 * max(map(len, labels)))), 1)
    most = max(map(len, kinds))
    width = math.ceil(most / math.ceil(most / fitting))
    rows = [
        list(entries.items())[start : start + width]
        for entries in kinds
        for start in range(0, len(entries), width)
    ]
    blank: tuple[str, dict[str, Any]] = ("", {"linestyle": "none"})
    by_column = list(itertools.chain(*itertools.zip_longest(*rows, fillvalue=blank)))
    figure.legend(
        [Line2D([], [], **style) for _, style in by_column],
        [label for label, _ in by_column],
        loc="outside upper center",
        ncols=width,
        columnspacing=1.2,
    )
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(rows) - 1))


def legend_of(names: Iterable[str], **style: Any) -> Legend:
    """A legend for series that take the colours and markers in order."""
    return {
        name: {"color": colour, "marker": marker, **style}
        for name, colour, marker in zip(names, COLOURS, MARKERS, strict=False)
    }


def draw_boxes(panel: "Axes", rows: ArrayLike, boxes: Iterable[ArrayLike], series: int) -> None:
    """A box in each row, from its whiskers' ends, quartiles and median in rising order."""
    lowest, lower, median, upper, highest = np.array(list(boxes)).T
    panel.hlines(rows, lowest, highest, color=COLOURS[series], linewidth=0.8)
    panel.hlines(rows, lower, upper, color=COLOURS[series], linewidth=4)
    panel.plot(median, rows, MARKERS[series], color=COLOURS[series], mfc="white", ms=3.5)


def only_first(shown: int, total: int, what: str) -> str:
    be = agreeing(shown, "is")
    return f" Only the first {shown} of {total:,} {what} {be} drawn." if shown < total else ""


class Styles:
    """Tells arms apart: by colour for the axis with the most values, by shape for the others."""

    def __init__(self, cells: Sequence[CellResult], axes: Sequence[str]) -> None:
        ranked = sorted(axes, key=lambda axis: -len(groups(cells, [axis])))
        self._coloured, self._shaped = ranked[:1], [axis for axis in axes if axis in ranked[1:]]
        self._colours = dict(list(groups(cells, self._coloured).items())[: len(COLOURS)])
        self._shapes = dict(list(groups(cells, self._shaped).items())[: len(MARKERS)])
        everything = groups(cells, axes).values()
        self.arms = [arm for arm in everything if self.of(arm[0])]
        self.remark = only_first(len(self.arms), len(everything), "arms")

    def of(self, cell: CellResult, **override: Any) -> dict[str, Any]:
        """The line style of a cell's arm. Empty for an arm beyond those that can be told apart."""
        colour, shape = cell.at(self._coloured), cell.at(self._shaped)
        if colour not in self._colours or shape not in self._shapes:
            return {}
        index = list(self._colours).index(colour)
        # With one axis the shape repeats the colour, for print in grey.
        other = list(self._shapes).index(shape) if self._shaped else index
        style = {"color": COLOURS[index], "marker": MARKERS[other], "linestyle": _DASHES[other]}
        return style | override

    def legend(self, **override: Any) -> list[Legend]:
        if not self._shaped:
            names = (wording.arm_name(arm, self._coloured) for arm in self.arms)
            return [
                {n: self.of(arm[0], **override) for n, arm in zip(names, self.arms, strict=True)}
            ]

        colours = {
            wording.arm_name(cells, self._coloured): {"color": colour, "linewidth": 5}
            for cells, colour in zip(self._colours.values(), COLOURS, strict=False)
        }
        shapes = {
            wording.arm_name(cells, self._shaped): {"color": "#444", "marker": m, "linestyle": d}
            | override
            for cells, m, d in zip(self._shapes.values(), MARKERS, _DASHES, strict=False)
        }
        return [colours, shapes]
