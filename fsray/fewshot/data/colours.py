"""Changes of colour and sharpness to images [batch, 3, h, w] in [0, 1], each by its own amount."""

import torch
import torch.nn.functional as F
from torch import Tensor


def jittered(images: Tensor, factors: Tensor) -> Tensor:
    """`factors` [batch, 3] are of brightness, contrast and saturation, changed in that order."""
    brightness, contrast, saturation = factors.T[..., None, None, None]
    images = (images * brightness).clamp_(0, 1)
    images = grey(images).mean(dim=(2, 3), keepdim=True).lerp(images, contrast).clamp_(0, 1)
    return grey(images).lerp(images, saturation).clamp_(0, 1)


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    luma: Tensor = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return luma


def hue_turned(images: Tensor, turns: Tensor) -> Tensor:
    """By `turns` [batch] of the colour wheel, with the same saturation and value."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    from_green = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, from_green) / chroma.clamp(min=1e-12)
    channels = torch.arange(5, 0, -2, device=images.device).view(3, 1, 1)
    angles = (sixths + 6 * turns.view(-1, 1, 1, 1) + channels) % 6
    return value - chroma * torch.minimum(angles, 4 - angles).clamp_(0, 1)


def blurred(images: Tensor, deviations: Tensor, reach: int) -> Tensor:
    """By Gaussians of `deviations` [batch] pixels, which are cut off after `reach` pixels."""
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-((offsets / deviations[:, None]) ** 2) / 2).softmax(dim=1).repeat_interleave(3, 0)
    planes = F.pad(images, [reach] * 4, mode="reflect").flatten(0, 1)[None]
    for kernel in (kernels[:, None, None], kernels[:, None, :, None]):
        planes = F.conv2d(planes, kernel, groups=len(kernels))
    return planes.reshape(images.shape)
