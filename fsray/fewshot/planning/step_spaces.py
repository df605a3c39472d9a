"""The space in which a cell is tuned where its search names none: that of its steps."""

from collections.abc import Callable, Container
from dataclasses import replace

from fsray.fewshot.dotted import experiment_from
from fsray.fewshot.methods.method import method_of
from fsray.fewshot.parts.registry import available
from fsray.search.space import Search
from fsray.settings import Dimension, Range, Value
from fsray.study.grid import Point


def in_space_of_steps(
    search: Search, settings: Point, held: Container[str], is_read: Callable[[str, Value], bool]
) -> Search | None:
    """Its first trial is the cell's own point. None if the steps have nothing to tune.

    `is_read` says whether another value of a setting would change the cell's stages.
    """
    declared: dict[str, Dimension] = {}
    for choice in method_of(experiment_from(settings)).steps:
        declared |= {**choice.step.also_tunes, **(choice.part.space if choice.settings else {})}
    if norm := available("norm").get(str(settings["norm"])):
        declared |= norm.space
    space: dict[str, Dimension] = {}
    for key, dimension in declared.items():
        own = settings[key]
        if key not in held and (widened := _holding(dimension, own)):
            values = [widened.low, widened.high] if isinstance(widened, Range) else widened
            if any(is_read(key, each) for each in values if each != own):
                space[key] = widened
    if not space:
        return None
    return replace(search, space=space, first=[{key: settings[key] for key in space}]).checked({})


def _holding(dimension: Dimension, own: Value) -> Dimension | None:
    """None for a setting that is off the scale, such as a rate of 0."""
    if not isinstance(dimension, Range):
        return list(dict.fromkeys([own, *dimension]))
    if isinstance(own, str) or (dimension.log and own <= 0):
        return None
    return replace(dimension, low=min(dimension.low, own), high=max(dimension.high, own))
