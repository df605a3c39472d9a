"""Loads what `torch.save` wrote without running any of it."""

import argparse
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fsray.errors import InputError

# Training scripts save their options and best score beside the weights. None of these runs code.
_SCALAR: Any = np.float64(0).__reduce__()[0]
_HARMLESS = [
    argparse.Namespace,
    np.dtype,
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(name)) for name in ("bool", "float16", "float32", "float64", "uint8")),
    *(type(np.dtype(name)) for name in ("int32", "uint32", "int64")),
]
_LAYER = re.compile(r"torch\.nn\.(?!modules\.loss\.)")
_LIKE_A_DICT = re.compile(r"(dict|CfgNode|[BM]unch)$", re.IGNORECASE)


class _Nothing(list[object]):
    """Stands for an object of another class, and ignores all that it is given."""

    def __init__(self, *_: object) -> None:
        super().__init__()

    def __setstate__(self, _: object) -> None:
        pass


def _plain_dict() -> type:
    """torch fills only the standard mappings."""
    return type("PlainDict", (), {"__new__": lambda *_: OrderedDict()})


def load_safely(path: Path) -> object:
    """The classes of settings, paths and the like are never imported, and load as empty."""
    with torch.serialization.safe_globals(_HARMLESS), path.open("rb") as file:
        is_zip = zipfile.is_zipfile(path) and file.read(2) == b"PK"
        others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        if layers := sorted(filter(_LAYER.match, others)):
            raise _holds_code(path, layers[0])
        stand_ins: list[Any] = [
            (_plain_dict() if _LIKE_A_DICT.search(name) else _Nothing, name) for name in others
        ]
        file.seek(0)
        try:
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # the unpickler's own, and those of what it builds
            named = re.findall(r"GLOBAL ([\w.]+)", str(error)) or sorted(others)
            if named and not isinstance(error, OSError):
                raise _holds_code(path, named[0]) from None
            raise


def _holds_code(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} holds a {name}, and loading that could run code. Save the model's state_dict() "
        "alone."
    )
