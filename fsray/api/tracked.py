"""A study's MLflow runs as a frame."""

import pandas as pd

from fsray.host.paths import Location, absolute
from fsray.running.places import DEFAULT_OUT, given_tracking_uri
from fsray.tracking.addresses import existing_uri
from fsray.tracking.reading import cell_runs, find_experiment


def load_runs(
    study: str,
    preset: str = "demo",
    *,
    out: Location = DEFAULT_OUT,
    tracking_uri: str | None = None,
) -> pd.DataFrame:
    """A row for each cell that any command has logged, however many there are.

    The columns are `run_id`, `name`, `status`, every setting and every metric. Runs of shared
    stages, and those that a change of data or code has superseded, are left out.
    """
    uri = given_tracking_uri(tracking_uri) or existing_uri(absolute(out))
    experiment = find_experiment(uri, study, preset)
    assert experiment is not None, "a named study is found or refused"
    return cell_runs(uri, experiment)
