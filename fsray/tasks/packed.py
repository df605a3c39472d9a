"""A study's function as it enters a key and travels to a worker."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from pickle import PicklingError
from types import FunctionType
from typing import Any, Self

from fsray.errors import InputError
from fsray.parts.function_text import nested
from fsray.parts.packages import COMMON, contents_of
from fsray.parts.packing import Function, pack
from fsray.parts.source import Source
from fsray.tasks.own import THREAD_VARIABLES

# They describe the worker, which sets them itself.
_OF_THE_WORKER = {
    "CUDA_VISIBLE_DEVICES",
    "PATH",
    "PYTHONPATH",
    "HOME",
    "PWD",
    "_",
    *THREAD_VARIABLES,
}


@dataclass(frozen=True)
class Packed:
    digest: str
    content: bytes = field(compare=False)
    texts: tuple[str, ...] = field(compare=False)  # any of which may name a file
    libraries: tuple[str, ...] = field(compare=False)  # the common ones among its imports
    environment: dict[str, str] = field(compare=False)  # the variables that it names

    @classmethod
    def of(cls, function: Function) -> Self:
        try:
            source = _Source(function)
            content = pack([function], source.modules)
        except (TypeError, PicklingError) as error:
            raise InputError(
                f"The function uses a global value that cannot be sent to a worker: {error}. Make "
                "that value inside the function."
            ) from None
        common = (e for e in source.imports if e.partition(".")[0] in COMMON - {"__main__"})
        return cls(source.digest, content, source.texts, (*sorted(common),), source.environment)


class _Source(Source):
    """Without the names of the function, its file and its folder. Files count as they are read."""

    allowed = ("os.environ", "os.getenv", "posix._exit", "sys.modules")

    def __init__(self, root: Function) -> None:
        self.imports: set[str] = set()
        self._root, self._reads_environment = root, False
        super().__init__(root)

    @property
    def texts(self) -> tuple[str, ...]:
        beside = (str(folder / text) for folder in self._folders for text in self._texts)
        return tuple(each for each in beside if not each.endswith(".py"))

    @property
    def environment(self) -> dict[str, str]:
        names = (self._texts - _OF_THE_WORKER) & os.environ.keys()
        return {name: os.environ[name] for name in sorted(names) if self._reads_environment}

    def _files(self) -> list[object]:
        return [*self.environment.items(), *contents_of(self._libraries)]

    def _describe(self, value: Any) -> object:
        if isinstance(value, str | Path) and Path(value).is_relative_to(Path.cwd()):
            self._texts.add(str(value))
            near = Path(value).relative_to(Path.cwd())
            is_own_file = value == getattr(self._root, "__globals__", {}).get("__file__")
            return "from here", type(value).__name__, str(near.parent if is_own_file else near)
        return super()._describe(value)

    def _code_of(self, function: FunctionType) -> object:
        names = (name for code in nested(function.__code__) for name in code.co_names)
        self._reads_environment |= not {"environ", "getenv"}.isdisjoint(names)
        text, name = super()._code_of(function), re.escape(function.__code__.co_name)
        return re.sub(rf"^def {name}\(", "def _(", text) if isinstance(text, str) else text

    def _is_own(self, name: str) -> bool:
        if not (is_own := super()._is_own(name)):
            self.imports.add(name)
        return is_own
