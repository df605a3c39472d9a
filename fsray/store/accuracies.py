"""The file in which an `evaluate` stage leaves the accuracy of each episode, in percent."""

from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray

EPISODES_FILE = "episodes.parquet"


def write_accuracies(folder: Path, accuracies: NDArray[np.float64]) -> None:
    table = pyarrow.table({"episode": np.arange(len(accuracies)), "accuracy": accuracies})
    pyarrow.parquet.write_table(table, folder / EPISODES_FILE)


def read_accuracies(folder: Path) -> NDArray[np.float64]:
    with pyarrow.parquet.ParquetFile(folder / EPISODES_FILE) as file:
        return np.asarray(file.read()["accuracy"])
