"""Settings by their dotted names, such as `train.epochs`: how users write and read them."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fsray.config.errors import InputError, unknown
from fsray.config.settings import Experiment, Settings

Value = str | int | float | bool


def flatten(settings: Settings) -> dict[str, Value]:
    flat: dict[str, Value] = {}
    for name, value in settings:
        if isinstance(value, Settings):
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def experiment_from(flat: Mapping[str, Value]) -> Experiment:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        group, _, name = key.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[name] = value
    return Experiment.model_validate(nested)


def parse_value(key: str, value: object) -> Value:
    """Check one value of one setting, and give it the setting's type."""
    field = _field(key)
    if get_origin(field.annotation) is Literal and value not in get_args(field.annotation):
        raise unknown(key, str(value), get_args(field.annotation))
    try:
        parsed: Value = _adapter(key).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{key}={value}: {error.errors()[0]['msg']}.") from None
    return parsed


def parse_assignments(assignments: Iterable[str]) -> dict[str, str | list[str]]:
    """Read `KEY=V[,V...]` texts. Several values come back as a list; a later key wins."""
    parsed: dict[str, str | list[str]] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"Expected KEY=VALUE or KEY=VALUE,VALUE, but got {assignment!r}.")
        values = [value.strip() for value in text.split(",")]
        parsed[key.strip()] = values if len(values) > 1 else values[0]
    return parsed


def _field(key: str) -> FieldInfo:
    known = flatten(Experiment())
    if key not in known:
        raise unknown("setting", key, known)
    group, _, name = key.rpartition(".")
    owner: type[Settings] = type(getattr(Experiment(), group)) if group else Experiment
    return owner.model_fields[name]


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    field = _field(key)
    constrained: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(constrained, config={"allow_inf_nan": False})
