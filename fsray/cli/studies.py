"""Finds a study by its name or its file."""

import runpy
import sys
from pathlib import Path

from fsray.api.study import Study
from fsray.config.errors import InputError, unknown


def shipped_studies() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has the studies inside the package; a checkout has them beside it.
    folder = package / "studies" if (package / "studies").is_dir() else package.parent / "studies"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_study(name_or_file: str) -> Study:
    shipped = shipped_studies()
    path = shipped.get(name_or_file, Path(name_or_file))
    if not path.is_file():
        if path.suffix == ".py":
            raise InputError(f"There is no study file at {path.resolve()}.")
        raise unknown("study", name_or_file, shipped)
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE` does
    defined = runpy.run_path(str(path), run_name=path.stem)
    studies = {id(value): value for value in defined.values() if isinstance(value, Study)}
    if len(studies) != 1:
        raise InputError(f"{path} must define one Study, and defines {len(studies)}.")
    return studies.popitem()[1]
