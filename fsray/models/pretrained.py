"""Pretrained backbones, named `timm:NAME`. timm is slow to import, so it loads on first use."""

from pathlib import Path
from typing import Any

from torch import nn

from fsray.config.errors import InputError, nearest

PREFIX = "timm:"
_WEIGHTS_FILE = "model.safetensors"


def is_pretrained(backbone: str) -> bool:
    return backbone.startswith(PREFIX)


def full_name(backbone: str) -> str:
    """The name with its weights tag, since timm's default tag can change between releases."""
    published = _published(backbone)
    return f"{PREFIX}{published.architecture}.{published.tag}"


def pixel_statistics(backbone: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    published = _published(backbone)
    return published.mean, published.std


def create_network(backbone: str, weights: Path | None = None) -> nn.Module:
    """The model without its classifier. Nothing is downloaded here."""
    import timm

    return timm.create_model(
        backbone.removeprefix(PREFIX),
        num_classes=0,
        pretrained=weights is not None,
        pretrained_cfg_overlay={"file": str(weights), "custom_load": False} if weights else None,
    )


def cached_weights(backbone: str) -> Path | None:
    """The weights file, if the Hugging Face cache has it."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(_published(backbone).hf_hub_id, _WEIGHTS_FILE)
    return Path(path) if isinstance(path, str) else None


def download_weights(backbone: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository = _published(backbone).hf_hub_id
    try:
        return Path(hf_hub_download(repository, _WEIGHTS_FILE))
    except Exception as error:  # the hub's errors share no base class
        raise InputError(
            f"The weights of {backbone} are not in the Hugging Face cache, and downloading "
            f"{repository} failed: {str(error).strip().splitlines()[0]}"
        ) from error


def _published(backbone: str) -> Any:
    import timm

    name = backbone.removeprefix(PREFIX)
    try:
        published = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        published = None
    if published is None or not published.hf_hub_id:
        match = nearest(name, timm.list_pretrained())
        suggestion = f" Did you mean '{PREFIX}{match}'?" if match else ""
        raise InputError(f"timm has no pretrained model {name!r}.{suggestion}")
    return published
