"""A search over settings, as a study declares it."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from fsray.errors import InputError, unknown
from fsray.settings import MOST_VALUES, Dimension, Range, Value
from fsray.study.claims import Claim
from fsray.study.grid import Point
from fsray.study.metrics import Metric
from fsray.study.task import Task

Pruner = Literal["median", "halving", "none"]
PREFIX = "search"
AUTO = "auto"

# What a preset or `--set` can change, as `search.NAME`.
_OPTIONS: dict[str, Any] = {
    "trials": Annotated[PositiveInt, Field(le=MOST_VALUES)],
    "pruner": Pruner,
    "seed": NonNegativeInt,
    "scored_on": str | None,
    "trials_from": str | None,
    "metric": str | Annotated[list[str], Field(min_length=1, max_length=2)],
    "oracle": bool,
}


@dataclass(frozen=True)
class Search:
    """Finds the best values of some settings, which the study's cells then take.

    Args:
        space: For each setting, a `Range` or a list of choices. With `auto`, each arm is searched
            in the ranges that its code declares, starting from its own values.
        arm: Only the cells with these axis values take the best point. Default: all cells.
        first: Points to try before any other. They are never pruned.
        trials: The budget, pruned and failed trials included.
        pruner: What stops a trial whose curve lags: `median`, `halving` or `none`.
        seed: Of every trial and of the proposals. It must not be one of the cells' seeds.
        scored_on: The data set that scores a trial. Default: the last of several seen domains,
            which the trial does not train on, or else the source's validation classes.
        metric: What a trial is scored by, or two metrics, of which the first picks the best point.
            `min:NAME` is lowered, as a few-shot cost is. A function or a command needs a
            validation metric here; a few-shot study has accuracy on `scored_on` by default.
        oracle: Allows a metric that the study reports. Every row then says that it saw it.
        trials_from: A folder of results, such as an archive's, whose trials are taken and not run.
    """

    space: Mapping[str, Range | Sequence[Any]] | Literal["auto"]
    _: KW_ONLY
    arm: Mapping[str, Any] = field(default_factory=dict)
    first: Sequence[Mapping[str, Any]] = ()
    trials: int = 20
    pruner: Pruner = "median"
    seed: int = 1000
    scored_on: str | None = None
    metric: str | Sequence[str] = ""
    trials_from: str | None = None
    oracle: bool = False
    goals: Sequence[Metric] = field(default=(), repr=False)  # `metric`, once it is checked

    @property
    def is_auto(self) -> bool:
        return self.space == AUTO

    @property
    def is_for_the_rest(self) -> bool:
        """Whether it takes the cells that no other search does."""
        return self.is_auto and not self.arm

    @property
    def metrics(self) -> list[str]:
        return [self.metric] if isinstance(self.metric, str) else list(self.metric)

    @property
    def dimensions(self) -> dict[str, Dimension]:
        space = () if isinstance(self.space, str) else self.space.items()
        return {key: each if isinstance(each, Range) else list(each) for key, each in space}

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

    def checked(self, task: Task, options: Mapping[str, object]) -> Self:
        """With `options` laid over it, and each value in its setting's type."""
        given = {name: getattr(self, name) for name in _OPTIONS} | dict(options)
        parsed = {name: _parse_option(name, value) for name, value in given.items()}
        given_space = self.space if isinstance(self.space, Mapping) else {}
        if not given_space and (self.first or not self.is_auto):
            raise InputError("A search needs a setting to search over, or the space 'auto'.")
        space = {key: _parse_dimension(task, key, each) for key, each in given_space.items()}
        first = [_parse_point(task, point, space) for point in self.first]
        if len(first) > parsed["trials"]:
            raise InputError(
                f"search.trials={parsed['trials']} is below the {len(first)} points to try first."
            )
        arm = {key: task.parse(key, value) for key, value in self.arm.items()}
        if not parsed["metric"] and task.holds_out_for_searches:
            parsed["metric"] = str(task.metric)
        if not parsed["metric"]:
            raise InputError(
                "A search needs a validation metric to score its trials by, as with "
                "Search(..., metric='min:val_loss') or --set search.metric=min:val_loss."
            )
        search = replace(self, space=space or self.space, first=first, arm=arm, **parsed)
        goals = list(map(task.search_metric, search.metrics))
        if len({each.name for each in goals}) < len(goals):
            raise InputError(f"A search names the metric {goals[0].name} twice.")
        return replace(search, goals=goals)

    def sees(self, task: Task, claims: Sequence[Claim]) -> list[str]:
        """The metrics that score its trials and that the study also reports."""
        reported = {task.metric.name, *(claim.column for claim in claims)}
        seen = [each.name for each in self.goals if each.name in reported]
        return [] if task.holds_out_for_searches else seen


def is_search_key(key: str) -> bool:
    return key.partition(".")[0] == PREFIX


Declared = Search | Sequence[Search] | Mapping[str, Search | Sequence[Search]] | None


@dataclass(frozen=True)
class Searching:
    chosen: Sequence[Search] = ()
    passed_over: Sequence[str] = ()  # the names of a mapping's searches for other arms
    shows_untuned: bool = False  # whether the tuned cells are computed without their point too
    held: Collection[str] = ()  # what the user has set for this run, which no step's space moves
    holds_arms: bool = False  # whether no search moves a setting that an arm gives
    off: Collection[tuple[str, Value]] = ()  # what takes a component out, which no search tries


def choose_searches(
    task: Task,
    declared: Declared,
    settings: Mapping[str, object],
    tune: int | None,
    held: Collection[str],
) -> Searching:
    """`tune` is one budget for them all, and for a search of each arm that has none."""
    options = {key.partition(".")[2]: settings[key] for key in settings if is_search_key(key)}
    if tune is None:
        found = _declared(task, declared, options)
    else:
        options["trials"] = tune
        found = _declared(task, declared, options) if declared else Searching()
        if not any(each.is_for_the_rest for each in found.chosen):
            rest = Search("auto")
            if found.chosen and not task.holds_out_for_searches:
                rest = replace(rest, metric=found.chosen[0].metric, oracle=found.chosen[0].oracle)
            found = replace(found, chosen=[*found.chosen, rest.checked(task, options)])
    is_for_arms = found.shows_untuned or any(each.is_auto for each in found.chosen)
    return replace(found, shows_untuned=is_for_arms, held=held)


def _declared(task: Task, declared: Declared, options: dict[str, object]) -> Searching:
    """All of a list. Of a mapping, `search=NAME` or else the first. `search.*` adjusts each."""
    if not declared:
        if options:
            raise InputError("The study declares no search for the `search` settings to adjust.")
        return Searching()
    if not isinstance(declared, Mapping):
        is_list = isinstance(declared, Sequence)
        if "" in options and is_list:
            raise InputError("A list of searches runs them all. Only a mapping has names to pick.")
        declared = {"default": declared}
    by_name = {name: _listed(each) for name, each in declared.items()}
    name = str(options.pop("", next(iter(by_name))))
    if name not in by_name:
        raise unknown("search", name, by_name)
    arms = [each.arm for each in by_name[name]]
    others = [
        f"the search {key!r}"
        for key, (only, *more) in by_name.items()
        if not more and only.arm not in arms and {} not in arms
    ]
    chosen = [each.checked(task, options) for each in by_name[name]]
    return Searching(chosen, others, shows_untuned=isinstance(declared[name], Sequence))


def _listed(given: object) -> list[Search]:
    searches: list[Any] = list(given) if isinstance(given, Sequence) and given else [given]
    if strangers := [each for each in searches if not isinstance(each, Search)]:
        raise InputError(
            f"A study's searches are fsray.Search objects, and {strangers[0]!r} is not."
        )
    return searches


def _parse_option(name: str, value: object) -> Any:
    if name not in _OPTIONS:
        raise unknown("setting", f"{PREFIX}.{name}", (f"{PREFIX}.{each}" for each in _OPTIONS))
    try:
        return TypeAdapter(_OPTIONS[name]).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{PREFIX}.{name}={value}: {error.errors()[0]['msg']}.") from None


def _parse_dimension(task: Task, key: str, given: object) -> Dimension:
    if key in task.test_settings:
        raise InputError(f"{key} defines the task, so it can be an axis but cannot be searched.")
    if isinstance(given, Range):
        low, high = task.parse(key, given.low), task.parse(key, given.high)
        if isinstance(low, str | bool) or isinstance(high, str | bool):
            raise InputError(f"{key} is no number: give the search a list of its values.")
        if not low < high or (given.log and low <= 0):
            raise InputError(f"{key}: a range needs low < high, and low > 0 on a log scale.")
        if isinstance(low, float) or isinstance(high, float):
            return Range(float(low), float(high), log=given.log)
        is_for_fractions = float in map(type, (given.low, given.high)) or (low, high) == (0, 1)
        if is_for_fractions and task.is_typed_by_the_user(key):
            raise InputError(
                f"{key} takes whole numbers, and its range from {given.low} to {given.high} looks "
                "like one of fractions. Annotate the parameter as a float, or give whole ends or a "
                "list of values."
            )
        return Range(low, high, log=given.log)
    if isinstance(given, str) or not isinstance(given, Sequence) or not given:
        raise InputError(f"To search {key}, give a Range or a list of values, not {given!r}.")
    if isinstance(given, tuple) and len(given) == 2:
        raise InputError(f"{key}: write Range{given} for a range, or {list(given)} for two values.")
    is_triple = isinstance(given, tuple) and len(given) == 3
    if is_triple and all(type(each) in (int, float) for each in given):
        raise InputError(
            f"{key}: {given} could be a range with a step, or three values. Write "
            f"Range{given[:2]}, or a list of the values to try."
        )
    values = task.parse_all(key, given)
    if twice := [each for each, count in Counter(values).items() if count > 1]:
        raise InputError(f"The values to search {key} in have {twice[0]} twice.")
    return values


def _parse_point(task: Task, given: Mapping[str, object], space: Mapping[str, Dimension]) -> Point:
    if given.keys() != space.keys():
        raise InputError(
            f"A point to try first must give {', '.join(space)}, and {given} does not."
        )
    point = {key: task.parse(key, given[key]) for key in space}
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
