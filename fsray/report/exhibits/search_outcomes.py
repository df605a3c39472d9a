"""A search's trials, and what its best point gains for the compute that finding it took."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from fsray.report import wording
from fsray.report.exhibits import drawing
from fsray.report.exhibits.drawing import COLOURS, Chart
from fsray.report.table import Block, Table
from fsray.results.cells import CellResult, groups
from fsray.results.record import StudyRecord
from fsray.search.records import Cost, SearchRecord, TrialRecord, spell_value

_UNSCORED = {"pruned": "x", "failed": "+"}

# A dimension of a plot: its label, and the searched settings whose mean it shows.
Dimension = tuple[str, list[str]]


def search_table(record: StudyRecord) -> Iterator[Table]:
    if not record.searches:
        return
    axes, blocks, shown = record.varied_arm_axes, [], record.shown
    costs = [shown.OWN_SECONDS, "search seconds", "total seconds"]
    costs += ["total FLOPs"] if record.has_search_flops else []
    differences = {
        cells[0].at(record.axes): shown.difference_entries(row)
        for cells, row in record.difference_rows
    }
    statistics = ("difference", "95% interval", "p (Holm)") if differences else ()
    for cells in groups(record.cells, record.heading.test_axes).values():
        rows = [
            [
                *wording.labels(arm, axes),
                shown.entry(arm),
                *(differences.get(arm[0].at(record.axes), {}).get(s, "") for s in statistics),
                *_compute(record, arm)[: len(costs)],
            ]
            for arm in groups(cells, axes).values()
        ]
        header = [*axes, shown.metric.name, *statistics, *costs]
        blocks.append(Block(shown.test_title(cells), header, rows, len(axes)))
    notes = [
        *(search.summary for search in record.searches),
        "Compute is the cost of one run, averaged over the seeds. It includes any training, "
        "and the whole search for an arm that needed one. The cost of any hand-tuning by a "
        "method's authors is unknown.",
        *wording.marks_note(record.cells),
    ]
    question = f"{shown.quantity}, and all the compute that it took."
    yield Table("With the search's cost", question, blocks, notes, name="search")


def trials_table(record: StudyRecord) -> Iterator[Table]:
    blocks = [
        Block(
            f"{search.name}, scored on {search.scored_on}",
            [
                "trial",
                "state",
                *search.keys,
                *record.shown.score_names(search),
                "seconds so far",
            ],
            [
                [
                    str(trial.number),
                    trial.state,
                    *(spell_value(trial.point.get(key, "")) for key in search.keys),
                    *(search.spell_score(trial, goal) for goal in range(len(search.goals))),
                    wording.whole_seconds(cost.seconds),
                ]
                for trial, cost in zip(search.trials, search.costs_so_far, strict=True)
            ],
            2,
            frozenset((row, 0) for row, trial in enumerate(search.trials) if trial is search.best),
        )
        for search in record.searches
        if search.trials
    ]
    errors = {trial.error: trial for search in record.searches for trial in search.trials}
    notes = [
        "The best trial is in bold. Its score is the best of several noisy ones, so it "
        "overstates how good its settings are. The study's cells train with those settings again, "
        "on fresh seeds.",
        *(f"Trial {trial.number} failed. {error}" for error, trial in errors.items() if error),
    ]
    if blocks:
        yield Table("Trials", "Each search's trials.", blocks, notes, name="trials", folded=True)


def search_charts(record: StudyRecord) -> Iterator[Chart]:
    for number, search in enumerate(record.searches, 1):
        suffix = f"_{number}" if len(record.searches) > 1 else ""
        if search.best and len(dimensions := record.shown.plane(search, _numbers(search))) == 2:
            yield _landscape(record, search, dimensions, f"landscape{suffix}")
        if search.best:
            yield _best_so_far(search, f"best_so_far{suffix}")


def _compute(record: StudyRecord, arm: Sequence[CellResult]) -> list[str]:
    if any(cell.status != "finished" for cell in arm):
        return [wording.ABSENT] * 4
    stages = [stage for cell in arm for stage in record.shown.trained(cell)]
    seconds = sum(stage.seconds for stage in stages) / len(arm)
    flops = sum(stage.work.flops for stage in stages) / len(arm)
    search = record.search_cost(arm[0].axes)
    total = Cost(seconds, flops) + search
    return [
        *map(wording.whole_seconds, (seconds, search.seconds, total.seconds)),
        f"{total.flops:.2e}",
    ]


def _numbers(search: SearchRecord) -> list[str]:
    """The searched settings that are numbers."""
    points = [trial.point for trial in search.trials]
    return [key for key in search.keys if all(type(e.get(key)) in (int, float) for e in points)]


def _landscape(
    record: StudyRecord, search: SearchRecord, dimensions: list[Dimension], name: str
) -> Chart:
    def place(trial: TrialRecord) -> tuple[float, ...]:
        return tuple(fmean(float(trial.point[key]) for key in keys) for _, keys in dimensions)

    figure, (panel,) = drawing.panels(1, height=2.4)
    scored = search.scored
    x, y = np.transpose([place(trial) for trial in scored])
    dots = panel.scatter(x, y, 110, [trial.score or 0 for trial in scored], edgecolors="#333333")
    figure.colorbar(dots, label=f"{search.goals[0].label} on {search.scored_on}")
    legend = draw_marks(
        panel, "best", [place(search.best)] if search.best else [], "o", 16, COLOURS[1]
    )
    for state, marker in _UNSCORED.items():
        places = [place(trial) for trial in search.trials if trial.state == state]
        legend |= draw_marks(panel, state, places, marker, 7, "#555555")

    more, remark = record.shown.add_to_landscape(panel, search, list(map(place, search.trials)))
    legend, caption = legend | more, f"Each dot is a trial, coloured by its score.{remark}"
    for axis, (label, keys) in zip("xy", dimensions, strict=True):
        scale = "log" if keys[0] in search.log_scales else "linear"
        panel.set(**{f"{axis}label": label, f"{axis}scale": scale})
    panel.margins(0.1)
    drawing.add_legend(figure, legend)
    return Chart(name, f"The landscape: {search.name}", caption, figure)


def draw_marks(
    panel: Axes, label: str, places: Sequence[Sequence[float]], marker: str, size: int, colour: str
) -> drawing.Legend:
    if not places:
        return {}
    style = {"marker": marker, "color": colour, "mfc": "none", "mew": 1.3, "linestyle": "none"}
    panel.plot(*np.transpose(places), markersize=size, **style)  # type: ignore[arg-type]
    return {label: style | {"markersize": min(size, 9)}}


def _best_so_far(search: SearchRecord, name: str) -> Chart:
    figure, (panel,) = drawing.panels(1, height=2.4)
    seconds = np.array([cost.seconds for cost in search.costs_so_far])
    scores = np.array([trial.score for trial in search.trials], dtype=float)
    line = {"color": COLOURS[0]}
    better = np.fmax if search.goals[0].higher_is_better else np.fmin
    panel.step(seconds, better.accumulate(scores), where="post", color=COLOURS[0])
    legend: drawing.Legend = {"best so far": line}
    for label, is_first, marker, colour in (
        ("tried first", True, "s", COLOURS[1]),
        ("proposed", False, "o", COLOURS[0]),
    ):
        places = [
            (spent, trial.score)
            for spent, trial in zip(seconds, search.trials, strict=True)
            if trial.score is not None and trial.is_first == is_first
        ]
        legend |= draw_marks(panel, label, places, marker, 5, colour)
    panel.set(xlabel="compute, seconds", ylabel=search.goals[0].label, xlim=(0, None))
    drawing.add_legend(figure, legend)
    caption = (
        f"The score on {search.scored_on}, against the seconds of all the trials' stages so far, "
        "pruned and failed ones included. The best score is partly luck, and no figure to expect."
    )
    return Chart(name, f"Best so far against compute: {search.name}", caption, figure)
