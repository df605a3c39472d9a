"""A search's trials, and what its best point gains for the compute that finding it took."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from fsray.fewshot.results.theta import HAND_TUNED, THETAS, learned_theta
from fsray.report import wording
from fsray.report.exhibits import drawing
from fsray.report.exhibits.drawing import COLOURS, Chart
from fsray.report.table import Block, Table
from fsray.results.cells import CellResult, groups
from fsray.results.record import StudyRecord
from fsray.search.records import Cost, SearchRecord, TrialRecord, spell_score, spell_value

_UNSCORED = {"pruned": "x", "failed": "+"}

# A dimension of a plot: its label, and the searched settings whose mean it shows.
Dimension = tuple[str, list[str]]


def search_table(record: StudyRecord) -> Iterator[Table]:
    if not record.searches:
        return
    axes, blocks = record.varied_arm_axes, []
    differences = {
        tuple(row[axis] for axis in record.axes): wording.difference_entries(row)
        for row in record.differences.to_dict("records")
    }
    statistics = ("difference", "95% interval", "p (Holm)") if differences else ()
    for (target, _), cells in groups(record.cells, ["target", "shots"]).items():
        rows = [
            [
                *wording.labels(arm, axes),
                wording.entry(arm),
                *(differences.get(arm[0].at(record.axes), {}).get(s, "") for s in statistics),
                *_compute(arm, record.searches),
            ]
            for arm in groups(cells, axes).values()
        ]
        costs = ["training seconds", "search seconds", "total seconds", "total FLOPs"]
        header = [*axes, "accuracy", *statistics, *costs]
        blocks.append(Block(f"{target}, {wording.task_name(cells)}", header, rows, len(axes)))
    notes = [
        *(search.summary for search in record.searches),
        "Compute is the cost of one model, averaged over the seeds. It includes all its training, "
        "and the whole search for an arm that needed one. The cost of any hand-tuning by a "
        "method's authors is unknown.",
        *wording.marks_note(record.cells),
    ]
    question = "Accuracy on the target, and all the compute that it took."
    yield Table("With the search's cost", question, blocks, notes, name="search")


def trials_table(record: StudyRecord) -> Iterator[Table]:
    blocks = [
        Block(
            f"{search.name}, scored on {search.scored_on}",
            ["trial", "state", *search.trials[0].point, *_scores(search), "seconds so far"],
            [
                [
                    str(trial.number),
                    trial.state,
                    *map(spell_value, trial.point.values()),
                    *map(spell_score, (trial.score, trial.second_score)[: len(search.goals)]),
                    f"{cost.seconds:,.0f}",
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


def _scores(search: SearchRecord) -> list[str]:
    return (
        ["score"]
        if list(map(str, search.goals)) == ["accuracy"]
        else [each.name for each in search.goals]
    )


def search_charts(record: StudyRecord) -> Iterator[Chart]:
    for number, search in enumerate(record.searches, 1):
        suffix = f"_{number}" * (len(record.searches) > 1)
        if search.best and len(dimensions := _plane(search)) == 2:
            yield _landscape(search, dimensions, _rivals(record, search), f"landscape{suffix}")
        if search.best:
            yield _best_so_far(search, f"best_so_far{suffix}")


def _compute(arm: Sequence[CellResult], searches: Sequence[SearchRecord]) -> list[str]:
    if any(cell.status != "finished" for cell in arm):
        return [wording.ABSENT] * 4
    stages = [stage for cell in arm for stage in cell.stages if stage.kind in ("pretrain", "adapt")]
    seconds = sum(stage.seconds for stage in stages) / len(arm)
    flops = sum(stage.work.flops for stage in stages) / len(arm)
    search = sum((each.cost for each in searches if arm[0].axes in each.cells), Cost())
    total = Cost(seconds, flops) + search
    return [
        *(f"{each:,.0f}" for each in (seconds, search.seconds, total.seconds)),
        f"{total.flops:.2e}",
    ]


def _plane(search: SearchRecord) -> list[Dimension]:
    """θγ and θβ, however many blocks have their own; or else the settings that are numbers."""
    point = search.trials[0].point
    numbers = [
        key for key in point if all(type(t.point[key]) in (int, float) for t in search.trials)
    ]
    thetas = [
        (symbol, [k for k in numbers if k.startswith(f"ft.{n}")]) for n, symbol in THETAS.items()
    ]
    if all(keys for _, keys in thetas):
        return [(symbol + ", mean over blocks" * (len(keys) > 1), keys) for symbol, keys in thetas]
    return [(key, [key]) for key in numbers]


def _rivals(record: StudyRecord, search: SearchRecord) -> list[CellResult]:
    """The cells that differ from the searched ones only in their transformation."""
    others = [axis for axis in record.values if axis != "feature_wise"]
    wanted = {tuple(axes[axis] for axis in others) for axes in search.cells}
    return [cell for cell in record.cells if cell.at(others) in wanted]


def _landscape(
    search: SearchRecord, dimensions: list[Dimension], rivals: Sequence[CellResult], name: str
) -> Chart:
    def place(trial: TrialRecord) -> tuple[float, ...]:
        return tuple(fmean(float(trial.point[key]) for key in keys) for _, keys in dimensions)

    figure, (panel,) = drawing.panels(1, height=3.4)
    scored = search.scored
    x, y = np.transpose([place(trial) for trial in scored])
    dots = panel.scatter(x, y, 110, [trial.score or 0 for trial in scored], edgecolors="#333333")
    figure.colorbar(dots, label=f"{search.goals[0].label} on {drawing.short(search.scored_on, 44)}")
    legend = _mark(panel, "best", [place(search.best)] if search.best else [], "o", 16, COLOURS[1])
    for state, marker in _UNSCORED.items():
        places = [place(trial) for trial in search.trials if trial.state == state]
        legend |= _mark(panel, state, places, marker, 7, "#555555")

    caption = "Each dot is a trial, coloured by its score."
    if dimensions[0][0].startswith(THETAS["gamma"]):
        for where in (place(trial) for trial in search.trials if trial.is_first):
            label = HAND_TUNED.get((where[0], where[1]), "")
            panel.annotate(
                label, (where[0], where[1]), (0, 10), textcoords="offset points", ha="center"
            )
        gamma, beta = (learned_theta(rivals, each).values() for each in THETAS)
        layers = [(one[2], other[2]) for one, other in zip(gamma, beta, strict=True)]
        legend |= _mark(panel, "LFT, by layer", layers, "^", 6, COLOURS[3])
        caption += " A triangle is the median θ that LFT learned for one layer." * bool(layers)
    for axis, (label, keys) in zip("xy", dimensions, strict=True):
        scale = "log" if keys[0] in search.log_scales else "linear"
        panel.set(**{f"{axis}label": label, f"{axis}scale": scale})
    panel.margins(0.1)
    drawing.add_legend(figure, legend)
    return Chart(name, f"The landscape: {search.name}", caption, figure)


def _mark(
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
        legend |= _mark(panel, label, places, marker, 5, colour)
    panel.set(xlabel="compute, seconds", ylabel=search.goals[0].label, xlim=(0, None))
    drawing.add_legend(figure, legend)
    caption = (
        f"The score on {search.scored_on}, against the seconds of all the trials' stages so far, "
        "pruned and failed ones included."
    )
    return Chart(name, f"Best so far against compute: {search.name}", caption, figure)
