"""A study's MLflow runs as a frame."""

import pandas as pd

from fsray.host.paths import Location, absolute
from fsray.study.places import DEFAULT_OUT
from fsray.tracking.addresses import existing_uri, given_tracking_uri
from fsray.tracking.reading import cell_runs, find_experiment


def load_runs(
    study: str,
    preset: str = "demo",
    *,
    out: Location = DEFAULT_OUT,
    tracking_uri: str | None = None,
    all_grids: bool = False,
) -> pd.DataFrame:
    """A row for each cell of the study's last command, as in its table.

    The columns are `run_id`, `name`, `status`, the settings that the cells used and every metric.

    Args:
        all_grids: Also gives the cells of earlier commands, unless a change of data or code has
            superseded them. Where cells have the same axes, their names say how they differ.
    """
    uri = given_tracking_uri(tracking_uri) or existing_uri(absolute(out))
    experiment = find_experiment(uri, study, preset)
    assert experiment is not None, "a named study is found or refused"
    return cell_runs(uri, experiment, all_grids)
