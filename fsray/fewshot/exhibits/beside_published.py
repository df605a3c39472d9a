"""The paper's figures, beside ours."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from fsray.fewshot.exhibits import words
from fsray.fewshot.results.cell import FewShotResult, spell
from fsray.fewshot.results.published_tables import (
    PublishedRow,
    PublishedTable,
    authors_defaults_notes,
    meaning,
)
from fsray.fewshot.results.record import FewShotRecord
from fsray.report import wording
from fsray.report.table import Block, Table
from fsray.results.cells import groups
from fsray.settings import Value


def published_tables(record: FewShotRecord) -> Iterator[Table]:
    for table in record.heading.published:
        yield _beside_ours(record, table)


def protocol_notes(record: FewShotRecord) -> Iterator[str]:
    """The notes that a table for a paper needs, if the study has published figures."""
    tables = record.heading.published
    if any(table.departures for table in tables):
        yield "The settings or the data are not those of the published protocol."
    if tables:
        yield from authors_defaults_notes(cell.settings for cell in record.cells)


def _beside_ours(record: FewShotRecord, table: PublishedTable) -> Table:
    first = table.rows[0]
    keys = table.label_columns(record.axes)
    ours = groups(record.cells, keys)
    matched = [(row, ours.get(tuple(row.settings[key] for key in keys), [])) for row in table.rows]
    matched = [(row, cells) for row, cells in matched if cells] or matched
    cells = [cell for _, each in matched for cell in each]

    shown = [key for key in keys if key != "shots"]
    own_axes = [a for a in record.axes if a not in (*keys, "target") and len(record.values[a]) > 1]
    paired = [column for column in first.figures if _of_column(cells, column)]
    header = [*shown, *own_axes]
    for column in first.figures:
        name = column.partition(":")[0]
        header += [f"{name}, paper", f"{name}, ours"] if column in paired else [f"{name}, paper"]
    blocks: dict[str, list[list[str]]] = {}
    is_as_published, standings = _as_published(record, table), set()
    for row, each in matched:
        title = spell("shots", row.settings["shots"]) if "shots" in keys else ""
        for arm in groups(each, own_axes).values() or [[]]:
            labels = [*(str(row.settings[key]) for key in shown), *[""] * len(own_axes)]
            labels = wording.labels(arm, [*shown, *own_axes]) if arm else labels
            beside = [cell for column in paired for cell in _of_column(arm, column)]
            is_comparable = all(map(is_as_published, beside))
            standing = ("yes" if is_comparable else "no") if beside else wording.ABSENT
            standings.add(standing)
            blocks.setdefault(title, []).append([*labels, *_figures(row, arm, paired), standing])

    if standings >= {"yes", "no"} and not _has_times(paired):
        header.append("comparable")
    else:
        blocks = {title: [row[:-1] for row in rows] for title, rows in blocks.items()}
    labelled = len(shown) + len(own_axes)
    return Table(
        f"Published: {table.citation}",
        _standing(table, standings, paired),
        [Block(title, header, rows, labelled) for title, rows in blocks.items()],
        [*_notes(record, table, paired), *table.notes, *wording.marks_note(cells)],
        name=f"published_{table.name}",
        folded=not paired,
    )


def _as_published(record: FewShotRecord, table: PublishedTable) -> Callable[[FewShotResult], bool]:
    def values(point: Mapping[str, Value]) -> tuple[Value | None, ...]:
        return tuple(map(point.get, record.axes))

    # `following` is worked out before any search, so it has the cells that one then tuned.
    tuned = {values(point) for search in record.searches for point in search.cells}
    following = set(map(values, table.following)) - tuned
    return lambda cell: values(cell.axes) in following and not any(map(cell.has, table.exceptions))


def _has_times(columns: list[str]) -> bool:
    return any(meaning(column)[1].endswith(("overhead", "seconds")) for column in columns)


def _of_column(cells: Sequence[FewShotResult], column: str) -> list[FewShotResult]:
    target, _ = meaning(column)
    return [e for e in cells if not target or target.lower() == str(e.axes["target"]).lower()]


def _figures(row: PublishedRow, cells: Sequence[FewShotResult], paired: list[str]) -> Iterator[str]:
    for column, figure in row.figures.items():
        yield figure or wording.ABSENT
        if column in paired:
            yield words.entry(_of_column(cells, column), meaning(column)[1])


def _standing(table: PublishedTable, standings: set[str], paired: list[str]) -> str:
    if not paired:
        return "Not comparable: this grid has none of the paper's cells."
    if _has_times(paired):
        return (
            "Not comparable under any preset: the paper measured its costs with a loop that runs "
            "the backbone again for every episode."
        )
    if "no" not in standings:
        return "Comparable: ours follow the published protocol."
    if "yes" in standings:
        return "Partly comparable: the last column says which rows follow the published protocol."
    if table.departures is None:
        return "Not comparable: the table was read without the paper's settings."
    return "Not comparable: the settings or the data depart from the published protocol."


def _notes(record: FewShotRecord, table: PublishedTable, paired: list[str]) -> Iterator[str]:
    if any(meaning(column)[1] == "accuracy" for column in table.rows[0].figures):
        if any("±" in figure for row in table.rows for figure in row.figures.values()):
            yield "The paper's ± is a 95% interval over episodes."
        if paired and len(record.values["seed"]) > 1:
            yield "Our ± is the standard deviation over seeds."
        elif paired:
            yield "Our ± is a 95% interval, for one seed."
    if unchecked := [name for name, count in table.images.items() if count is None]:
        yield f"The paper's number of images is not known for {', '.join(unchecked)}."
    if paired:
        yield from authors_defaults_notes(cell.settings for cell in record.cells)
