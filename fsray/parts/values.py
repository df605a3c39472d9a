"""Every setting, those of the parts included: its default, and the check of a value."""

from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fsray.config.dotted import flatten
from fsray.config.settings import NORMS, Experiment, Settings, Value
from fsray.errors import InputError, unknown
from fsray.parts.registry import REGISTRY, own_defaults, registered


def default_settings() -> dict[str, Value]:
    """fsray's, and those of the user's own parts."""
    return flatten(Experiment()) | own_defaults()


def parse_value(key: str, value: object) -> Value:
    """Check one value of one setting, and give it the setting's type."""
    field = _field(key)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if key == "norm":
        choices = (*NORMS, *registered("norm"))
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


def _field(key: str) -> FieldInfo:
    known = default_settings()
    if key not in known:
        raise unknown("setting", key, known)
    group, _, name = key.rpartition(".")
    if group in REGISTRY:
        return REGISTRY[group].model.model_fields[key]
    owner: type[Settings] = type(getattr(Experiment(), group)) if group else Experiment
    return owner.model_fields[name]


@cache
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    constrained: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(constrained, config={"allow_inf_nan": False})
