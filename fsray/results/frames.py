"""Results as pandas frames: a row for each cell, and a row for each episode."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fsray.results.cells import MEASURES, METRICS, CellResult

# The column that says whether a cell's queries influenced each other. It takes the second name
# where the setting `transductive`, which says what was asked for, is an axis.
TRANSDUCTIVE, RAN_TRANSDUCTIVE = "transductive", "ran_transductive"


def cell_frame(cells: Sequence[CellResult], run_ids: Sequence[str], preset: str) -> pd.DataFrame:
    others = [name for name in MEASURES[len(METRICS) :] if any(name in c.measures for c in cells)]
    others += dict.fromkeys(name for c in cells for name in c.measures if name not in MEASURES)
    mark = RAN_TRANSDUCTIVE if TRANSDUCTIVE in cells[0].axes else TRANSDUCTIVE
    shows_untuned = any(cell.untuned_accuracy is not None for cell in cells)
    return pd.DataFrame(
        {
            **cell.axes,
            "status": cell.status,
            **{metric: cell.metrics.get(metric, np.nan) for metric in METRICS},
            "run_id": run_id,
            "preset": preset,
            "device": cell.device,
            "error": cell.error,
            **{name: cell.measures.get(name, np.nan) for name in others},
            mark: bool(cell.fact("transductive")),
            "saw": ", ".join(cell.saw),
            **({"untuned_accuracy": cell.untuned_accuracy} if shows_untuned else {}),
        }
        for cell, run_id in zip(cells, run_ids or [""] * len(cells), strict=True)
    )


def episode_frame(cells: Sequence[CellResult], preset: str) -> pd.DataFrame:
    accuracies = [np.empty(0) if cell.accuracies is None else cell.accuracies for cell in cells]
    axes = pd.DataFrame(cell.axes for cell in cells)
    # A Parquet column has one type, and `shots` can be 5 in one cell and "variable" in the next.
    axes = axes.astype({axis: str for axis in axes if axes[axis].dtype == object})
    frame = axes.loc[axes.index.repeat([len(each) for each in accuracies])].reset_index(drop=True)
    frame["episode"] = np.concatenate([np.arange(len(each)) for each in accuracies])
    frame["accuracy"] = np.concatenate(accuracies)
    scores = {
        name: np.concatenate(
            [
                cell.scores.get(name, np.full(len(each), np.nan))
                for cell, each in zip(cells, accuracies, strict=True)
            ]
        )
        for name in dict.fromkeys(name for cell in cells for name in cell.scores)
    }
    frame = frame.join(pd.DataFrame(scores))
    frame.attrs["preset"] = preset
    return frame
