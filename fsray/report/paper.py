"""Tables as they go into a paper: in the user's names, and with nothing of this machine."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from fsray.errors import InputError, unknown
from fsray.report.table import Block, Table
from fsray.report.wording import TRANSDUCTIVE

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
    columns: list[str] = field(default_factory=list)  # of the accuracy table; none means all
    caption: str = ""

    @classmethod
    def checked(
        cls, names: Mapping[str, str], columns: Iterable[str], caption: str, targets: Iterable[str]
    ) -> "PaperForm":
        """`targets` are those of all the study's presets."""
        if not isinstance(names, Mapping) or not all(isinstance(e, str) for e in names.values()):
            raise InputError("`names` gives texts for fsray's names, like {'bn': 'BatchNorm'}.")
        if isinstance(columns, str):
            raise InputError(f"Give `columns` as a list: [{columns!r}].")
        known, chosen = [*COLUMNS, *targets], list(dict.fromkeys(columns))
        for column in chosen:
            if column not in known:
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
        name = text.removesuffix(f" {TRANSDUCTIVE}")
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
