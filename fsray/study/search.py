"""A search over settings, as a study declares it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from fsray.config.dotted import Value
from fsray.errors import InputError, unknown
from fsray.parts.values import MOST_VALUES, parse_value, parse_values
from fsray.study.grid import Point

Pruner = Literal["median", "halving", "none"]
PREFIX = "search"

# What a preset or `--set` can change, as `search.NAME`.
_OPTIONS: dict[str, Any] = {
    "trials": Annotated[PositiveInt, Field(le=MOST_VALUES)],
    "pruner": Pruner,
    "seed": NonNegativeInt,
    "scored_on": str | None,
}
# These say what is measured, so the easiest value would win.
_NOT_SEARCHABLE = ("seed", "target", "pool", "source", "ways", "shots", "queries", "episodes")


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included; whole ones if the setting takes those."""

    low: int | float
    high: int | float
    _: KW_ONLY
    log: bool = False


Dimension = Range | list[Value]


@dataclass(frozen=True)
class Search:
    """Finds the best values of some settings, which the study's cells then take.

    Args:
        space: For each setting, a `Range` or a list of choices.
        arm: Only the cells with these axis values take the best point. Default: all cells.
        first: Points to try before any other. They are never pruned.
        trials: The budget, pruned and failed trials included.
        pruner: What stops a trial whose validation accuracy lags: `median`, `halving` or `none`.
        seed: Of every trial and of the proposals. It must not be one of the cells' seeds.
        scored_on: The data set that scores a trial. Default: the last of several seen domains,
            which the trial does not train on, or else the source's validation classes.
    """

    space: Mapping[str, Range | Sequence[Any]]
    _: KW_ONLY
    arm: Mapping[str, Any] = field(default_factory=dict)
    first: Sequence[Mapping[str, Any]] = ()
    trials: int = 20
    pruner: Pruner = "median"
    seed: int = 1000
    scored_on: str | None = None

    @property
    def dimensions(self) -> dict[str, Dimension]:
        return {
            key: each if isinstance(each, Range) else list(each) for key, each in self.space.items()
        }

    @property
    def middle(self) -> Point:
        """A point that stands for the best one while that is unknown."""
        return {key: _middle(each) for key, each in self.dimensions.items()}

    def outline(self) -> Iterator[Point]:
        """Every combination of the choices, and each end of each range."""
        lists = {key: each for key, each in self.dimensions.items() if isinstance(each, list)}
        for values in itertools.product(*lists.values()):
            yield self.middle | dict(zip(lists, values, strict=True))
        for key, each in self.dimensions.items():
            if isinstance(each, Range):
                yield from (self.middle | {key: end} for end in (each.low, each.high))

    def checked(self, options: Mapping[str, object]) -> Self:
        """With `options` laid over it, and each value in its setting's type."""
        given = {name: getattr(self, name) for name in _OPTIONS} | dict(options)
        parsed = {name: _parse_option(name, value) for name, value in given.items()}
        if not self.space:
            raise InputError("A search needs a setting to search over.")
        space = {key: _parse_dimension(key, each) for key, each in self.space.items()}
        first = [_parse_point(point, space) for point in self.first]
        if len(first) > parsed["trials"]:
            raise InputError(
                f"search.trials={parsed['trials']} is below the {len(first)} points to try first."
            )
        arm = {key: parse_value(key, value) for key, value in self.arm.items()}
        return replace(self, space=space, first=first, arm=arm, **parsed)


def is_search_key(key: str) -> bool:
    return key.partition(".")[0] == PREFIX


Declared = Search | Sequence[Search] | Mapping[str, Search] | None


@dataclass(frozen=True)
class Searching:
    chosen: Sequence[Search] = ()
    passed_over: Sequence[str] = ()  # the names of a mapping's searches for other arms


def choose_searches(declared: Declared, settings: Mapping[str, object]) -> Searching:
    """All of a list. Of a mapping, `search=NAME` or else the first. `search.*` adjusts each."""
    options = {key.partition(".")[2]: settings[key] for key in settings if is_search_key(key)}
    if not declared:
        if options:
            raise InputError("The study declares no search for the `search` settings to adjust.")
        return Searching()
    by_name = {"default": declared} if isinstance(declared, Search) else declared
    given = list(by_name.values() if isinstance(by_name, Mapping) else by_name)
    if strangers := [each for each in given if not isinstance(each, Search)]:
        raise InputError(
            f"A study's searches are fsray.Search objects, and {strangers[0]!r} is not."
        )
    if not isinstance(by_name, Mapping):
        if "" in options:
            raise InputError("A list of searches runs them all. Only a mapping has names to pick.")
        return Searching([each.checked(options) for each in given])
    name = str(options.pop("", next(iter(by_name))))
    if name not in by_name:
        raise unknown("search", name, by_name)
    others = [f"the search {key!r}" for key, e in by_name.items() if e.arm != by_name[name].arm]
    return Searching([by_name[name].checked(options)], others)


def _parse_option(name: str, value: object) -> Any:
    if name not in _OPTIONS:
        raise unknown("setting", f"{PREFIX}.{name}", (f"{PREFIX}.{each}" for each in _OPTIONS))
    try:
        return TypeAdapter(_OPTIONS[name]).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{PREFIX}.{name}={value}: {error.errors()[0]['msg']}.") from None


def _parse_dimension(key: str, given: object) -> Dimension:
    if key in _NOT_SEARCHABLE:
        raise InputError(f"{key} defines the task, so it can be an axis but cannot be searched.")
    if isinstance(given, Range):
        low, high = parse_value(key, given.low), parse_value(key, given.high)
        if isinstance(low, str | bool) or isinstance(high, str | bool):
            raise InputError(f"{key} is no number: give the search a list of its values.")
        if not low < high or (given.log and low <= 0):
            raise InputError(f"{key}: a range needs low < high, and low > 0 on a log scale.")
        return Range(low, high, log=given.log)
    if isinstance(given, str) or not isinstance(given, Sequence) or not given:
        raise InputError(f"To search {key}, give a Range or a list of values, not {given!r}.")
    if isinstance(given, tuple) and len(given) == 2:
        raise InputError(f"{key}: write Range{given} for a range, or {list(given)} for two values.")
    return list(dict.fromkeys(parse_values(key, given)))


def _parse_point(given: Mapping[str, object], space: Mapping[str, Dimension]) -> Point:
    if given.keys() != space.keys():
        raise InputError(
            f"A point to try first must give {', '.join(space)}, and {given} does not."
        )
    point = {key: parse_value(key, given[key]) for key in space}
    for key, value in point.items():
        each = space[key]
        if not (
            isinstance(value, int | float) and each.low <= value <= each.high
            if isinstance(each, Range)
            else value in each
        ):
            raise InputError(
                f"The point to try first has {key}={value}, outside the search's space."
            )
    return point


def _middle(dimension: Dimension) -> Value:
    if not isinstance(dimension, Range):
        return dimension[0]
    low, high = dimension.low, dimension.high
    middle = math.sqrt(low * high) if dimension.log else (low + high) / 2
    return round(middle) if isinstance(low, int) else middle
