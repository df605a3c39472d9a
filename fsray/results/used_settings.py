"""The settings that a cell or a trial used, out of all that exist."""

from collections.abc import Collection, Mapping

from fsray.fewshot.results.theta import FT_STAR, THETAS
from fsray.settings import Value

# Every cell reads the other settings that are in no group.
_READ_BY_SOME = ("source", "validation", "transductive", "class_names", "prompts")


def used_settings(settings: Mapping[str, Value], reads: Collection[str] | None) -> dict[str, Value]:
    """`reads` is what `names_read` gave at planning. Without it, no setting is left out."""
    used = {key: value for key, value in settings.items() if is_read(key, reads)}
    if settings.get("feature_wise") == "ft_star":  # it has a θ of its own
        used = {key: value for key, value in used.items() if not key.startswith("ft.")}
        used |= {f"ft.{name}": value for name, value in zip(THETAS, FT_STAR, strict=True)}
    return used


def is_read(key: str, reads: Collection[str] | None) -> bool:
    group, dot, _ = key.partition(".")
    return reads is None or key in reads or group in reads or not (dot or key in _READ_BY_SOME)
