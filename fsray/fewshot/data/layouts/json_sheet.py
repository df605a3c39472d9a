"""A table of images and labels that is saved as JSON, or as a line of JSON for each image."""

import json
from pathlib import Path
from typing import Any

from fsray.fewshot.data.layouts import column_roles
from fsray.fewshot.data.layouts.column_roles import NoLabelsError
from fsray.fewshot.data.layouts.label_sheet import is_file_name
from fsray.fewshot.data.layouts.listing import PARTS
from fsray.table_reading import Sheet, read_text, require_size

SUFFIXES = (".json", ".jsonl", ".ndjson")
_HEADERS = {2: ("path", "label"), 3: ("path", "label_id", "label")}  # the second is CoOp's


def read_json_sheet(path: Path, names_images: bool) -> Sheet:
    """With `names_images`, the user has said which field does."""
    numbered, unit = _parsed(path)
    records = [_record(each) for _, each in numbered]
    header = list(dict.fromkeys(key for record in records for key in record))
    require_size(path, len(records), len(header))
    rows = [[_field(record.get(key)) for key in header] for record in records]
    has_images = names_images or column_roles.matching(header, column_roles.IMAGE)
    if not (rows and all(records) and (has_images or any(map(is_file_name, rows[0])))):
        raise NoLabelsError(
            f"{path} lists no images. Expected a record or a [path, label] for each image, alone "
            "or under train, val and test; or labels by file name."
        )
    entries = [entry for row in rows for entry in row]
    return Sheet(path, header, entries, [number for number, _ in numbered], unit)


def _parsed(path: Path) -> tuple[list[tuple[int, Any]], str]:
    """The rows with their numbers, and what those count."""
    content, number = read_text(path), 0
    try:
        if path.suffix.lower() == ".json":
            return list(enumerate(_rows(json.loads(content)), 1)), "record"
        rows = []
        for number, line in enumerate(
            content.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        ):
            if line.strip():
                rows.append((number + 1, json.loads(line)))
        return rows, "line"
    except json.JSONDecodeError as error:
        line_number = number + error.lineno
        raise NoLabelsError(f"{path}, line {line_number}, is not JSON: {error.msg}.") from None
    except RecursionError:
        raise NoLabelsError(f"{path} is nested too deeply to be a list of images.") from None


def _rows(content: Any) -> list[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if not all(isinstance(each, list) for each in content.values()):
        return [list(pair) for pair in content.items() if is_file_name(next(iter(content)))]
    if all(key.lower() in PARTS for key in content):
        records = ((part, _record(row)) for part, rows in content.items() for row in rows)
        return [record and record | {"split": part} for part, record in records]
    return next(iter(content.values())) if len(content) == 1 else []


def _record(row: Any) -> dict[str, Any]:
    if isinstance(row, list):
        return dict(zip(_HEADERS.get(len(row), ()), row, strict=False))
    return row if isinstance(row, dict) else {}


def _field(value: Any) -> str:
    if isinstance(value, list):  # several labels, as tables join them
        return "|".join(map(str, value))
    return "" if value is None else str(value).strip()
