"""Every setting, those of the parts included: its default, and the check of a value."""

from collections.abc import Iterable
from functools import cache
from itertools import islice
from os import PathLike
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fsray.errors import InputError, unknown
from fsray.fewshot.dotted import flatten, general_field
from fsray.fewshot.parts.registry import REGISTRY, available, built_in
from fsray.fewshot.settings import NORMS, Experiment
from fsray.settings import Value

MOST_VALUES = 10_000


def default_settings() -> dict[str, Value]:
    parts = (built_in() | REGISTRY).values()
    return flatten(Experiment()) | {k: v for each in parts for k, v in each.defaults.items()}


def built_in_settings() -> list[str]:
    """Those that the published protocol has a value for."""
    return [
        key for key in default_settings() if "." not in key or key.split(".")[0] not in REGISTRY
    ]


def parse_value(key: str, value: object) -> Value:
    """Check one value of one setting, and give it the setting's type."""
    field = field_of(key)
    if value is None and key.partition(".")[0] not in REGISTRY:  # a user's part would get a text
        value = "none"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if key == "norm":
        choices = (*NORMS, *available("norm"))
    if choices:
        by_text = {str(choice): choice for choice in choices}
        if str(value) not in by_text:
            raise unknown(key, str(value), by_text)
        value = by_text[str(value)]
    try:
        parsed: Value = _adapter(field).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{key}={value}: {error.errors()[0]['msg']}.") from None
    return parsed


def parse_values(key: str, given: Iterable[object]) -> list[Value]:
    if len(values := list(islice(given, MOST_VALUES + 1))) > MOST_VALUES:
        raise InputError(f"{key} is given more than {MOST_VALUES:,} values, which is the limit.")
    return [parse_value(key, str(each) if isinstance(each, PathLike) else each) for each in values]


def field_of(key: str) -> FieldInfo:
    """Presets may set what belongs to a built-in step that a user's part has replaced."""
    if field := general_field(key):
        return field
    group = key.partition(".")[0]
    for part in filter(None, (REGISTRY.get(group), built_in().get(group))):
        if key in part.model.model_fields:
            return part.model.model_fields[key]
    raise unknown("setting", key, default_settings())


@cache
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    constrained: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(constrained, config={"allow_inf_nan": False})
