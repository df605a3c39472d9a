"""One file with what a reader needs to check a study, to draw its report and to repeat it."""

import io
import json
import shlex
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from fsray.analysis.cells import values_of
from fsray.analysis.record import StudyRecord
from fsray.analysis.record_files import EPISODES, RECORD, read_record
from fsray.analysis.replacement import holding
from fsray.analysis.results import Results, latest_record, result_files, write_results
from fsray.errors import InputError, agreeing, counted
from fsray.store.disk import replacing

SUFFIX = ".zip"
_MOST_BYTES = 4 * 10**9  # of one file, unpacked


def write_archive(folder: Path, file: Path) -> list[str]:
    """Its results are drawn anew from the folder's record. Returns what it lacks."""
    if file.suffix.lower() != SUFFIX:
        raise InputError(f"An archive's name ends in {SUFFIX}, and {file.name} does not.")
    if file.exists():
        raise InputError(f"{file} exists. Delete it, or choose another name.")
    with holding(folder):
        record = latest_record(folder)
    recipe, lacks = record.heading.recipe, list(_lacks(record))
    files = {
        "README.md": _readme(record, lacks, file.name).encode(),
        **{f"study/{n}": text.encode() for n, text in (recipe.files if recipe else {}).items()},
        "settings.json": _json(_settings(record)),
        "versions.json": _json(_versions(record)),
        "inputs.json": _json(_inputs(record)),
        **{f"results/{name}": content for name, content in result_files(record).items()},
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            draft.write_bytes(packed.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    return lacks


def report_from_archive(file: Path) -> Results:
    """Into a folder of the archive's name. Only the record is read, and no code is run."""
    with TemporaryDirectory() as scratch:
        for name, content in _record_in(file).items():
            Path(scratch, name).write_bytes(content)
        try:
            record = read_record(Path(scratch))
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(file))) from None
    try:
        return write_results(record, file.with_suffix(""))
    except OSError as error:
        raise InputError(f"Cannot write to {file.with_suffix('')}: {error.strerror}.") from None


def _record_in(file: Path) -> dict[str, bytes]:
    """Wherever it lies, since an archive that was unpacked and packed again gains a folder."""
    try:
        with zipfile.ZipFile(file) as archive:
            paths = map(PurePosixPath, archive.namelist())
            places = [path.parent for path in paths if path.name == RECORD]
            if not places:
                raise InputError(f"{file} has no {RECORD}, so `fsray archive` did not write it.")
            place, *others = sorted(places, key=lambda each: len(each.parts))
            if others and len(others[0].parts) == len(place.parts):
                raise InputError(f"{file} has several results. Unpack it, and name one's folder.")
            members = {name: archive.getinfo(str(place / name)) for name in (RECORD, EPISODES)}
            if any(each.file_size > _MOST_BYTES for each in members.values()):
                raise InputError(f"{file} holds a file of over {_MOST_BYTES // 10**9} GB.")
            return {name: archive.read(each) for name, each in members.items()}
    except InputError:
        raise
    except Exception as error:  # zipfile and its codecs share no base class
        raise InputError(f"Cannot read the archive {file}: {error}") from None


def _lacks(record: StudyRecord) -> Iterator[str]:
    if (recipe := record.heading.recipe) is None:
        yield (
            "It lacks the study's file and command, which the release that ran it did not keep. "
            "Repeat the command, which computes nothing that the store has, and archive it again."
        )
    elif not recipe.files:
        yield "It lacks the study's code, which was in no file, as in a notebook."
    elif not recipe.options:
        yield "It lacks a command, since --set cannot say what `run` was given. See settings.json."
    if count := sum(cell.status != "finished" for cell in record.cells):
        have = agreeing(count, "has")
        yield f"{count:,} of its {counted(len(record.cells), 'cell')} {have} no result."


def _settings(record: StudyRecord) -> object:
    common = record.common_settings
    own = ({k: v for k, v in cell.settings.items() if k not in common} for cell in record.cells)
    return {"common": common, "cells": list(own)}


def _versions(record: StudyRecord) -> object:
    wanted = {"commit", "libraries", "device"}
    origins = (stage.provenance.model_dump(include=wanted) for stage in record.stages)
    recipe = record.heading.recipe
    return {
        "command": recipe.versions if recipe else {},
        "stages": list({json.dumps(each): each for each in origins}.values()),
    }


def _inputs(record: StudyRecord) -> object:
    rows = (
        {"name": name, "kind": stage.kind, "digest": stage.settings["content"]}
        | {fact: stage.facts[fact] for fact in ("images", "classes") if fact in stage.facts}
        for name, stage in record.inputs
    )
    return list({json.dumps(row): row for row in rows}.values())


def _readme(record: StudyRecord, lacks: list[str], name: str) -> str:
    heading, recipe = record.heading, record.heading.recipe
    lines = [f"# {heading.title}", "", heading.question, "", *(f"{each}\n" for each in lacks)]
    lines += [
        "| File | Content |",
        "|---|---|",
        "| `results/` | The tables, figures and every episode. Start with `report.html` |",
        "| `study/` | The study's code as it was when it ran |",
        "| `settings.json` | Every setting of every cell |",
        "| `versions.json` | The command's libraries, and the stages' commits and devices |",
        "| `inputs.json` | The digests of the data and of fixed weights, which are not in here |",
        "",
        "To draw the report again, with no data or GPU:",
        "",
        f"    {shlex.join(['fsray', 'report', name])}",
    ]
    if recipe and recipe.files and recipe.options:
        command = ["fsray", "run", f"study/{next(iter(recipe.files))}", *recipe.options]
        sets = ", ".join(str(v) for k in ("source", "target") for v in values_of(record.cells, k))
        lines += [
            "",
            f"To repeat the study, install those versions and put the data ({sets}) under DIR. "
            "The new report's digests then equal those in `inputs.json`.",
            "",
            f"    {shlex.join(command)} --data DIR",
        ]
    return "\n".join([*lines, ""])


def _json(content: object) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"
