"""What the study system asks of a kind of experiment before it plans: settings and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, ClassVar

from fsray.errors import InputError
from fsray.host.output import Reporter
from fsray.settings import MOST_VALUES, Value
from fsray.study.metrics import Metric, split_direction

if TYPE_CHECKING:
    from fsray.study.places import Places
    from fsray.study.plan import TaskPlanner


class Task(ABC):
    """A kind of experiment, such as few-shot learning or a user's function."""

    name: ClassVar[str]
    # The axes that name a test and not an arm. Every table has them, even with one value.
    test_axes: ClassVar[tuple[str, ...]] = ()
    # The settings that say what is measured. In a search, the easiest value would win.
    test_settings: ClassVar[tuple[str, ...]] = ("seed",)
    kinds: ClassVar[tuple[str, ...]] = ()  # of its stages, in the order in which they are listed
    # Whether a search's trials are scored on other data than the cells. If not, a search needs a
    # metric other than those that the study reports.
    holds_out_for_searches: ClassVar[bool] = False

    def __init__(self, metric: str) -> None:
        """`metric` is what tables, claims and verdicts use by default."""
        self._metric = metric

    @abstractmethod
    def defaults(self) -> dict[str, Value]:
        """Every setting by its name, `seed` and `arm` included."""

    @abstractmethod
    def parse(self, key: str, value: object) -> Value:
        """Checks one value of one setting, and gives it the setting's type."""

    @abstractmethod
    def planner(self, places: "Places", report: Reporter, download: bool) -> "TaskPlanner":
        """For one command. Only with `download` may it fetch what is missing."""

    @property
    def standing_axes(self) -> tuple[str, ...]:
        """The last axes of every grid, in order."""
        return *self.test_axes, "seed"

    @property
    def metric(self) -> Metric:
        return self.metric_named(self._metric)

    def metric_named(self, text: str) -> Metric:
        """Higher is better, unless the text or the study's own metric says otherwise."""
        name, is_higher = split_direction(text)
        if not name:
            raise InputError(f"{text!r} names no metric.")
        if is_higher is None:
            is_higher = split_direction(self._metric) != (name, False)
        return Metric(name, is_higher)

    def claim_metric(self, text: str) -> Metric:
        return self.metric_named(text)

    def search_metric(self, text: str) -> Metric:
        return self.metric_named(text)

    def is_typed_by_the_user(self, key: str) -> bool:
        """Whether a setting's type comes from the user's code, where it may be an accident."""
        return True

    def in_order(self, kinds: Iterable[str]) -> list[str]:
        """Kinds of stage in the order of `kinds`, and any others after them."""
        found = list(kinds)
        return [each for each in dict.fromkeys([*self.kinds, *found]) if each in found]

    def parse_all(self, key: str, given: Iterable[object]) -> list[Value]:
        if len(values := list(islice(given, MOST_VALUES + 1))) > MOST_VALUES:
            raise InputError(
                f"{key} is given more than {MOST_VALUES:,} values, which is the limit."
            )
        return [self.parse(key, str(e) if isinstance(e, PathLike) else e) for e in values]


def default_task(metric: str = "") -> Task:
    """The task of a study that names no function and no command."""
    from fsray.fewshot.task import FewShot

    return FewShot(metric or "accuracy")
