"""Takes down a study's files and options when it runs, since they may be edited afterwards."""

import inspect
import platform
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from fsray.analysis.recipe import Recipe
from fsray.host.secrets import redact_code
from fsray.parts.origins import is_installed

_LIBRARIES = (
    *("fsray", "torch", "torchvision", "timm", "numpy", "scipy", "pandas", "pillow"),
    *("ray", "optuna", "mlflow"),
)


def recipe_of(file: Path | None, options: Iterable[str]) -> Recipe:
    files, versions = {}, {"python": platform.python_version()}
    for path in (file, *_modules_beside(file)) if file else ():
        with suppress(OSError, SyntaxError, UnicodeError), tokenize.open(path) as source:
            assert file
            files[path.relative_to(file.parent).as_posix()] = redact_code(source.read())
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return Recipe(files, list(options), versions)


def as_options(settings: Mapping[str, object]) -> Iterator[str]:
    for key, given in settings.items():
        is_axis = isinstance(given, Iterable) and not isinstance(given, str)
        values = given if is_axis else [given]
        yield from ("--set", f"{key}={','.join(map(str, values))}")  # type: ignore[attr-defined]


def _modules_beside(file: Path) -> list[Path]:
    names = (
        vars(each).get("__file__") for each in [*sys.modules.values()] if inspect.ismodule(each)
    )
    folder = str(file.parent)
    near = (name for name in names if isinstance(name, str) and name.startswith(folder))
    paths = {Path(name) for name in near if name.endswith(".py") and not is_installed(name)}
    return sorted(path for path in paths - {file} if path.is_relative_to(file.parent))
