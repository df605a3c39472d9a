"""An arm's seconds against another's, with the seed as the unit of replication."""

from collections.abc import Sequence

from fsray.results.cells import CellResult, Pair, groups
from fsray.stats.timings import TimeRatio, are_replicates, timed_alike, unshared


def time_ratio(cells: Sequence[CellResult], metric: str) -> TimeRatio | None:
    """From the seeds in which every cell was timed like the baseline's. None if there is none."""
    seeds = [
        seed
        for seed in groups(cells, ["seed"]).values()
        if all(metric in cell.metrics for cell in seed)
    ]
    if not seeds or any(cell.status != "finished" for cell in cells):
        return None
    ratios = [[cell.metrics[metric] for cell in seed] for seed in seeds]
    if not all(map(all, ratios)):  # as where fixed weights stand against trained ones
        mean = sum(map(sum, ratios)) / sum(map(len, ratios))
        return TimeRatio(mean, len(seeds), is_exact=not mean)
    sides = [(cell.axes["seed"], *cell.timed_sides(metric)) for seed in seeds for cell in seed]
    if not any(unshared(one, other) for _, one, other in sides):
        return TimeRatio(1, len(seeds), is_exact=True)
    return TimeRatio.of(ratios, are_replicates(sides))


def timed_unlike(pairs: Sequence[Pair], measure: str) -> list[bool]:
    return [not timed_alike(one.timed(measure), other.timed(measure)) for one, other in pairs]


def is_timed_once(pairs: Sequence[Pair], measure: str) -> bool:
    finished = (pair for pair in pairs if all(cell.stages for cell in pair))
    return not are_replicates(
        (one.axes["seed"], one.timed(measure), other.timed(measure)) for one, other in finished
    )
