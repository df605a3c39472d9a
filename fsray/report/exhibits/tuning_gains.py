"""Each arm untuned and tuned, with its point, its trials and their compute."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from fsray.report import wording
from fsray.report.table import Block
from fsray.results.cells import CellResult, groups, over_seeds
from fsray.results.record import StudyRecord
from fsray.search.records import spell_point


def tuning_blocks(record: StudyRecord) -> Iterator[Block]:
    """Over the first round's seeds, and only if some cell was also run untuned."""
    rounds, record = record.heading.rounds, record.first_round
    seeds = f", {wording.first_seeds(rounds.first)}" if rounds else ""
    errors = record.summary.get("untuned_errors", {})
    if not errors and all(cell.untuned is None for cell in record.cells):
        return
    axes = record.varied_arm_axes
    has_flops = any(search.cost.flops for search in record.searches)
    costs = ["search seconds", "search FLOPs"] if has_flops else ["search seconds"]
    header = [*axes, "untuned", "tuned", "gain", "trials", *costs, "point"]
    for cells in groups(record.cells, record.heading.test_axes).values():
        rows = [
            [*wording.labels(arm, axes), *_tuning(record, arm, len(costs))]
            for arm in groups(cells, axes).values()
        ]
        title = ": ".join(filter(None, ["Untuned and tuned", record.shown.test_title(cells)]))
        yield Block(title + seeds, header, rows, len(axes))


def untuned_failures(record: StudyRecord) -> Iterator[str]:
    if errors := record.summary.get("untuned_errors"):
        (name, error), *others = errors.items()
        more = f" and {len(others)} more" if others else ""
        yield f"Failed untuned: {name}{more}. {error}"


def _tuning(record: StudyRecord, arm: Sequence[CellResult], costs: int) -> list[str]:
    shown, failed = record.shown, record.summary.get("untuned_errors", {})
    search = next((each for each in record.searches if arm[0].axes in each.cells), None)
    if search is None or search.best is None:
        return [shown.entry(arm), wording.ABSENT, "", "0", *[""] * costs, ""]
    untuned, metric = [cell.untuned for cell in arm if cell.untuned is not None], shown.metric
    before = gain = wording.ABSENT
    if count := sum(cell.name in failed for cell in arm):
        before = "failed" if count == len(arm) else f"failed {count}/{len(arm)}"
    elif len(untuned) == len(arm) and (tuned := over_seeds(arm, metric.name)):
        digits = shown.digits(metric.name)
        before = wording.mean_and_spread(untuned, digits)
        gain = wording.signed(metric.worth(fmean(tuned) - fmean(untuned)), digits)
    spent = (wording.whole_seconds(search.cost.seconds), f"{search.cost.flops:.2e}")[:costs]
    point = spell_point(search.best.used_point)
    return [before, shown.entry(arm), gain, str(search.budget), *spent, point]
