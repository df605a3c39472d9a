"""The main table: a row for each arm, a column for each test, and a block for each kind of test."""

from collections.abc import Iterator, Sequence

from fsray.errors import counted
from fsray.report import wording
from fsray.report.exhibits.evidence import sampling_notes
from fsray.report.exhibits.tuning_gains import tuning_blocks, untuned_failures
from fsray.report.table import Block, Table
from fsray.results.cells import CellResult, groups, over_seeds, seen_by
from fsray.results.record import Point, StudyRecord
from fsray.stats.paired import ALPHA, FEWEST_SEEDS


def main_table(record: StudyRecord) -> Table:
    heading, costs = record.heading, record.shown.costs()
    better = {
        cells[0].at(record.axes)
        for cells, row in record.difference_rows
        if row["p_holm"] < ALPHA and heading.metric.worth(row["difference"]) > 0
    }
    parts = groups(record.cells, heading.test_axes[1:]).values()
    blocks = [_block(record, cells, costs, better) for cells in parts]
    notes = [*_legend(record, blocks[0].header), *filter(None, [heading.protocol_note])]
    notes += [*record.notes, *_failures(record.cells), *untuned_failures(record)]
    return Table(heading.title, heading.question, [*blocks, *tuning_blocks(record)], notes)


def _block(
    record: StudyRecord, cells: Sequence[CellResult], costs: dict[str, str], better: set[Point]
) -> Block:
    arm_axes, shown, across = record.arm_axes, record.shown, record.heading.test_axes[:1]
    tests, columns = record.tests, shown.columns()
    rows: list[list[str]] = []
    bold, shows_seen = set(), any(cell.saw for cell in record.cells)
    for arm in groups(cells, arm_axes).values():
        row, by_test = wording.labels(arm, arm_axes), groups(arm, across)
        for seeds in (by_test.get(test, []) for test in tests):
            if seeds and seeds[0].at(record.axes) in better:
                bold.add((len(rows), len(row)))
            is_short = 0 < len(seeds) < len(record.values["seed"])
            count = f" (n={len(seeds)})" if is_short else ""
            row.append(shown.entry(seeds) + count + wording.device_mark(seeds))
        even = [cell for cell in arm if cell.axes["seed"] in record.first_round.values["seed"]]
        if len(tests) > 1:  # over fewer tests it would not compare with the other rows'
            row.append(shown.entry(even) if len(by_test) == len(tests) else wording.ABSENT)
        for metric in costs.values():
            if arm[0].is_time_ratio(metric):
                row += wording.ratio_entries(even, metric)
            else:
                row.append(shown.entry(even, metric) if over_seeds(even, metric) else "")
        row += (entry(even) for entry in columns.values())
        rows.append([*row, ", ".join(seen_by(arm))] if shows_seen else row)
    title = shown.block_title(cells) + ("" if arm_axes else wording.mark(cells))
    header = [*arm_axes, *(str(test[0]) if test else shown.metric.name for test in tests)]
    header += ["mean"] if len(tests) > 1 else []
    for heading, metric in costs.items():
        header += [heading, f"{heading}, 95%"] if cells[0].is_time_ratio(metric) else [heading]
    header += [*columns, "also saw"] if shows_seen else columns
    return Block(title, header, rows, len(arm_axes), frozenset(bold))


def _legend(record: StudyRecord, header: Sequence[str]) -> Iterator[str]:
    cells, seeds, shown = record.cells, len(record.values["seed"]), record.shown
    yield shown.entries_note(for_paper=False)
    if tests := record.differences["p"].count():
        yield (
            f"Bold: {shown.better} {record.CELL.spell(record.reference)} by {wording.TEST}, "
            f"p < {ALPHA} after Holm's correction for {counted(tests, 'comparison')}."
        )
        if seeds < FEWEST_SEEDS and "these_images_p" not in record.differences:
            yield f"No entry can pass that with fewer than {FEWEST_SEEDS} seeds."
    yield from sampling_notes(record)
    if rounds := record.heading.rounds:
        yield (
            "An entry with fewer seeds shows their number as n. Costs, effects and most figures "
            f"use only the {wording.first_seeds(rounds.first)}, which every entry has."
        )
    if len(record.tests) > 1:
        test = record.heading.test_axes[0]
        yield f"Mean: over the {test}s within each seed, and then over the seeds."
    yield from wording.marks_note(cells)
    if wording.device_mark(cells):
        yield (
            f"{wording.OTHER_DEVICE_NOTE} Each rounds in its own way, which adds noise to "
            "the difference between the arms."
        )
    yield from shown.notes(header[len(record.arm_axes) :], for_paper=False)
    if any(map(cells[0].is_time_ratio, shown.costs().values())):
        yield wording.TIME_RATIO_NOTE
    if any(
        cell.is_time_ratio(ratio) and cell.timed_sides(ratio)[1] and ratio not in cell.metrics
        for ratio in shown.offered_costs().values()
        for cell in cells
    ):
        yield (
            "Time is left out for a seed in which an arm and the baseline arm were not timed "
            f"alike. Both must be run {wording.TIMED_ALIKE}. To time everything again, give the "
            "study an empty --storage."
        )


def _failures(cells: Sequence[CellResult]) -> Iterator[str]:
    failed = (cell for cell in cells if cell.status == "failed")
    # Each has a log of its own, whose address follows the cause.
    for group in groups(failed, lambda cell: cell.error.partition(" Its output")[0]).values():
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        yield f"Failed: {group[0].name}{others}. {group[0].error}"
