"""The built-in backbones. Each maps images [batch, 3, side, side] to features [batch, d].

As in timm, `forward_features` stops at the maps of the last ReLU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fsray.fewshot.settings import Shape

BLOCKS = 4  # of a convolutional backbone; its papers call them stages


class ResidualBlock(nn.Module):
    def __init__(self, channels_in: int, channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels_in, channels, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)
        self.stride = stride
        self.shortcut = nn.Sequential()
        if channels_in != channels:
            self.shortcut.append(nn.Conv2d(channels_in, channels, 1, bias=False))
            self.shortcut.append(nn.BatchNorm2d(channels))

    def forward(self, maps: Tensor) -> Tensor:
        hidden = self.norm1(self.conv1(maps)).relu_()
        # The same as a strided 1×1 convolution, whose CPU gradient corrupts memory in torch 2.14
        # when the layout is channels-last and there are few channels. A slice's gradient would
        # lose that layout, which slows all that it meets.
        subsampled = F.avg_pool2d(maps, 1, self.stride) if self.stride > 1 else maps
        total: Tensor = self.norm2(self.conv2(hidden)) + self.shortcut(subsampled)
        return total.relu_()


class ResNet(nn.Module):
    """Four stages of 1, 2, 4 and 8 times the width, globally pooled.

    The large stem is a 7×7 convolution and a max-pool, each of stride 2. The small one, for
    images of about 32 px, is a 3×3 convolution of stride 2, and CIFAR's is one of stride 1.
    """

    def __init__(self, shape: Shape, blocks_per_stage: int) -> None:
        super().__init__()
        kernel, step = 7 if shape.stem == "large" else 3, 1 if shape.stem == "cifar" else 2
        self.stem = nn.Sequential(
            nn.Conv2d(3, shape.width, kernel, stride=step, padding=kernel // 2, bias=False),
            nn.BatchNorm2d(shape.width),
            nn.ReLU(inplace=True),
        )
        if shape.stem == "large":
            self.stem.append(nn.MaxPool2d(3, stride=2, padding=1))

        self.blocks = nn.Sequential()
        channels_in = shape.width
        for stage in range(4):
            channels = shape.width * 2**stage
            for _ in range(blocks_per_stage):
                stride = 1 if channels == channels_in else 2
                self.blocks.append(ResidualBlock(channels_in, channels, stride))
                channels_in = channels

    def block_ends(self) -> list[nn.Module]:
        per_stage = len(self.blocks) // 4
        return list(self.blocks)[per_stage - 1 :: per_stage]

    def forward_features(self, images: Tensor) -> Tensor:
        maps: Tensor = self.blocks(self.stem(images))
        return maps

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_features(images).mean(dim=(2, 3))


class Conv4(nn.Sequential):
    """Four times convolution, norm, ReLU and max-pool; the last map is flattened."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        for channels_in in (3, shape.width, shape.width, shape.width):
            self.append(nn.Conv2d(channels_in, shape.width, 3, padding=1))
            self.append(nn.BatchNorm2d(shape.width))
            self.append(nn.ReLU(inplace=True))
            self.append(nn.MaxPool2d(2))
        self.append(nn.Flatten())

    def block_ends(self) -> list[nn.Module]:
        return [layer for layer in self if isinstance(layer, nn.MaxPool2d)]

    def forward_features(self, images: Tensor) -> Tensor:
        for layer in list(self)[:-2]:
            images = layer(images)
        return images


BACKBONES: dict[str, Callable[[Shape], nn.Module]] = {
    "resnet10": partial(ResNet, blocks_per_stage=1),
    "resnet18": partial(ResNet, blocks_per_stage=2),
    "conv4": Conv4,
}


def block_ends(network: Any) -> list[nn.Module]:
    """The modules that give each block's maps [batch, channels, h, w]; none if that is unknown."""
    if hasattr(network, "block_ends"):
        return list(network.block_ends())
    resnet_stages = [getattr(network, f"layer{number + 1}", None) for number in range(BLOCKS)]
    if all(isinstance(each, nn.Module) for each in resnet_stages):
        return resnet_stages  # type: ignore[return-value]
    if hasattr(network, "patch_embed") or getattr(network, "output_fmt", "NCHW") != "NCHW":
        return []  # a transformer's blocks give tokens
    listed_by_timm = list(getattr(network, "feature_info", ()))[-BLOCKS:]
    return [network.get_submodule(each["module"]) for each in listed_by_timm]
