"""Reads experiments and their runs back from MLflow."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pandas as pd
from mlflow.entities import Experiment, Run

from fsray.errors import InputError, unknown
from fsray.fewshot.parts.values import parse_value
from fsray.host.secrets import redact
from fsray.settings import Value
from fsray.tracking.addresses import PREFIX_TAG, experiment_prefix
from fsray.tracking.run_records import CURRENT_CELLS
from fsray.tracking.tracker import open_client, search_all
from fsray.tracking.view import last_grid_tag


@contextmanager
def naming_trouble(uri: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # MLflow, its database drivers and HTTP share no base class
        raise InputError(redact(f"Cannot open MLflow at {uri}: {error}")) from None


def find_experiment(uri: str, study: str | None, preset: str | None) -> Experiment | None:
    """Of those that fit, the one with the latest run. None if fsray has logged none."""
    with naming_trouble(uri):
        client = open_client(uri)
        ours = list(client.search_experiments(filter_string="tags.`fsray.study` != ''"))
        ours = [each for each in ours if each.tags.get(PREFIX_TAG, "") == experiment_prefix()]
        for what, wanted in (("study", study), ("preset", preset)):
            names = [each.tags[f"fsray.{what}"] for each in ours]
            if wanted is not None and wanted not in names:
                raise unknown(what, wanted, sorted(set(names)))
            ours = [each for each, name in zip(ours, names, strict=True) if wanted in (None, name)]
        by_id = {each.experiment_id: each for each in ours}
        latest = client.search_runs(list(by_id), max_results=1, order_by=["end_time DESC"])
        return by_id[latest[0].info.experiment_id] if latest else next(iter(ours), None)


def cell_runs(uri: str, experiment: Experiment, all_grids: bool) -> pd.DataFrame:
    """The current run of each cell, with its settings in their types."""
    condition = CURRENT_CELLS
    if not all_grids and (grid := last_grid_tag(experiment.tags)):
        condition += f" and tags.`{grid}` = 'true'"
    with naming_trouble(uri):
        runs = list(search_all(open_client(uri), experiment.experiment_id, condition))
    names = _distinct_names(runs)
    texts = {pair for run in runs for pair in run.data.params.items()}
    values = {pair: _typed(*pair) for pair in texts}
    return pd.DataFrame(
        {
            "run_id": run.info.run_id,
            "name": names[run.info.run_id],
            "status": _status(run),
            **{key: values[key, text] for key, text in run.data.params.items()},
            **run.data.metrics,
        }
        for run in sorted(runs, key=lambda run: names[run.info.run_id])
    )


def _distinct_names(runs: Sequence[Run]) -> dict[str, str]:
    """By run id. Runs of one name, such as a cell tuned and untuned, get the params that differ."""
    namesakes: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        namesakes[run.info.run_name].append(run)
    names = {}
    for name, group in namesakes.items():
        shared = set.intersection(*(set(run.data.params.items()) for run in group))
        for run in group:
            own = sorted(run.data.params.items() - shared)
            names[run.info.run_id] = "/".join([name, *map("=".join, own)])
    return names


def _typed(key: str, text: str) -> Value:
    with suppress(InputError):  # a param that the user added, or a setting of another release
        return parse_value(key, text)
    return text


def _status(run: Run) -> str:
    return {"FINISHED": "finished", "FAILED": "failed"}.get(run.info.status, "unfinished")
