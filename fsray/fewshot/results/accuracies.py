"""The files in which an `evaluate` stage leaves each episode's accuracy and other scores."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray

from fsray.store.manifest import RESULT_FILE
from fsray.store.migrations.format_1 import upgraded_scores

EPISODES_FILE = RESULT_FILE
SCORES_FILE = "scores.parquet"


def write_accuracies(folder: Path, accuracies: NDArray[np.float64]) -> None:
    table = pyarrow.table({"episode": np.arange(len(accuracies)), "accuracy": accuracies})
    pyarrow.parquet.write_table(table, folder / EPISODES_FILE)


def read_accuracies(folder: Path) -> NDArray[np.float64]:
    with pyarrow.parquet.ParquetFile(folder / EPISODES_FILE) as file:
        return np.asarray(file.read()["accuracy"])


def write_scores(folder: Path, scores: Mapping[str, NDArray[np.float64]]) -> None:
    pyarrow.parquet.write_table(pyarrow.table(dict(scores)), folder / SCORES_FILE)


def read_scores(folder: Path) -> dict[str, NDArray[np.float64]]:
    if not (folder / SCORES_FILE).exists():
        return {}
    with pyarrow.parquet.ParquetFile(folder / SCORES_FILE) as file:
        table = file.read()
    return upgraded_scores({name: np.asarray(table[name]) for name in table.column_names})
