"""What a study sets out to show, stated before it runs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

from fsray.errors import InputError
from fsray.fewshot.parts.values import parse_value, parse_values


@dataclass(frozen=True)
class Claim:
    """That `arm` scores higher than `versus`, averaged over the other axes within each seed.

    Args:
        text: The claim in one line.
        arm: A value for one axis or more, such as `{"norm": "fn"}`.
        versus: Other values for the same axes.
        where: Only the cells with these settings count. Any value of a list will do.
        margin: Makes it a claim of no effect: that the two differ by less than this.
        metric: The column of `cells.csv` that is compared.
        negligible: Lets it also end as negligible, once the two are shown to differ by less.
    """

    text: str
    arm: Mapping[str, Any]
    versus: Mapping[str, Any]
    _: KW_ONLY
    where: Mapping[str, Any] = field(default_factory=dict)
    margin: float | None = None
    metric: str = "accuracy"
    negligible: float | None = None

    def checked(self) -> Self:
        """With each value in its setting's type, and those of `where` in lists."""
        try:
            if not all(isinstance(each, Mapping) for each in (self.arm, self.versus, self.where)):
                raise InputError("`arm`, `versus` and `where` are mappings, like {'norm': 'fn'}.")
            arm, versus = (
                {key: parse_value(key, value) for key, value in side.items()}
                for side in (self.arm, self.versus)
            )
            where = {key: parse_values(key, _listed(values)) for key, values in self.where.items()}
            if arm.keys() != versus.keys() or arm == versus:
                raise InputError("`arm` and `versus` must give different values to the same axes.")
            if "seed" in arm:
                raise InputError("Seeds are replicates, and cannot be arms.")
            for margin in (self.margin, self.negligible):
                check_margin(margin)
            if self.margin and self.negligible:
                raise InputError("A claim with a `margin` is one of no effect. Drop `negligible`.")
        except InputError as error:
            raise InputError(f"In the claim {self.text!r}: {error}") from None
        return replace(self, arm=arm, versus=versus, where=where)


def check_margin(margin: float | None) -> None:
    if margin is not None and not 0 < margin < math.inf:
        raise InputError(f"The margin must be a positive number, not {margin}.")


def _listed(given: object) -> Iterable[object]:
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
