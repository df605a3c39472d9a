"""A table's three files."""

import re
from functools import cached_property

from fsray.report.latex import latex
from fsray.report.paper import for_a_paper, short_paths
from fsray.report.table import Table
from fsray.results.record import StudyRecord


class TableWriter:
    def __init__(self, record: StudyRecord) -> None:
        self._record = record

    def files(self, table: Table, folder: str = "", paper: Table | None = None) -> dict[str, bytes]:
        """`paper` takes the table's place in LaTeX."""
        heading = self._record.heading
        parts = [heading.study, heading.preset, *[table.name] * bool(folder)]
        label = "tab:" + re.sub(r"[^A-Za-z0-9]+", "-", "-".join(parts))
        printed = for_a_paper(paper or table, heading.paper.names, self._paths)
        return {
            f"{folder}{table.name}.md": table.markdown().encode(),
            f"{folder}{table.name}.csv": table.csv().encode("utf-8-sig"),  # or Excel garbles the ±
            f"{folder}{table.name}.tex": latex(printed, label).encode(),
        }

    @cached_property
    def _paths(self) -> dict[str, str]:
        return short_paths({v for cell in self._record.cells for v in cell.settings.values()})
