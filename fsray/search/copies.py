"""A search's Optuna trials as JSON in the store, so that they outlast the driver's machine."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from optuna.distributions import distribution_to_json, json_to_distribution
from optuna.trial import FrozenTrial, TrialState

from fsray.store.files import Files
from fsray.store.keys import key_of
from fsray.store.manifest import FORMAT, require_known_format

_AS_THEY_ARE = ("number", "params", "values", "user_attrs", "system_attrs")
_TIMES = ("datetime_start", "datetime_complete")


def save_trials(files: Files, name: str, trials: Sequence[FrozenTrial], is_exhausted: bool) -> None:
    if len(load_trials(files, name)[0]) > len(trials):  # another machine has come further
        return
    rows = [
        {
            **{field: getattr(trial, field) for field in _AS_THEY_ARE},
            **{field: (time := getattr(trial, field)) and time.timestamp() for field in _TIMES},
            "state": trial.state.name,
            "distributions": {k: distribution_to_json(d) for k, d in trial.distributions.items()},
            "intermediate_values": list(trial.intermediate_values.items()),
        }
        for trial in trials
    ]
    content = {
        "format": FORMAT,
        "trials": rows,
        "checksum": _checksum(rows),
        "exhausted": is_exhausted,
    }
    files.write(_file(name), json.dumps(content).encode())


def load_trials(files: Files, name: str) -> tuple[list[FrozenTrial], bool]:
    """The trials, and whether they are all that the space has.

    A damaged copy holds none: the search starts again, and finds its stages in the store.
    """
    try:
        content = json.loads(files.read(_file(name)) or b"")
        number = int(content["format"])
        is_sound = _checksum(content["trials"]) == content["checksum"]
    except (ValueError, KeyError, TypeError):
        return [], False
    require_known_format(number, f"{files.location}/{_file(name)}")
    if not is_sound:
        return [], False
    return [_trial(row) for row in content["trials"]], content.get("exhausted", False)


def _checksum(rows: object) -> str:
    return key_of(json.loads(json.dumps(rows), parse_constant=str))  # a curve can hold NaN


def _trial(row: dict[str, Any]) -> FrozenTrial:
    fields = {field: row[field] for field in _AS_THEY_ARE}
    fields |= {field: row[field] and datetime.fromtimestamp(row[field]) for field in _TIMES}
    return FrozenTrial(
        **fields,
        value=None,
        state=TrialState[row["state"]],
        distributions={key: json_to_distribution(d) for key, d in row["distributions"].items()},
        intermediate_values=dict(row["intermediate_values"]),
        trial_id=-1,
    )


def _file(name: str) -> str:
    return f"searches/{name.replace(' ', '-')}.json"
