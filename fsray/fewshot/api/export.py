"""A study's trained encoder as a plain safetensors file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsray.errors import InputError, unknown
from fsray.fewshot.models.architecture import ARCHITECTURE_KEY, INPUT_SETTINGS
from fsray.fewshot.models.encoder import ENCODER_FILE
from fsray.fewshot.parts.registry import built_in
from fsray.fewshot.results.cell import FewShotResult
from fsray.fewshot.results.record import few_shot_record
from fsray.host.paths import Location, absolute
from fsray.results.earlier import default_place
from fsray.settings import settings_from
from fsray.store.disk import replacing
from fsray.store.manifest import Manifest
from fsray.study.places import Places, refusing

_NETWORK = "network."


def export_encoder(
    results: Location,
    file: Location,
    *,
    where: Mapping[str, object] | Sequence[str] = (),
    storage: Location | None = None,
) -> Path:
    """Write the encoder that some cells of a study were evaluated with.

    Args:
        results: The study's result folder, `OUT/NAME/PRESET`, or one under its `earlier`.
        file: A new `.safetensors` file. It can be given as a `backbone`.
        where: Settings that leave one encoder, such as `{"norm": "fn", "seed": 0}`.
        storage: The study's store, if it is not `OUT/store`.
    """
    from safetensors.torch import load_file

    from fsray.fewshot.models.weights import save_tensors

    folder, file = absolute(results), absolute(file)
    if file.suffix != ".safetensors":
        raise InputError(f"The file's name must end in .safetensors, and is {file.name}.")
    if file.exists():
        raise InputError(f"{file} exists already. Remove it, or choose another name.")
    where = settings_from(where)
    cell, stage = _chosen(few_shot_record(folder).cells, where)

    store = Places.of(None, default_place(folder).parent.parent, storage).store
    artifact = store.find_recorded(stage.key)
    if artifact is None or artifact.manifest.checksums != stage.checksums:
        raise InputError(f"{store} does not have that encoder. --storage names the study's store.")
    state = load_file(store.fetch(artifact) / ENCODER_FILE)
    experiment = cell.experiment
    inputs = {name: getattr(experiment, name) for name in INPUT_SETTINGS}
    inputs["image_size"] = stage.settings.get("image_size", experiment.image_size)  # as it trained
    if experiment.weights == "scratch":
        inputs["preprocessing"] = "protocol"
    metadata = {
        ARCHITECTURE_KEY: json.dumps(stage.settings["architecture"]),
        "fsray.key": stage.key,
        **{name: str(value) for name, value in inputs.items()},
        **{name: json.dumps(state.pop(name).flatten().tolist()) for name in ("mean", "std")},
    }
    with refusing(f"Cannot write {file}", with_path=False), replacing(file) as draft:
        save_tensors({name.removeprefix(_NETWORK): state[name] for name in state}, draft, metadata)
    return file


def _chosen(
    cells: Sequence[FewShotResult], where: Mapping[str, object]
) -> tuple[FewShotResult, Manifest]:
    for key, value in where.items():
        if key not in cells[0].settings:
            raise unknown("setting", key, cells[0].settings)
        present = dict.fromkeys(str(cell.settings[key]) for cell in cells)
        if str(value) not in present:
            raise unknown(key, str(value), present)
        cells = [cell for cell in cells if str(cell.settings[key]) == str(value)]
    finished = [cell for cell in cells if cell.status == "finished"]
    if len(finished) < len(cells):
        raise InputError(f"{len(cells) - len(finished)} of those cells are not finished.")
    by_key = {encoder_stage(cell).key: cell for cell in finished}
    if len(by_key) > 1:
        axes = [axis for axis in cells[0].axes if len({c.axes[axis] for c in by_key.values()}) > 1]
        raise InputError(
            f"Those cells have {len(by_key)} encoders. Choose one with --where, by "
            f"{', '.join(axes)}."
        )
    stage = encoder_stage(cells[0])
    design = stage.settings.get("design", {})
    learner = None if "own_training" in design else built_in().get(design.get("name"))
    if learner and not getattr(learner.function, "keeps_statistics", True):
        raise InputError(
            f"The encoder of {learner.name} keeps no running statistics, and is of no use alone."
        )
    return cells[0], stage


def encoder_stage(cell: FewShotResult) -> Manifest:
    return next(stage for stage in reversed(cell.stages) if ENCODER_FILE in stage.checksums)
