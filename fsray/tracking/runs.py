"""What the MLflow run of a cell, or of a shared stage, should hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fsray.analysis.cells import CellResult, spell
from fsray.store.keys import key_of
from fsray.store.manifest import Manifest

KEY_TAG = "fsray.key"
ERROR_TAG = "fsray.error"
SETTINGS_TAG = "fsray.settings"
CURRENT_TAG = "fsray.current"


@dataclass(frozen=True)
class RunRecord:
    key: str
    name: str
    status: str
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    times: tuple[float, float] | None = None  # start and end, in seconds since the epoch


def cell_record(cell: CellResult) -> RunRecord:
    params = {key: str(value) for key, value in cell.settings.items()}
    settings = key_of(cell.experiment.model_dump(mode="json"))
    tags = {"fsray.kind": "cell", SETTINGS_TAG: settings, CURRENT_TAG: "true"}
    if cell.status != "finished":
        return RunRecord(cell.key, cell.name, "FAILED", params, tags | {ERROR_TAG: cell.error})
    for stage in cell.stages:
        tags |= {f"fsray.stage.{stage.kind}": stage.key} if stage.kind != "images" else {}
        if "images" in stage.parents:
            role = "source" if stage.kind == "pretrain" else "target"
            tags[f"fsray.stage.{role}_images"] = stage.parents["images"]
    last = cell.stages[-1]
    tags |= _provenance(last) | {"fsray.device": cell.device}
    tags["fsray.baseline"] = cell.baseline_stages[-1].key if cell.baseline_stages else "none"
    return RunRecord(
        cell.key, cell.name, "FINISHED", params, tags, cell.metrics, times=_times(last)
    )


def stage_record(stage: Manifest, axes: Mapping[str, object]) -> RunRecord:
    """`axes` are the settings that tell this stage from the others of its kind."""
    return RunRecord(
        stage.key,
        "/".join([stage.kind, *(spell(axis, value) for axis, value in axes.items())]),
        "FINISHED",
        params=_flatten({**stage.settings, **axes}),
        tags={"fsray.kind": stage.kind}
        | {f"fsray.parent.{role}": key for role, key in stage.parents.items()}
        | _provenance(stage),
        metrics={"seconds": stage.seconds, **stage.work.model_dump(), **stage.facts},
        curves=stage.curves,
        times=_times(stage),
    )


def _provenance(stage: Manifest) -> dict[str, str]:
    made = stage.provenance
    return {
        "fsray.commit": made.commit,
        "fsray.device": made.device,
        "fsray.sharing": str(made.sharing),
    }


def _times(stage: Manifest) -> tuple[float, float]:
    return stage.finished_at - stage.seconds, stage.finished_at


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= _flatten(value, f"{prefix}{name}.") if nested else {prefix + name: str(value)}
    return flat
