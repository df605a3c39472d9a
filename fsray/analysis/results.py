"""What a run returns, and the files that it leaves."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fsray.analysis.table import Table

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, eq=False, kw_only=True)
class Results:
    """`cells`, `episodes` and `summary` hold what the files of the same names in `folder` hold."""

    cells: pd.DataFrame
    episodes: pd.DataFrame
    summary: dict[str, Any]
    table: Table
    folder: Path

    @property
    def finished(self) -> bool:
        """Whether every cell has its result."""
        return bool((self.cells["status"] == "finished").all())


def write_results(results: Results) -> None:
    files = {
        "cells.csv": results.cells.map(_as_text).to_csv(index=False).encode(),
        "episodes.parquet": results.episodes.to_parquet(index=False),
        "table.md": results.table.markdown().encode(),
        "summary.json": json.dumps(results.summary, indent=2).encode() + b"\n",
    }
    results.folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        draft = results.folder / f".{uuid.uuid4().hex}"
        draft.write_bytes(content)
        draft.replace(results.folder / name)


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
