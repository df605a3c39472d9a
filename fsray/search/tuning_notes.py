"""Which arms a search has tuned. A tuned arm against an untuned one is no fair comparison."""

from collections.abc import Iterator, Sequence

from fsray.errors import counted, first_few
from fsray.search.objectives import Objective
from fsray.search.space import Searching
from fsray.study.grid import Grid, Point


def tuning_warnings(
    searching: Searching, objectives: Sequence[Objective], grid: Grid
) -> Iterator[str]:
    if searching.passed_over:
        yield (
            f"Only one search of a mapping runs, so {first_few(searching.passed_over)} did not "
            "run. To tune several arms, give a list: search=[Search(...), Search(...)]."
        )
    for space in dict.fromkeys(", ".join(e.search.dimensions) for e in objectives if e.is_idle):
        yield f"A search of {space} tunes nothing for the cells that never read it."
    trials = {tuple(cell.items()): e.budget for e in objectives for cell in e.cells}
    named = [key for search in searching.chosen for key in search.arm]
    if any(each.is_idle for each in objectives) or any(e.is_auto for e in searching.chosen):
        named += [
            axis
            for axis, each in grid.axes.items()
            if each[1:] and axis not in grid.task.standing_axes
        ]
    if not (axes := list(dict.fromkeys(named))):
        return

    def arm(point: Point) -> str:
        settings = grid.settings(point)
        return " with ".join(f"{axis}={settings[axis]}" for axis in axes)

    budgets = {arm(point): trials.get(tuple(point.items()), 0) for point in grid.points()}
    if len(set(budgets.values())) > 1:
        tuned = [f"{name} ({counted(count, 'trial')})" for name, count in budgets.items() if count]
        is_for_all = any(each.is_for_the_rest for each in searching.chosen)
        untuned = [name for name, count in budgets.items() if not count]
        yield (
            f"The arms are not tuned alike. Tuned by a search: {first_few(tuned, 10)}."
            + f" {'With nothing to tune' if is_for_all else 'Not tuned'}: {first_few(untuned, 10)}."
            * bool(untuned)
        )
