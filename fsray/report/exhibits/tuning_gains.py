"""Each arm untuned and tuned, with its point, its trials and their compute."""

from collections.abc import Container, Iterator, Sequence
from statistics import fmean

from fsray.report import wording
from fsray.report.table import Block
from fsray.results.cells import CellResult, groups, mean_accuracy
from fsray.results.record import StudyRecord
from fsray.search.records import SearchRecord, spell_point


def tuning_blocks(record: StudyRecord) -> Iterator[Block]:
    """Over the first round's seeds, and only if some cell was also run untuned."""
    rounds, record = record.heading.rounds, record.first_round
    seeds = f", {wording.first_seeds(rounds.first)}" if rounds else ""
    errors = record.summary.get("untuned_errors", {})
    if not errors and all(cell.untuned_accuracy is None for cell in record.cells):
        return
    axes = record.varied_arm_axes
    header = [
        *axes,
        "untuned",
        "tuned",
        "gain",
        "trials",
        "search seconds",
        "search FLOPs",
        "point",
    ]
    for (target, _), cells in groups(record.cells, ["target", "shots"]).items():
        arms = groups(cells, axes).values()
        rows = [
            [*wording.labels(arm, axes), *_tuning(arm, record.searches, errors)] for arm in arms
        ]
        yield Block(
            f"Untuned and tuned: {target}, {wording.task_name(cells)}{seeds}",
            header,
            rows,
            len(axes),
        )


def untuned_failures(record: StudyRecord) -> Iterator[str]:
    if errors := record.summary.get("untuned_errors"):
        (name, error), *others = errors.items()
        more = f" and {len(others)} more" if others else ""
        yield f"Failed untuned: {name}{more}. {error}"


def _tuning(
    arm: Sequence[CellResult], searches: Sequence[SearchRecord], failed: Container[str]
) -> list[str]:
    search = next((each for each in searches if arm[0].axes in each.cells), None)
    if search is None or search.best is None:
        return [wording.entry(arm), wording.ABSENT, "", "0", "", "", ""]
    untuned = [cell.untuned_accuracy for cell in arm if cell.untuned_accuracy is not None]
    before = gain = wording.ABSENT
    if count := sum(cell.name in failed for cell in arm):
        before = "failed" if count == len(arm) else f"failed {count}/{len(arm)}"
    elif len(untuned) == len(arm):
        before = wording.mean_and_spread(untuned)
        gain = wording.signed(mean_accuracy(arm) - fmean(untuned))
    costs = f"{search.cost.seconds:,.0f}", f"{search.cost.flops:.2e}"
    point = spell_point(search.best.used_point)
    return [before, wording.entry(arm), gain, str(search.budget), *costs, point]
