"""Settings by their dotted names, such as `train.epochs`: how users write and read them."""

from collections.abc import Iterable, Mapping
from typing import Any

from fsray.config.settings import Experiment, Settings
from fsray.config.settings import Value as Value
from fsray.errors import InputError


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
