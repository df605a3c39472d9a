"""The values that a study's file gives each setting, which show its type where no code does."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice

from fsray.search.space import Search
from fsray.settings import MOST_VALUES, Range


def declared_values(
    layers: Iterable[Mapping[str, object]], searches: object
) -> dict[str, list[object]]:
    found: dict[str, list[object]] = {}
    for layer in (*layers, *_spaces(searches)):
        for key, value in _items(layer):
            found.setdefault(key, []).append(value)
    return found


def _items(layer: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for key, given in layer.items():
        if isinstance(given, Range):
            given = given.low, given.high
        values = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
        yield from ((key, each) for each in islice(values, MOST_VALUES))
        for linked in given.values() if isinstance(given, Mapping) else ():
            yield from _items(linked) if isinstance(linked, Mapping) else ()


def _spaces(given: object) -> Iterator[Mapping[str, object]]:
    if isinstance(given, Search) and isinstance(given.space, Mapping):
        yield given.space
    elif isinstance(given, Mapping | list | tuple):
        for each in given.values() if isinstance(given, Mapping) else given:
            yield from _spaces(each)
