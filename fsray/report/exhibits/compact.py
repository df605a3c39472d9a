"""The short tables that a run prints."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fsray.errors import first_few
from fsray.report import wording
from fsray.report.exhibits.ablation import remarks
from fsray.report.exhibits.gains import Gains
from fsray.report.exhibits.main_table import failure_notes
from fsray.report.table import Block, Table
from fsray.results.cells import groups
from fsray.results.record import StudyRecord
from fsray.search.records import spell_point
from fsray.stats.paired import ALPHA

MOST_SCORE_COLUMNS, _MOST_GAINS = 6, 12
SAW = "also saw"

Entries = dict[tuple[str, ...], dict[str, str]]  # by a row's labels, and then by heading


def compact_table(record: StudyRecord, paper: Table) -> Table:
    """The paper's table, less the columns that say nothing and the notes that change nothing."""
    count = len(groups(record.cells, record.heading.test_axes[1:]))
    blocks, gains = paper.blocks[:count], Gains(record)
    if count > 1 and not (record.heading.paper.columns or record.findings):
        blocks = [_side_by_side(blocks, len(record.tests))]
    notes = list(_notes(record, blocks, gains))
    of_tuning = list(gains.blocks(tuned_only=True))
    if 0 < sum(len(each.rows) for each in of_tuning) <= _MOST_GAINS:
        blocks += of_tuning
    elif best := [(each.name, each.best) for each in record.searches if each.best]:
        points = (f"{name} chose {spell_point(trial.used_point)}" for name, trial in best)
        notes.append(f"{first_few(points, 3)}.")
    blocks = [without_constant_columns(each) for each in blocks]
    return Table(record.heading.title, record.heading.question, blocks, notes)


def compact_effects(tables: Iterable[Table]) -> Iterator[Table]:
    """The components' effects by their main measure, and the interactions that are decided."""
    for at, table in enumerate(tables):
        block = table.blocks[0]
        if at:
            rows = [row for row in block.rows if row[block.header.index("verdict")] != "unresolved"]
            block = replace(block, rows=rows, bold=frozenset())
        if block.rows:
            yield replace(table, blocks=[without_constant_columns(block)], notes=[])


def without_constant_columns(block: Block) -> Block:
    """Drops the empty columns, and labels and costs that are the same in every row."""

    def says_something(at: int) -> bool:
        entries = {row[at] for row in block.rows}
        if len(entries) > 1:
            return True
        is_label = at < block.label_columns or block.header[at] == SAW
        return not (entries <= {"", "1.00×"} or (is_label and len(block.rows) > 1))

    return block.with_columns(list(filter(says_something, range(len(block.header)))))


def _side_by_side(blocks: Sequence[Block], tests: int) -> Block:
    """The scores of all blocks in one. Where those are many, it has each block's mean."""
    labels, entries, bold = blocks[0].label_columns, Entries(), set()
    is_wide = tests > 1 and tests * len(blocks) > MOST_SCORE_COLUMNS
    places = [labels + tests] if is_wide else range(labels, labels + tests)
    for block in blocks:
        for at, row in enumerate(block.rows):
            own = entries.setdefault(name := tuple(row[:labels]), {})
            for place in places:
                heading = block.title if tests == 1 else f"{block.header[place]}, {block.title}"
                own[heading] = row[place]
                if (at, place) in block.bold:
                    bold.add((name, heading))
            if block.header[-1] == SAW and row[-1] not in own.get(SAW, ""):
                own[SAW] = "; ".join(filter(None, [own.get(SAW), row[-1]]))
    title = blocks[0].header[labels] if tests == 1 else ""
    merged = block_of(title, blocks[0].header[:labels], entries)
    names = list(entries)
    return replace(
        merged, bold=frozenset((names.index(n), merged.header.index(h)) for n, h in bold)
    )


def _notes(record: StudyRecord, blocks: Sequence[Block], gains: Gains) -> Iterator[str]:
    cells, shown = record.cells, record.shown
    yield shown.entries_note(for_paper=False)
    if record.findings:
        yield "Δ: the difference from the full method. Bold: the best mean."
        yield from remarks(record.findings)
    elif any(block.bold for block in blocks):
        yield f"Bold: {shown.better} {record.CELL.spell(record.reference)}, Holm's p < {ALPHA}."
    yield from wording.marks_note(cells)
    if wording.device_mark(cells):
        yield wording.OTHER_DEVICE_NOTE
    yield from shown.cautions()
    yield from record.summary.get("warnings", ())
    yield from gains.notes()
    yield from failure_notes(cells)
    yield from gains.failures()


def block_of(title: str, labels: Sequence[str], entries: Entries) -> Block:
    headings = dict.fromkeys(heading for own in entries.values() for heading in own)
    header = sorted(headings, key=lambda heading: heading == SAW)
    rows = [
        [*name, *(own.get(e, "" if e == SAW else wording.ABSENT) for e in header)]
        for name, own in entries.items()
    ]
    return Block(title, [*labels, *header], rows, len(labels))
