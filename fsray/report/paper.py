"""Tables as they go into a paper: in the user's names, and with nothing of this machine."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from fsray.errors import InputError, unknown
from fsray.report.latex import latex
from fsray.report.table import Block, Table
from fsray.report.wording import MARK

if TYPE_CHECKING:
    from fsray.results.record import StudyRecord

ALL_TARGETS = "targets"
COLUMNS = (ALL_TARGETS, "mean", "time", "FLOPs", "train time", "train FLOPs", "also saw")

_START = r"(?:~|\.\.?)?/"
# Within a setting, such as `a+/data/b`, a path can hold spaces. Within a sentence it cannot.
_IN_A_SETTING = re.compile(rf"(?:^|(?<=[:+]))({_START}[^+]+)")
_IN_A_SENTENCE = re.compile(rf"(?<![^\s(='\"]){_START}(?:[^\s/]+/)+(?=[^\s/])")


@dataclass(frozen=True)
class PaperForm:
    """What a study says of its LaTeX tables."""

    names: dict[str, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)  # of the main table; none means all
    caption: str = ""

    @classmethod
    def checked(
        cls,
        names: Mapping[str, str],
        columns: Iterable[str],
        caption: str,
        tests: Iterable[str] | None,
    ) -> "PaperForm":
        """`tests` are those of all presets. Where a task has none, any metric is a column."""
        if not isinstance(names, Mapping) or not all(isinstance(e, str) for e in names.values()):
            raise InputError("`names` gives texts for fsray's names, like {'bn': 'BatchNorm'}.")
        if isinstance(columns, str):
            raise InputError(f"Give `columns` as a list: [{columns!r}].")
        known, chosen = [*COLUMNS, *(tests or ())], list(dict.fromkeys(columns))
        for column in chosen:
            if not isinstance(column, str) or (tests is not None and column not in known):
                raise unknown("column", str(column), known)
        return cls({str(name): text for name, text in names.items()}, chosen, str(caption))


def short_paths(values: Iterable[object]) -> dict[str, str]:
    """For each path among settings' values, as much of its end as tells it from the others."""
    paths = {path for value in values for path in _IN_A_SETTING.findall(str(value))}
    parts = {path: PurePosixPath(path).parts for path in paths}

    def end(own: tuple[str, ...]) -> str:
        others = [each for each in parts.values() if each != own]
        is_own = (n for n in range(1, len(own)) if all(e[-n:] != own[-n:] for e in others))
        return "/".join(own[-next(is_own, len(own) - 1) :])

    return {path: end(parts[path]) for path in sorted(paths, key=len, reverse=True)}


def for_a_paper(table: Table, names: Mapping[str, str], paths: Mapping[str, str]) -> Table:
    """A name is replaced where it is a whole label or heading."""

    def plain(text: str) -> str:
        for path, end in paths.items():
            text = text.replace(path, end)
        return _IN_A_SENTENCE.sub("", text)

    def named(text: str) -> str:
        name = text.removesuffix(f" {MARK}")
        return names[name] + text[len(name) :] if name in names else plain(text)

    def block(each: Block) -> Block:
        labels = each.label_columns
        rows = [[*map(named, row[:labels]), *map(plain, row[labels:])] for row in each.rows]
        header = list(map(named, each.header))
        return replace(each, title=named(each.title), header=header, rows=rows)

    return replace(
        table,
        title=plain(table.title),
        question=plain(table.question),
        blocks=list(map(block, table.blocks)),
        notes=list(map(plain, table.notes)),
    )


class TableWriter:
    def __init__(self, record: "StudyRecord") -> None:
        self._record = record

    def files(self, table: Table, folder: str = "", paper: Table | None = None) -> dict[str, bytes]:
        """`paper` takes the table's place in LaTeX."""
        heading = self._record.heading
        parts = [heading.study, heading.preset, *([table.name] if folder else [])]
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
