"""The epochs that a stage's curves belong to."""

from collections.abc import Mapping, Sequence

_VALIDATED = "val_epoch"


def curves_by_epoch(curves: Mapping[str, Sequence[float]]) -> dict[str, list[tuple[int, float]]]:
    """A curve has a value for every epoch, unless it is of validation, which can skip some."""

    def epochs(name: str) -> Sequence[float]:
        is_sparse = name.startswith("val_") and _VALIDATED in curves
        return curves[_VALIDATED] if is_sparse else range(1, len(curves[name]) + 1)

    return {
        name: list(zip(map(int, epochs(name)), values, strict=True))
        for name, values in curves.items()
        if name != _VALIDATED and values
    }
