"""A record as two files, so that a report needs no store, no data and no torch."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from pydantic import TypeAdapter, ValidationError

from fsray.errors import InputError
from fsray.fewshot.dotted import experiment_reader
from fsray.fewshot.results.image_sampling import TargetImages
from fsray.results.cells import CellResult, Status, is_score
from fsray.results.record import Heading, StudyRecord
from fsray.search.records import SearchRecord
from fsray.settings import Value
from fsray.store.manifest import Manifest
from fsray.store.migrations.format_1 import upgraded_record

RECORD = "record.json"
EPISODES = "episodes.parquet"
FORMAT = 2


@dataclass(frozen=True)
class _Cell:
    settings: dict[str, Value]  # those that are not the same in all cells, and the axes
    evaluate_key: str
    status: Status
    error: str
    stages: list[str]
    baseline_stages: list[str]
    episodes: int
    accuracy: float | None  # shows whether the episodes' file belongs to this one
    untuned_accuracy: float | None = None


@dataclass(frozen=True)
class _Record:
    format: int
    heading: Heading
    summary: dict[str, Any]
    notes: list[str]
    axes: list[str]
    settings: dict[str, Value]
    inputs: list[tuple[str, Manifest]]
    cells: list[_Cell]
    run_ids: list[str]
    stages: dict[str, Manifest]
    searches: list[SearchRecord]
    targets: dict[str, TargetImages] = field(default_factory=dict)


_JSON = TypeAdapter(_Record)


def record_files(record: StudyRecord) -> dict[str, bytes]:
    common = record.common_settings
    stages = (stage for cell in record.cells for stage in (*cell.stages, *cell.baseline_stages))
    cells = [
        _Cell(
            {key: value for key, value in cell.settings.items() if key not in common},
            cell.evaluate_key,
            cell.status,
            cell.error,
            [stage.key for stage in cell.stages],
            [stage.key for stage in cell.baseline_stages],
            0 if cell.accuracies is None else len(cell.accuracies),
            cell.metrics.get("accuracy"),
            cell.untuned_accuracy,
        )
        for cell in record.cells
    ]
    stored = _Record(
        FORMAT,
        record.heading,
        record.summary,
        list(record.notes),
        list(record.values),
        common,
        list(record.inputs),
        cells,
        list(record.run_ids),
        {stage.key: stage for stage in stages},
        list(record.searches),
        dict(record.targets),
    )
    return {EPISODES: record.episodes.to_parquet(index=False), RECORD: _JSON.dump_json(stored)}


def read_record(folder: Path, files: Mapping[str, bytes] | None = None) -> StudyRecord:
    """The record in a folder, or in `files`, which messages then call by the folder's name."""
    try:
        content = json.loads(files[RECORD] if files else (folder / RECORD).read_bytes())
        if content["format"] > FORMAT:
            raise InputError(f"A newer fsray wrote {folder / RECORD}. Upgrade fsray.")
        stored = _JSON.validate_python(upgraded_record(content))
        with BytesIO(files[EPISODES]) if files else (folder / EPISODES).open("rb") as file:
            episodes = pyarrow.parquet.ParquetFile(file)
            table = episodes.read(list(filter(is_score, episodes.schema_arrow.names)))
        ends = np.cumsum([cell.episodes for cell in stored.cells])
        scores = {name: np.split(table[name].to_numpy(), ends) for name in table.column_names}
        *accuracies, rest = scores.pop("accuracy")
        cells = list(_results(stored, accuracies, scores))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"A report needs {RECORD} and {EPISODES}: {error}.") from None
    except (ValueError, KeyError, TypeError, pyarrow.ArrowException) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"{RECORD} or {EPISODES} in {folder} is damaged: {cause}") from None
    if len(rest) or not all(map(_agrees, stored.cells, accuracies)):
        raise InputError(f"{RECORD} and {EPISODES} in {folder} are not of the same run.")
    return StudyRecord(
        stored.heading,
        cells,
        stored.notes,
        stored.inputs,
        stored.run_ids,
        stored.summary,
        stored.searches,
        stored.targets,
    )


def _results(
    stored: _Record, accuracies: list[Any], scores: dict[str, list[Any]]
) -> Iterator[CellResult]:
    read = experiment_reader(stored.settings)
    for at, (cell, own) in enumerate(zip(stored.cells, accuracies, strict=True)):
        yield CellResult(
            {axis: cell.settings[axis] for axis in stored.axes},
            read(cell.settings),
            cell.evaluate_key,
            cell.status,
            cell.error,
            [stored.stages[key] for key in cell.stages],
            [stored.stages[key] for key in cell.baseline_stages],
            own if cell.status == "finished" else None,
            cell.untuned_accuracy,
            {name: each[at] for name, each in scores.items() if not np.isnan(each[at]).all()},
        )


def _agrees(cell: _Cell, accuracies: Any) -> bool:
    return len(accuracies) == cell.episodes and (
        cell.accuracy is None or abs(accuracies.mean() - cell.accuracy) < 1e-9
    )
