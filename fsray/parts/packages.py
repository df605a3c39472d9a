"""The installed packages that a user's part calls, which enter its digest by their files."""

import re
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

from fsray.errors import InputError
from fsray.parts.origins import is_installed
from fsray.parts.reads import file_state

# These enter by name alone, as they do for fsray's own stages.
COMMON = sys.stdlib_module_names | {
    *("fsray", "torch", "torchvision", "timm", "safetensors", "huggingface_hub", "open_clip"),
    *("numpy", "scipy", "sklearn", "pandas", "pyarrow", "PIL", "matplotlib", "joblib", "yaml"),
    *("pydantic", "pydantic_core", "annotated_types", "typing_extensions", "cloudpickle"),
    *("mlflow", "optuna", "ray", "rich", "tqdm", "__main__", "__mp_main__"),
}
_IMPORT = re.compile(rb"^(?:from|import) +(\w+)", re.MULTILINE)
_as_imported: dict[str, tuple[ModuleSpec, list[tuple[str, str]]]] = {}


def spec_of(package: str) -> ModuleSpec | None:
    module = sys.modules.get(package)
    return getattr(module, "__spec__", None) if module else find_spec(package)


def places_of(spec: ModuleSpec) -> list[str]:
    """A package's folders, or a module's file."""
    return [*(spec.submodule_search_locations or filter(None, [spec.has_location and spec.origin]))]


def contents_of(packages: Iterable[str]) -> list[object]:
    """The checksums of their files, and of those of the packages that they import."""
    contents: dict[str, list[tuple[str, str]]] = {}
    waiting = set(packages)
    while waiting := waiting - COMMON - contents.keys():
        spec = spec_of(name := waiting.pop())
        # Any folder counts as a package, so a docstring's "from results" could find the user's.
        places = [e for e in places_of(spec) if spec.origin or is_installed(e)] if spec else []
        files = [file for place in places for file in _files(Path(place))]
        contents[name] = [(file.name, file_state(str(file))) for file in files]
        for file in (each for each in files if each.suffix == ".py"):
            waiting.update(each.decode() for each in _IMPORT.findall(file.read_bytes()))
        if spec and name in sys.modules:
            earlier_spec, earlier = _as_imported.get(name, (None, None))
            if earlier_spec is spec and earlier != contents[name]:
                raise InputError(f"{name} has changed since it was imported. Restart Python.")
            _as_imported[name] = spec, contents[name]
    return [each for each in sorted(contents.items()) if each[1]]


def _files(place: Path) -> list[Path]:
    files = (place, *place.rglob("*"))
    return sorted(each for each in files if "__pycache__" not in each.parts and each.is_file())
