"""The table for people: arms by targets, in a block for each shot count."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from fsray.analysis.cells import CellResult, spell

_NOT_ROWS = ("target", "shots", "seed")
_COSTS = {"time": "adaptation_overhead", "FLOPs": "adaptation_flops_overhead"}


@dataclass(frozen=True)
class Block:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_columns: int


@dataclass(frozen=True)
class Table:
    title: str
    question: str
    blocks: list[Block]
    notes: list[str]

    def markdown(self) -> str:
        lines = [f"# {_text(self.title)}", "", _text(self.question), ""]
        for block in self.blocks:
            rule = ["---" if i < block.label_columns else "--:" for i in range(len(block.header))]
            rows = [list(map(_text, block.header)), rule, *(map(_text, row) for row in block.rows)]
            lines += [
                f"## {_text(block.title)}",
                "",
                *(f"| {' | '.join(row)} |" for row in rows),
                "",
            ]
        return "\n".join([*lines, *(f"- {_text(note)}" for note in self.notes), ""])


def make_table(title: str, question: str, cells: Sequence[CellResult], notes: list[str]) -> Table:
    blocks = [_block(group) for group in _groups(cells, lambda cell: cell.axes["shots"])]
    return Table(title, question, blocks, [*_legend(cells), *notes, *_failures(cells)])


def _block(cells: Sequence[CellResult]) -> Block:
    arm_axes = [axis for axis in cells[0].axes if axis not in _NOT_ROWS]
    targets = list(dict.fromkeys(str(cell.axes["target"]) for cell in cells))
    costs = {
        heading: metric
        for heading, metric in _COSTS.items()
        if any(metric in cell.metrics for cell in cells)
    }
    rows = [
        [
            *(str(arm[0].axes[axis]) for axis in arm_axes),
            *map(_accuracy, _groups(arm, lambda cell: cell.axes["target"])),
            *(_overhead(arm, metric) for metric in costs.values()),
        ]
        for arm in _groups(cells, lambda cell: tuple(cell.axes[axis] for axis in arm_axes))
    ]
    title = spell("shots", cells[0].axes["shots"])
    if "ways" not in arm_axes:
        title = f"{spell('ways', cells[0].experiment.ways)} {title}"
    return Block(title, [*arm_axes, *targets, *costs], rows, len(arm_axes))


def _accuracy(seeds: Sequence[CellResult]) -> str:
    """A mean over the seeds that happened to finish would not compare with its neighbours."""
    for status in ("failed", "unfinished"):
        if count := sum(cell.status == status for cell in seeds):
            return status if count == len(seeds) else f"{status} {count}/{len(seeds)}"
    means = [cell.metrics["accuracy"] for cell in seeds]
    spread = stdev(means) if len(seeds) > 1 else seeds[0].metrics["ci95"]
    return f"{fmean(means):.2f} ± {spread:.2f}"


def _overhead(arm: Sequence[CellResult], metric: str) -> str:
    if not all(metric in cell.metrics for cell in arm):
        return ""
    ratio = fmean(cell.metrics[metric] for cell in arm)
    return f"{ratio:.2f}×" if ratio < 100 else f"{ratio:,.0f}×"


def _legend(cells: Sequence[CellResult]) -> Iterable[str]:
    seeds = len({cell.axes["seed"] for cell in cells})
    counts = sorted({cell.experiment.episodes for cell in cells})
    episodes = f"{' or '.join(map(str, counts))} episodes"
    if seeds > 1:
        yield f"Accuracy in percent: mean ± standard deviation over {seeds} seeds of {episodes}."
    else:
        yield (
            f"Accuracy in percent ± the 95% interval over {episodes}. With one seed it leaves "
            "out the variance of training, so it does not show that one arm beats another."
        )
    if any(metric in cell.metrics for cell in cells for metric in _COSTS.values()):
        yield (
            "Time and FLOPs: the cost of adaptation and evaluation relative to the baseline arm, "
            "averaged over targets and seeds."
        )
    if any(
        _COSTS["FLOPs"] in cell.metrics and _COSTS["time"] not in cell.metrics for cell in cells
    ):
        yield (
            "Time is left out where an arm and the baseline were not timed on the same device, "
            "threads and share of a GPU."
        )


def _failures(cells: Sequence[CellResult]) -> Iterable[str]:
    failed = [cell for cell in cells if cell.status == "failed"]
    for group in _groups(failed, lambda cell: cell.error):
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        yield f"Failed: {group[0].name}{others}. {group[0].error}"


def _groups(
    cells: Iterable[CellResult], key: Callable[[CellResult], Hashable]
) -> list[list[CellResult]]:
    groups: dict[Hashable, list[CellResult]] = {}
    for cell in cells:
        groups.setdefault(key(cell), []).append(cell)
    return list(groups.values())


def _text(text: str) -> str:
    """Escape Markdown. An underscore inside a word has no meaning there, so it stays plain."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
