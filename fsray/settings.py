"""Settings of any node: their values, their ranges, and how a caller gives them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from pydantic import BaseModel, ConfigDict

from fsray.errors import InputError

Value = str | int | float | bool
# A mapping such as {"lr": [0.1, 0.01]}, or texts as on the command line, such as ["lr=0.1,0.01"].
Overrides = Mapping[str, object] | Sequence[str]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included; whole ones if the setting takes those."""

    low: int | float
    high: int | float
    _: KW_ONLY
    log: bool = False


Dimension = Range | list[Value]


def settings_from(overrides: Overrides) -> Mapping[str, object]:
    if isinstance(overrides, Mapping):
        return overrides
    return parse_assignments([overrides] if isinstance(overrides, str) else overrides)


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
