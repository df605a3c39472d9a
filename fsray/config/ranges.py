"""The values that a search may try for a setting."""

from dataclasses import KW_ONLY, dataclass

from fsray.config.settings import Value


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included; whole ones if the setting takes those."""

    low: int | float
    high: int | float
    _: KW_ONLY
    log: bool = False


Dimension = Range | list[Value]
