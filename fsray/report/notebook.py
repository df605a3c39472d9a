"""A run's results as one text, for a notebook's cell or a terminal."""

import base64
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fsray.report.table import Table, escape_markdown


def in_notebook() -> bool:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")


def as_markdown(
    table: Table, claims: Iterable[Mapping[str, Any]], figures: Iterable[Path] = ()
) -> str:
    """The table, the verdicts and the embedded PNG figures as Markdown."""
    verdicts = [
        f"- **{row['verdict']}**: {escape_markdown(row['claim'])}. " + escape_markdown(row["brief"])
        for row in claims
    ]
    parts = [table.markdown()]
    parts += ["## Claims\n", *verdicts, ""] if verdicts else []
    for file in figures:
        image = base64.b64encode(file.read_bytes()).decode()
        parts.append(f"![{escape_markdown(file.stem)}](data:image/png;base64,{image})\n")
    return "\n".join(parts)
