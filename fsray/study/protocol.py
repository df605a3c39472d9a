"""How a study's grid stands to the published protocol."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from fsray.config.settings import STEP_AXES, Episodic, Value
from fsray.parts.declaration import Registered
from fsray.parts.registry import REGISTRY, built_in
from fsray.parts.values import built_in_settings
from fsray.presets import AUTHORS_FORMS
from fsray.study.grid import STANDING_AXES, Grid, Point
from fsray.study.read_settings import unread

PROTOCOL_PRESET = "paper"

Values = Callable[[str], Sequence[Value]]  # of a setting, in a grid or in one cell


@dataclass(frozen=True)
class Protocol:
    """A study's `paper` preset and axes, with the authors' forms whatever those two say."""

    grid: Grid
    has_preset: bool  # without one, no target, shot count or seed is the protocol's

    @classmethod
    def of(cls, preset: Mapping[str, object], axes: Mapping[str, object]) -> "Protocol":
        return cls(Grid.of(preset, axes, AUTHORS_FORMS), bool(preset))

    def note(self, grid: Grid) -> str:
        ignored = [*_idle_forms(grid.values), *(() if self.has_preset else STANDING_AXES)]
        departures = grid.departures_from(self.grid, [*ignored, *self._unread(grid)])
        departures += [f"your own {name} (the authors')" for name in _replaced(grid.values)]
        if not departures:
            return "The settings are those of the published protocol."
        return f"Not the published protocol, whose values are in brackets: {'; '.join(departures)}."

    def _unread(self, grid: Grid) -> set[str]:
        """The settings that differ from the protocol's, and that no cell reads."""
        theirs = {key: self.grid.values(key) for key in built_in_settings()}
        idle = {key for key, values in theirs.items() if set(values) != set(grid.values(key))}
        # A setting that the protocol varies departs also by having too few values.
        idle = {key for key in idle if len(theirs[key]) == 1}
        for own in {_arm_of(grid, point): grid.settings(point) for point in grid.points()}.values():
            changes = {key: theirs[key][0] for key in idle if own[key] != theirs[key][0]}
            idle -= changes.keys() - unread(own, changes)
        return idle

    def departing(self, grid: Grid) -> list[Point]:
        """The points, without their seed, that are not as published."""
        points = {
            tuple(pair for pair in point.items() if pair[0] != "seed"): point
            for point in grid.points()
        }
        return [dict(key) for key, point in points.items() if self._departs(grid, point)]

    def _departs(self, grid: Grid, point: Point) -> bool:
        """Other targets, shots and seeds change no cell that the paper has."""
        ours, axes = grid.settings(point), self.grid.axes
        shared = {
            axis: value
            for axis, value in point.items()
            if axis in STANDING_AXES or value in axes.get(axis, ())
        }
        theirs = self.grid.settings({axis: each[0] for axis, each in axes.items()} | shared)

        def values(key: str) -> list[Value]:
            return [ours[key]]

        compared = ours.keys() - _idle_forms(values)
        differing = {key for key in compared if ours[key] != theirs.get(key)}
        changes = {key: theirs[key] for key in differing if key in theirs}
        return bool(_replaced(values) or differing - unread(ours, changes))


def _arm_of(grid: Grid, point: Point) -> Hashable:
    own = grid.own_settings(point).items()
    return tuple(pair for pair in own if pair[0] not in STANDING_AXES)


def _idle_forms(values: Values) -> set[str]:
    """The settings of the authors' forms whose value makes no difference here."""
    steps = [part for name, part in _built_in_steps(values).items() if name not in REGISTRY]
    read = {key for part in steps for key in (*part.borrowed, *part.defaults)}
    key = "episodic.auxiliary"
    forms = [Episodic.model_validate({"auxiliary": e}) for e in (AUTHORS_FORMS[key], *values(key))]
    if any(len({f.has_auxiliary_loss(arm) for f in forms}) > 1 for arm in values("feature_wise")):
        read.add(key)
    return AUTHORS_FORMS.keys() - read


def _replaced(values: Values) -> list[str]:
    return [name for name in _built_in_steps(values) if name in REGISTRY]


def _built_in_steps(values: Values) -> dict[str, Registered]:
    texts = (str(text) for key in ("method", *STEP_AXES) for text in values(key))
    names = (word.strip() for text in texts for word in text.split("+"))
    return {name: built_in()[name] for name in names if name in built_in()}
