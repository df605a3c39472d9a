"""The main table with the columns that a study chose, and only the notes that a paper needs."""

from collections.abc import Iterator
from dataclasses import replace

from fsray.report import wording
from fsray.report.paper import ALL_TARGETS
from fsray.report.table import Block, Table
from fsray.results.cells import groups
from fsray.results.record import StudyRecord
from fsray.stats.paired import ALPHA


def paper_table(record: StudyRecord, table: Table) -> Table:
    """From the whole main table, whose first blocks are one for each kind of test."""
    heading = record.heading
    count = len(groups(record.cells, heading.test_axes[1:]))
    blocks = [_chosen(record, block) for block in table.blocks[:count]]
    caption = heading.paper.caption or f"{record.shown.caption} ({heading.title})"
    notes = " ".join(_notes(record, blocks))
    return Table(caption, "", [*blocks, *table.blocks[count:]], [notes])


def _chosen(record: StudyRecord, block: Block) -> Block:
    """A ratio of times keeps its interval beside it, and any cost brings that of the search."""
    labels, targets = block.label_columns, len(record.tests)
    others = range(labels, len(block.header))

    def places(column: str) -> list[int]:
        are_all = column == ALL_TARGETS or (column == "mean" and targets == 1)
        if are_all and record.heading.test_axes:
            return list(others[:targets])
        names = [column, f"{column}, 95%", *(record.shown.BESIDE_COSTS.get(column, ()))]
        return [at for at in others if block.header[at] in names]

    wanted = dict.fromkeys(at for column in record.heading.paper.columns for at in places(column))
    kept = [*range(labels), *(wanted or others)]
    return replace(
        block,
        header=[block.header[at] for at in kept],
        rows=[[row[at] for at in kept] for row in block.rows],
        bold=frozenset((row, kept.index(at)) for row, at in block.bold if at in kept),
    )


def _notes(record: StudyRecord, blocks: list[Block]) -> Iterator[str]:
    heading, cells, shown = record.heading, record.cells, record.shown
    header, names = blocks[0].header[blocks[0].label_columns :], heading.paper.names
    yield shown.entries_note(for_paper=True)
    if heading.rounds:
        yield (
            "Seeds were added until claims resolved, and the tests allow for that. Means and costs "
            f"use the {wording.first_seeds(heading.rounds.first)}."
        )
    if any(block.bold for block in blocks):
        values = record.reference.items()
        baseline = "/".join(
            names.get(str(value), record.CELL.spell({axis: value})) for axis, value in values
        )
        yield f"Bold: {shown.better} {baseline} ({wording.TEST}, Holm's p < {ALPHA})."
    yield from wording.marks_note(cells)
    if wording.device_mark(cells):
        yield wording.OTHER_DEVICE_NOTE
    yield from shown.notes(header, for_paper=True)
    if any(cell.status != "finished" for cell in cells):
        yield "An entry with failed or unfinished runs shows their count in place of a mean."
    yield from shown.closing_notes()
