"""A user's own backbones, norms, methods and data sets: the registry, and their place in a key."""

import inspect
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from traceback import extract_tb
from typing import Any, Literal

from pydantic import Field, InstanceOf, ValidationError, create_model, field_serializer

from fsray.config.settings import Experiment, Settings, Value
from fsray.errors import InputError, StageError

Kind = Literal["backbone", "norm", "method", "dataset"]

# What fsray passes to each kind of part. Its parameters with defaults are its settings.
_INPUTS: dict[Kind, tuple[tuple[str, ...], ...]] = {
    "backbone": ((),),
    "norm": (("channels",),),
    "method": (("support", "labels", "query"), ("encoder", "support", "labels", "query")),
    "dataset": ((), ("data",)),
}


class Code:
    """A part's function with its digest. A pickle of it holds the function as it was digested."""

    def __init__(self, function: Callable[..., Any], digest: str, packed: bytes) -> None:
        self.function, self.digest, self._packed = function, digest, packed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, _: object) -> "Code":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.digest, self._packed)


@cache
def _unpack(digest: str, packed: bytes) -> Code:
    return Code(pickle.loads(packed), digest, packed)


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


@dataclass(frozen=True, eq=False)
class Registered:
    """Its faults come to light at planning, where they get a message and no traceback."""

    kind: Kind
    name: str
    function: Callable[..., Any]
    transductive: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        given = [each for each in self._parameters if each.default is each.empty]
        for form in _INPUTS[self.kind]:
            if len(form) == len(given) and all(e.kind <= e.POSITIONAL_OR_KEYWORD for e in given):
                return form
        forms = " or ".join(f"({', '.join(form)})" for form in _INPUTS[self.kind])
        raise InputError(
            f"The {self} takes ({', '.join(each.name for each in given)}), and a {self.kind} "
            f"takes {forms}. Any other parameter is a setting, and needs a default."
        )

    @cached_property
    def model(self) -> type[Settings]:
        """Of its settings, by their dotted names."""
        if not re.fullmatch(r"[A-Za-z]\w*", self.name, re.ASCII):
            raise InputError(f"The {self} needs a name of letters, digits and _ only.")
        if self.name in (*Experiment.model_fields, "search", "none"):
            raise InputError(f"The {self} has the name of one of fsray's settings. Rename it.")
        fields: dict[str, Any] = {}
        for each in self._parameters[len(self.inputs) :]:
            if not isinstance(each.default, Value):
                raise InputError(
                    f"In the {self}, the default of {each.name} is {each.default!r}. A setting is "
                    "a number, a text or a bool."
                )
            hint = type(each.default) if each.annotation is each.empty else each.annotation
            fields[f"{self.name}.{each.name}"] = hint, Field(each.default, validate_default=True)
        with self.blamed():
            return create_model(self.name, __base__=Settings, **fields)

    @cached_property
    def defaults(self) -> dict[str, Value]:
        try:
            return dict(self.model())
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"The default of {first['loc'][0]}: {first['msg']}.") from None

    def settings_in(self, experiment: Experiment) -> dict[str, Value]:
        values = self.defaults | dict(experiment.own)
        return {key.partition(".")[2]: values[key] for key in sorted(self.defaults)}

    def part(self, settings: dict[str, Value]) -> Part:
        return Part(name=self.name, settings=tuple(sorted(settings.items())), code=_code_of(self))

    @contextmanager
    def blamed(self, doing: str = "") -> Iterator[None]:
        """Turns whatever goes wrong in the block into a message about this part."""
        try:
            yield
        except (InputError, StageError) as error:
            place = "" if str(self) in str(error) else f"In the {self}: "
            raise InputError(f"{place}{error}") from error
        except Exception as error:
            frames = [e for e in extract_tb(error.__traceback__) if e.filename == self.file]
            where = f" ({Path(self.file).name}, line {frames[-1].lineno})" if frames else ""
            cause = f"{type(error).__name__}: {error}{where}"
            raise InputError(f"The {self} fails{doing and ' '}{doing}: {cause}") from error

    @property
    def file(self) -> str:
        function = inspect.unwrap(self.function)
        members = vars(function).values() if isinstance(function, type) else [function]
        return next((each.__code__.co_filename for each in members if inspect.isfunction(each)), "")

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        with self.blamed():
            parameters = inspect.signature(self.function, eval_str=True).parameters.values()
        return sorted(parameters, key=lambda each: each.default is not each.empty)


REGISTRY: dict[str, Registered] = {}


def add_part(new: Registered) -> None:
    """A definition that is run again, as in a notebook, replaces itself."""
    if old := REGISTRY.get(new.name):
        before, now = old.function, new.function
        is_beside_it = old.file == new.file and before.__qualname__ != now.__qualname__
        if before.__module__ != now.__module__ or is_beside_it:
            raise InputError(f"Two parts are named {new.name!r}; the first is in {old.file}.")
    REGISTRY[new.name] = new


def registered(kind: Kind) -> dict[str, Registered]:
    return {name: each for name, each in REGISTRY.items() if each.kind == kind}


def part_of(kind: Kind, name: str, experiment: Experiment) -> Part | None:
    """None unless the name is that of a user's own part."""
    found = registered(kind).get(name)
    return found.part(found.settings_in(experiment)) if found else None


def own_defaults() -> dict[str, Value]:
    return {key: value for each in REGISTRY.values() for key, value in each.defaults.items()}


def forget_digests() -> None:
    """Before each plan, since a notebook may have changed what a part's function calls."""
    _code_of.cache_clear()


@cache
def _code_of(part: Registered) -> Code:
    import cloudpickle

    from fsray.parts.source import Source

    with part.blamed("to be packed for the workers"), ExitStack() as by_value:
        source = Source(part.function)
        for module in source.modules:
            cloudpickle.register_pickle_by_value(module)
            by_value.callback(cloudpickle.unregister_pickle_by_value, module)
        return Code(part.function, source.digest, cloudpickle.dumps(part.function))
