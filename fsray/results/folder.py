"""What a run returns, and the files that it leaves."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fsray.errors import InputError
from fsray.printable import printable
from fsray.report.exhibits.ablation import effect_tables, which_matter, with_check_marks
from fsray.report.exhibits.compact import compact_effects, compact_table
from fsray.report.exhibits.evidence import verdict_rows
from fsray.report.exhibits.main_table import main_table, paper_table
from fsray.report.notebook import as_markdown, in_notebook
from fsray.report.paper import TableWriter
from fsray.report.table import Table, csv_line, escape_markdown
from fsray.results.earlier import keep_earlier
from fsray.results.record import PRIVATE, StudyRecord
from fsray.results.record_files import RECORD, read_record, record_files
from fsray.results.replacement import holding

_PROGRESS = ".progress"  # the record of a run that has not ended, or was killed
_WRITTEN = ".written"  # the files that fsray wrote, so that it removes no other


@dataclass(frozen=True, eq=False, kw_only=True)
class Results:
    """What `Study.run` returns. The frames hold what the files of the same names hold."""

    cells: pd.DataFrame
    """A row for each cell, with its axes, its status and its metrics."""
    episodes: pd.DataFrame = field(default_factory=pd.DataFrame)
    """In a few-shot study, a row for each episode of each cell."""
    summary: dict[str, Any]
    """How many cells finished, and how many stages were computed or reused."""
    table: Table
    """The main table. `table.markdown()` gives it as text."""
    folder: Path
    """Where the report, the tables and the figures are."""
    claims: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each claim, with its verdict."""
    differences: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Each arm minus the baseline arm, with a paired test."""
    effects: pd.DataFrame = field(default_factory=pd.DataFrame)
    """How much each axis matters."""
    components: pd.DataFrame = field(default_factory=pd.DataFrame)
    """In an ablation, each component's effect by each measure, with its verdict."""
    interactions: pd.DataFrame = field(default_factory=pd.DataFrame)
    """In a factorial ablation, the effect of one component with another minus without."""
    earlier: Path | None = None
    """Where the results are kept that these replaced."""
    _verdicts: list[dict[str, Any]] = field(default_factory=list, repr=False)
    _effect_tables: list[Table] = field(default_factory=list, repr=False)
    _paper: Table | None = field(default=None, repr=False)
    _compact: Table | None = field(default=None, repr=False)
    _answer: str = field(default="", repr=False)
    _read_predictions: Callable[[], pd.DataFrame] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read_predictions": None}  # it holds the whole plan

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """In a few-shot study, a row for each query. It is read from the store when asked for."""
        if self._read_predictions is None:
            raise InputError(
                "Only what `Study.run` returns can name each query's image. Run the study again; "
                "it computes nothing that the store has."
            )
        return self._read_predictions()

    @property
    def finished(self) -> bool:
        """Whether every cell has its result, and its untuned one where the table shows that."""
        is_whole = bool((self.cells["status"] == "finished").all())
        return is_whole and "untuned_errors" not in self.summary

    def show(self) -> None:
        """Prints the compact table and the verdicts. In a notebook it adds the figures."""
        if in_notebook():
            sys.modules["IPython"].display.display(self)
        else:
            print(printable(self._markdown()))

    def _repr_markdown_(self) -> str:
        figures = (each for each in written_files(self.folder) if each.suffix == ".png")
        return self._markdown(figures)

    def _markdown(self, figures: Iterable[Path] = ()) -> str:
        parts = [escape_markdown(self._answer) + "\n"] if self._answer else []
        parts += (each.markdown() for each in self._effect_tables)
        parts.append(as_markdown(self._compact or self.table, self._verdicts, figures))
        return "\n".join(parts)


def write_results(
    record: StudyRecord, folder: Path, with_figures: bool = True, kept: Iterable[Path] = ()
) -> Results:
    """Replaces all result files but those `kept`, or none. The record is first saved apart."""
    observations = write_progress(record, folder)
    results = _results(record, folder)
    files = observations | _derived_files(record, results, with_figures)
    files |= {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}
    files[_WRITTEN] = "\n".join(files).encode()
    with holding(folder) as held:
        stale = [path.relative_to(folder).as_posix() for path in written_files(folder)]
        earlier = keep_earlier(held, {*stale, *files}, record, files)
        held.replace(files, remove=[*stale, *_progress_files(record)])
        _remove_progress_folder(folder)
    return replace(results, earlier=earlier)


def result_files(record: StudyRecord) -> dict[str, bytes]:
    """The files of a result folder, by their paths within it."""
    return record_files(record) | _derived_files(record, _results(record, Path()), True)


def _derived_files(record: StudyRecord, results: Results, with_figures: bool) -> dict[str, bytes]:
    from fsray.report.page import report_files

    frames = ["cells", "claims", "differences", "effects"]
    if record.findings:
        frames += ["components", "interactions"]
    return {
        **{f"{name}.csv": as_csv(getattr(results, name)) for name in frames},
        **TableWriter(record).files(results.table, paper=results._paper),
        **_summary_file(record),
        **report_files(record, results.table, with_figures),
    }


def write_summary(record: StudyRecord, folder: Path) -> Results:
    """Writes only the summary, in a folder whose other files are of this record already."""
    with holding(folder) as held:
        held.replace(_summary_file(record), remove=_progress_files(record))
        _remove_progress_folder(folder)
    return _results(record, folder)


def _progress_files(record: StudyRecord) -> list[str]:
    return [f"{_PROGRESS}/{name}" for name in (RECORD, *record.FILES)]


def _remove_progress_folder(folder: Path) -> None:
    with suppress(OSError):
        (folder / _PROGRESS).rmdir()


def _summary_file(record: StudyRecord) -> dict[str, bytes]:
    return {"summary.json": json.dumps(record.summary, indent=2).encode() + b"\n"}


def _results(record: StudyRecord, folder: Path) -> Results:
    main = main_table(record)
    if record.findings:
        plain = replace(main, blocks=[replace(each, bold=frozenset()) for each in main.blocks])
        paper = with_check_marks(record, paper_table(record, plain))
    else:
        paper = paper_table(record, main)
    results = Results(
        cells=record.frame,
        summary=record.summary,
        table=main,
        folder=folder,
        claims=record.verdicts,
        differences=record.differences,
        effects=record.effects,
        _verdicts=list(verdict_rows(record)),
        _paper=paper,
        _compact=compact_table(record, paper),
        _answer=" ".join([*record.shown.answers(), *which_matter(record)]),
        **record.own_results,
    )
    if not record.findings:
        return results
    return replace(
        results,
        table=with_check_marks(record, results.table),
        components=record.findings.components,
        interactions=record.findings.interactions,
        _effect_tables=list(compact_effects(effect_tables(record))),
    )


def write_progress(record: StudyRecord, folder: Path) -> dict[str, bytes]:
    """Saves the record beside the last run's files, and returns the record's files."""
    files = record_files(record)
    with holding(folder) as held:
        held.replace({f"{_PROGRESS}/{name}": content for name, content in files.items()})
    return files


def rewrite_results(
    folder: Path, caption: str | None = None, names: Mapping[str, str] | None = None
) -> Results:
    """Writes the folder's files again from its latest record, with any new caption and names."""
    try:
        with holding(folder):
            record = latest_record(folder)
            # No record has the images, so their figures stay unless they are of an earlier run.
            is_newer = (folder / _PROGRESS / RECORD).is_file()
            kept = [] if is_newer else list(filter(_shows_images, written_files(folder)))
        paper = record.heading.paper
        caption = paper.caption if caption is None else caption
        paper = replace(paper, caption=caption, names={**paper.names, **(names or {})})
        record = replace(record, heading=replace(record.heading, paper=paper))
        return write_results(record, folder, kept=kept)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def latest_record(folder: Path) -> StudyRecord:
    latest = folder / _PROGRESS if (folder / _PROGRESS / RECORD).is_file() else folder
    if not (latest / RECORD).is_file():
        raise InputError(
            f"{folder} has no {RECORD}: an earlier fsray wrote it, or the file was not copied. Run "
            "the study's command again; it computes nothing that the store has. `fsray compare` "
            "works on cells.csv alone."
        )
    return read_record(latest)


def result_folders(place: Path, preset: str | None) -> list[Path]:
    """The result folders at `place`: itself, or those under a study's or an output folder."""

    def holds_results(folder: Path) -> bool:
        return any((folder / name).exists() for name in (RECORD, "cells.csv", _PROGRESS))

    if holds_results(place):
        return [place]
    below = (folder for depth in ("*/", "*/*/") for folder in sorted(place.glob(depth)))
    return [
        folder
        for folder in below
        if holds_results(folder) and folder.name != _PROGRESS and preset in (None, folder.name)
    ]


def written_files(folder: Path) -> list[Path]:
    """The files of the last run that are still there."""
    listing = folder / _WRITTEN
    names = set(listing.read_text(encoding="utf-8").splitlines() if listing.is_file() else ())
    found = (*folder.glob("*"), *folder.glob("*/*"))
    return sorted(path for path in found if path.relative_to(folder).as_posix() in names)


def shareable_files(folder: Path) -> list[Path]:
    """The written files that may leave this machine."""
    return [path for path in written_files(folder) if not _shows_images(path)]


def _shows_images(path: Path) -> bool:
    return path.name.startswith(PRIVATE)


def as_csv(frame: pd.DataFrame) -> bytes:
    rows = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    return "".join(f"{csv_line(row)}\n" for row in (frame.columns, *rows)).encode()
