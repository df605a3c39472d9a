"""The blocks of a convolutional backbone: what its papers call its stages."""

from typing import Any

from torch import nn

_MOST = 4


def block_ends(network: Any) -> list[nn.Module]:
    """The modules that give each block's maps [batch, channels, h, w]; none if that is unknown."""
    if hasattr(network, "block_ends"):
        return list(network.block_ends())
    resnet_stages = [getattr(network, f"layer{number + 1}", None) for number in range(_MOST)]
    if all(isinstance(each, nn.Module) for each in resnet_stages):
        return resnet_stages  # type: ignore[return-value]
    if hasattr(network, "patch_embed") or getattr(network, "output_fmt", "NCHW") != "NCHW":
        return []  # a transformer's blocks give tokens
    listed_by_timm = list(getattr(network, "feature_info", ()))[-_MOST:]
    return [network.get_submodule(each["module"]) for each in listed_by_timm]
