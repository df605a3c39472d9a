"""The accuracy table with the columns that a study chose, and only the notes that a paper needs."""

from collections.abc import Iterator
from dataclasses import replace

from fsray.fewshot.exhibits.beside_published import protocol_notes
from fsray.report import wording
from fsray.report.paper import ALL_TARGETS
from fsray.report.table import Block, Table
from fsray.results.cells import spell
from fsray.results.record import StudyRecord
from fsray.results.search_costs import HEADING, SearchCosts
from fsray.stats.paired import ALPHA

_COSTS = {"time", "FLOPs", "train time", "train FLOPs"}


def paper_table(record: StudyRecord, table: Table) -> Table:
    """From the whole accuracy table, whose first blocks are one for each shot count."""
    heading, count = record.heading, len(record.values["shots"])
    blocks = [_chosen(record, block) for block in table.blocks[:count]]
    caption = heading.paper.caption or f"Few-shot accuracy ({heading.title})"
    notes = " ".join(_notes(record, blocks))
    return Table(caption, "", [*blocks, *table.blocks[count:]], [notes])


def _chosen(record: StudyRecord, block: Block) -> Block:
    """A ratio of times keeps its interval beside it, and any cost brings that of the search."""
    labels, targets = block.label_columns, len(record.values["target"])
    others = range(labels, len(block.header))

    def places(column: str) -> list[int]:
        if column == ALL_TARGETS or (column == "mean" and targets == 1):
            return list(others[:targets])
        names = [column, f"{column}, 95%", *([HEADING] if column in _COSTS else [])]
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
    heading, cells, seeds = record.heading, record.cells, len(record.values["seed"])
    header, names = blocks[0].header, heading.paper.names
    episodes = wording.episode_counts(cells)
    if seeds > 1:
        yield f"Accuracy in %: mean ± standard deviation over {seeds} seeds of {episodes}."
    else:
        yield f"Accuracy in % ± the 95% interval over {episodes}, for one seed."
    if heading.rounds:
        yield (
            "Seeds were added until claims resolved, and the tests allow for that. Means and costs "
            f"use the {wording.first_seeds(heading.rounds.first)}."
        )
    if any(block.bold for block in blocks):
        values = record.reference.items()
        baseline = "/".join(names.get(str(value), spell(axis, value)) for axis, value in values)
        yield f"Bold: above {baseline} ({wording.TEST}, Holm's p < {ALPHA})."
    yield from wording.marks_note(cells)
    if wording.device_mark(cells):
        yield wording.OTHER_DEVICE_NOTE
    if record.searches:
        yield SearchCosts(record).note
    if _COSTS.intersection(header):
        training = " (or of training, where marked)" * any(e.startswith("train ") for e in header)
        yield (
            f"Costs are those of adaptation and evaluation{training}, relative to the baseline arm."
        )
    if {"time", "train time"}.intersection(header):
        yield "A ratio of times is a geometric mean over seeds."
    if "also saw" in header:
        yield f"{names.get('also saw', 'Also saw')}: what an arm had beside the support set."
    else:
        yield from _what_methods_saw(record)
    if any(cell.status != "finished" for cell in cells):
        yield "An entry with failed or unfinished runs shows their count in place of a mean."
    yield from protocol_notes(record)


def _what_methods_saw(record: StudyRecord) -> Iterator[str]:
    """A table must say so even without that column."""
    methods: dict[str, dict[str, None]] = {}
    for cell in record.cells:
        name = cell.experiment.method_name
        for words in cell.saw:
            methods.setdefault(words, {})[record.heading.paper.names.get(name, name)] = None
    for words, names in methods.items():
        yield f"Also saw {words}: {', '.join(names)}."
