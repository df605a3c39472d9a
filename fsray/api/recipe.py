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


def recipe_of(
    file: Path | None, settings: Mapping[str, object], flags: Mapping[str, object]
) -> Recipe:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    given = [word for flag, v in flags.items() if v is not None for word in (f"--{flag}", str(v))]
    options = _as_options(settings)
    files = dict(_sources(file)) if file else {}
    return Recipe(files, [] if options is None else given + options, versions)


def _sources(file: Path) -> Iterator[tuple[str, str]]:
    for path in (file, *_modules_beside(file)) if file.is_file() else ():
        with suppress(OSError, SyntaxError, UnicodeError), tokenize.open(path) as source:
            yield path.relative_to(file.parent).as_posix(), redact_code(source.read())


def _as_options(settings: Mapping[str, object]) -> list[str] | None:
    """None if `--set` cannot say it, as for a value that brings other settings with it."""
    options = []
    for key, given in settings.items():
        values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        texts = list(map(str, values))
        if isinstance(given, Mapping) or not texts or any("," in each for each in texts):
            return None
        options += ["--set", f"{key}={','.join(texts)}"]
    return options


def _modules_beside(file: Path) -> list[Path]:
    names = (
        vars(each).get("__file__") for each in [*sys.modules.values()] if inspect.ismodule(each)
    )
    folder = str(file.parent)
    near = (name for name in names if isinstance(name, str) and name.startswith(folder))
    paths = {Path(name) for name in near if name.endswith(".py") and not is_installed(name)}
    return sorted(path for path in paths - {file} if path.is_relative_to(file.parent))
