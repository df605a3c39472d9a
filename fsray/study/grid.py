"""A grid: fixed settings, and axes whose every combination is a cell."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Self

from fsray.config.dotted import Value, flatten, parse_value
from fsray.config.errors import InputError
from fsray.config.settings import Experiment

# Every table needs these, so they are axes even with one value. They come last, in this order.
STANDING_AXES = ("target", "shots", "seed")


@dataclass(frozen=True)
class Grid:
    fixed: dict[str, Value]
    axes: dict[str, list[Value]]

    @classmethod
    def of(cls, *layers: Mapping[str, object], first: Iterable[str] = ()) -> Self:
        """Lay settings over the defaults and each other. A list of values makes an axis.

        An axis that a later layer narrows to one value stays an axis, so it keeps its column.
        """
        values = {key: [value] for key, value in flatten(Experiment()).items()}
        axes = dict.fromkeys(first)
        for layer in layers:
            for key, given in layer.items():
                if isinstance(given, Iterator):
                    raise InputError(
                        f"Give the axis {key} as a list: a generator is good only once."
                    )
                if isinstance(given, Iterable) and not isinstance(given, str):
                    values[key] = _parse_axis(key, given)
                    axes[key] = None
                else:
                    values[key] = _parse_axis(key, [given])
        order = [key for key in axes if key not in STANDING_AXES] + list(STANDING_AXES)
        return cls(
            fixed={key: only for key, (only, *_) in values.items() if key not in order},
            axes={key: values[key] for key in order},
        )

    def points(self) -> Iterator[dict[str, Value]]:
        for values in itertools.product(*self.axes.values()):
            yield dict(zip(self.axes, values, strict=True))

    def values(self, key: str) -> list[Value]:
        return self.axes[key] if key in self.axes else [self.fixed[key]]

    def departures_from(self, protocol: "Grid", ignore: Iterable[str] = ()) -> list[str]:
        """Each setting that differs, as `key=values (protocol's values)`."""

        def spell(values: list[Value]) -> str:
            return ",".join(map(str, values))

        return [
            f"{key}={spell(self.values(key))} ({spell(protocol.values(key))})"
            for key in flatten(Experiment())
            if key not in ignore and set(self.values(key)) != set(protocol.values(key))
        ]


def _parse_axis(key: str, given: Iterable[object]) -> list[Value]:
    values = [parse_value(key, str(one) if isinstance(one, PathLike) else one) for one in given]
    if not values:
        raise InputError(f"The axis {key} has no values.")
    if repeated := [value for value in values if values.count(value) > 1]:
        raise InputError(f"The axis {key} has {repeated[0]} twice, which would count it twice.")
    return values
