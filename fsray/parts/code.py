"""A user's part as it enters a key and travels to a worker."""

import io
import pickle
from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any

from pydantic import Field, InstanceOf, field_serializer

from fsray.config.settings import Settings, Value


class Code:
    """A part's function with its digest. A pickle of it holds the function as it was digested."""

    def __init__(self, function: Callable[..., Any], digest: str, packed: bytes) -> None:
        self.function, self.digest, self._packed = function, digest, packed

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Code":
        import cloudpickle

        from fsray.parts.source import Source

        source = Source(function)
        with ExitStack() as by_value:
            for module in source.modules:
                cloudpickle.register_pickle_by_value(module)
                by_value.callback(cloudpickle.unregister_pickle_by_value, module)
            return cls(function, source.digest, _pack(function))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, _: object) -> "Code":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.digest, self._packed)


class Part(Settings):
    """A part with values for its settings, as a stage holds it."""

    name: str
    settings: tuple[tuple[str, Value], ...]
    code: InstanceOf[Code] = Field(repr=False)

    def __call__(self, *inputs: object) -> Any:
        return self.code.function(*inputs, **dict(self.settings))

    @field_serializer("settings")
    def _by_name(self, settings: tuple[tuple[str, Value], ...]) -> dict[str, Value]:
        return dict(settings)

    @field_serializer("code")
    def _by_digest(self, code: Code) -> str:
        return code.digest


def _pack(function: Callable[..., Any]) -> bytes:
    """cloudpickle drops the names of files, without which a traceback cannot point into them."""
    import cloudpickle

    reducers = cloudpickle.Pickler.dispatch_table

    def with_its_file(code: CodeType) -> tuple[Any, ...]:
        return _code_in, (code.co_filename, reducers[CodeType](code)[1])

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = ChainMap({CodeType: with_its_file}, reducers)  # noqa: RUF012

        def reducer_override(self, value: Any) -> Any:
            # It takes `torch.classes` along wherever `torch` and `.classes` stand in one function,
            # and cannot pickle a module of a class of its own.
            if isinstance(value, ModuleType) and type(value) is not ModuleType:
                return import_module, (value.__name__,)
            return super().reducer_override(value)

    Pickler(packed := io.BytesIO()).dump(function)
    return packed.getvalue()


def _code_in(file: str, arguments: tuple[Any, ...]) -> CodeType:
    return CodeType(*arguments).replace(co_filename=file)


@cache
def _unpack(digest: str, packed: bytes) -> Code:
    return Code(pickle.loads(packed), digest, packed)
