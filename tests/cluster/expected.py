"""The study that the cluster tests run, and what must hold of it wherever it ran."""

import pandas as pd
import pytest
from helpers import TINY, as_options

STUDY = "studies/ablation_affines.py"
RESULTS = "ablation_affines/demo"
EPOCHS = 100  # long enough that both workers get a training, and one can be cut off halfway
AXES = ["norm", "method", "seed"]
CELLS_A_SEED = 4


def options(*seeds):
    grid = {"norm": ["bn", "fn"], "method": ["baseline", "adabn"], "seed": list(seeds)}
    return as_options(TINY | {"train.epochs": EPOCHS} | grid)


def episodes_in(out):
    """Each episode's accuracy. An axis with one value may have no column."""
    episodes = pd.read_parquet(out / RESULTS / "episodes.parquet")
    episodes = episodes.assign(seed=episodes.get("seed", 0))
    return episodes.set_index([*AXES, "episode"])["accuracy"].to_dict()


def of_seeds(episodes, *seeds):
    return {index: value for index, value in episodes.items() if index[2] in seeds}


def assert_one_run_a_cell(runs, out):
    cells = pd.read_csv(out / RESULTS / "cells.csv")
    logged = {
        run["info"]["run_id"]: run["data"]["metrics"]["accuracy"]
        for run in runs
        if run["data"]["tags"]["fsray.kind"] == "cell"
    }
    assert len(logged) == len(cells) >= CELLS_A_SEED
    assert logged == pytest.approx(dict(zip(cells["run_id"], cells["accuracy"], strict=True)))
    assert {run["info"]["status"] for run in runs} == {"FINISHED"}


def files_holding(secret, *folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file for file in files if secret.encode() in file.read_bytes()]
