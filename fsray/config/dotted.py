"""Settings by their dotted names, such as `train.epochs`: how users write and read them."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fsray.config.errors import InputError, unknown
from fsray.config.parts import REGISTRY, own_defaults, registered
from fsray.config.settings import NORMS, Experiment, Settings
from fsray.config.settings import Value as Value


def flatten(settings: Settings) -> dict[str, Value]:
    flat: dict[str, Value] = {}
    for name, value in settings:
        if isinstance(value, Settings):
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flatten(value).items()}
        elif name == "own":
            flat.update(value)
        else:
            flat[name] = value
    return flat


def default_settings() -> dict[str, Value]:
    """fsray's, and those of the user's own parts."""
    return flatten(Experiment()) | own_defaults()


def experiment_from(flat: Mapping[str, Value]) -> Experiment:
    """A user's parts need not be registered, since results are read without their study's file."""
    nested: dict[str, Any] = {"own": []}
    for key, value in flat.items():
        group, _, name = key.rpartition(".")
        if group and group not in Experiment.model_fields:
            nested["own"] = sorted([*nested["own"], (key, value)])
        else:
            (nested.setdefault(group, {}) if group else nested)[name] = value
    return Experiment.model_validate(nested)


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
