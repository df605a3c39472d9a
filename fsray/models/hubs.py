"""Published backbones: `timm:NAME`, `torchvision:NAME` and `hf:REPOSITORY`.

Their libraries are slow to import, so each loads on first use.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsray.errors import InputError, nearest, unknown
from fsray.models.checkpoints import load_checkpoint

Statistics = tuple[tuple[float, ...], tuple[float, ...]]
IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_WEIGHTS_FILE = "model.safetensors"
_DINOV2 = {  # width and depth
    "facebook/dinov2-small": (384, 12),
    "facebook/dinov2-base": (768, 12),
    "facebook/dinov2-large": (1024, 24),
}


class Published(ABC):
    """`full_name` has the weights' tag, since a library's default can change between releases."""

    full_name: str
    statistics: Statistics = IMAGENET_STATISTICS

    @abstractmethod
    def network(self, with_weights: Path | None = None) -> nn.Module:
        """Without its classifier. Nothing is downloaded here."""

    @abstractmethod
    def cached_weights(self) -> Path | None: ...

    @abstractmethod
    def download_weights(self) -> Path: ...

    def _download_error(self, cache: str, address: str, error: Exception) -> InputError:
        return InputError(
            f"The weights of {self.full_name} are not in {cache}, and downloading {address} "
            f"failed: {str(error).strip().splitlines()[0]}"
        )


class _OnHuggingFace(Published):
    repository: str

    def cached_weights(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repository, _WEIGHTS_FILE)
        return Path(path) if isinstance(path, str) else None

    def download_weights(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, _WEIGHTS_FILE))
        except Exception as error:  # the hub's errors share no base class
            raise self._download_error("the Hugging Face cache", self.repository, error) from error


class _Timm(_OnHuggingFace):
    def __init__(self, name: str) -> None:
        import timm

        try:
            config = timm.models.get_pretrained_cfg(name)
        except RuntimeError:  # a known architecture with an unknown tag
            config = None
        if config is None or not config.hf_hub_id:
            raise _no_such_model("timm", name, timm.list_pretrained())
        self._name, self.repository = f"{config.architecture}.{config.tag}", config.hf_hub_id
        self.full_name, self.statistics = f"timm:{self._name}", (config.mean, config.std)

    def network(self, with_weights: Path | None = None) -> nn.Module:
        import timm

        options: dict[str, Any] = {"num_classes": 0, "pretrained": with_weights is not None}
        if with_weights:
            options["pretrained_cfg_overlay"] = {"file": str(with_weights), "custom_load": False}
        if timm.models.is_model_in_modules(self._name, ("vision_transformer",)):
            options["dynamic_img_size"] = True  # resamples its position embeddings to any size
        return timm.create_model(self._name, **options)


class _Dinov2(_OnHuggingFace):
    def __init__(self, name: str) -> None:
        if name not in _DINOV2:
            raise InputError(f"{unknown('hf: model', name, _DINOV2)} timm:NAME has others.")
        self.repository, self.full_name = name, f"hf:{name}"

    def network(self, with_weights: Path | None = None) -> nn.Module:
        from fsray.models.dinov2 import Dinov2

        network = Dinov2(*_DINOV2[self.repository])
        if with_weights:
            load_checkpoint(network, with_weights)
        return network


class _Torchvision(Published):
    def __init__(self, name: str) -> None:
        from torchvision import models

        self._model, _, tag = name.partition(".")
        # These change their input or have several outputs, or their classifier is a convolution.
        usable = models.list_models(models, exclude=["googlenet", "inception*", "squeezenet*"])
        if self._model not in usable:
            raise _no_such_model("torchvision", self._model, usable)
        tags = models.get_model_weights(self._model).__members__
        if tag and tag not in tags:
            raise unknown(f"weights of torchvision:{self._model}", tag, tags)
        self._weights = tags[tag or "DEFAULT"]
        self.full_name = f"torchvision:{self._model}.{self._weights.name}"
        transform = self._weights.transforms()
        self.statistics = tuple(transform.mean), tuple(transform.std)

    def network(self, with_weights: Path | None = None) -> nn.Module:
        from torchvision import models

        network: nn.Module = models.get_model(self._model)
        linear = [name for name, each in network.named_modules() if isinstance(each, nn.Linear)]
        network.set_submodule(linear[-1], nn.Identity())
        if with_weights:
            load_checkpoint(network, with_weights)
        return network

    def cached_weights(self) -> Path | None:
        return self._file if self._file.is_file() else None

    def download_weights(self) -> Path:
        try:
            self._weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise self._download_error(str(self._file.parent), self._weights.url, error) from error
        return self._file

    @property
    def _file(self) -> Path:
        return Path(torch.hub.get_dir(), "checkpoints", self._weights.url.rpartition("/")[2])


HUBS = {"timm": _Timm, "torchvision": _Torchvision, "hf": _Dinov2}


def is_published(backbone: str) -> bool:
    hub, colon, _ = backbone.partition(":")
    return bool(colon) and hub in HUBS


def published(backbone: str) -> Published:
    hub, _, name = backbone.partition(":")
    return HUBS[hub](name)  # type: ignore[abstract]


def _no_such_model(hub: str, name: str, known: list[str]) -> InputError:
    match = nearest(name, known)
    suggestion = f" Did you mean '{hub}:{match}'?" if match else ""
    return InputError(f"{hub} has no pretrained model {name!r} that fsray can use.{suggestion}")
