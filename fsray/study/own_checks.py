"""A user's own parts, tried on a few made-up inputs before anything is trained."""

from functools import cache

import torch
from torch import Tensor, nn

from fsray.config.settings import NORMS, Experiment
from fsray.data.catalog import BUILT_IN
from fsray.data.known import KNOWN
from fsray.errors import InputError
from fsray.methods.own import own_logits, require_inductive
from fsray.models.architecture import Architecture
from fsray.models.backbones import BACKBONES
from fsray.models.encoder import Encoder, initial_encoder
from fsray.models.norms import batch_norms
from fsray.parts.registry import REGISTRY, Part, part_of
from fsray.stages.recipes import METHODS
from fsray.streams import seeding_globals, stream

_TAKEN = {"backbone": BACKBONES, "norm": NORMS, "method": METHODS, "dataset": BUILT_IN | KNOWN}
_QUERIES = 2  # of each class


def check_names() -> None:
    for part in REGISTRY.values():
        if part.name in _TAKEN[part.kind]:
            raise InputError(f"The {part} has the name of one that fsray has. Rename it.")


def check_own_parts(experiment: Experiment) -> None:
    architecture, size = Architecture.of(experiment), experiment.on_target.image_size
    plain = architecture.model_copy(update={"own_norm": None})
    for side in {experiment.image_size, size}:
        if architecture.own_backbone:
            _check_backbone(architecture.own_backbone, plain, side)
        if architecture.own_norm:
            _check_norm(architecture.own_norm, architecture, plain, side)
    if method := part_of("method", experiment.method, experiment):
        ways, shots = int(experiment.ways), int(experiment.shots)
        _check_method(method, architecture, size, ways, shots, REGISTRY[method.name].transductive)


@cache
def _check_backbone(part: Part, architecture: Architecture, size: int) -> None:
    with REGISTRY[part.name].blamed(f"at image_size={size}"):
        _require_module(part())
        _try_encoder(architecture, size)


@cache
def _check_norm(part: Part, architecture: Architecture, plain: Architecture, size: int) -> None:
    with REGISTRY[part.name].blamed(f"in {architecture.backbone}"):
        layers = batch_norms(plain.build()).values()
        if not layers:
            raise InputError(f"{architecture.backbone} has no batch norm for it to replace.")
        for channels in {each.num_features for each in layers if isinstance(each, nn.BatchNorm2d)}:
            maps = _made_up(2, channels, 4, 4)
            _require_shape(_require_module(part(channels))(maps), maps.shape, list(maps.shape))
        _try_encoder(architecture, size)


def _try_encoder(architecture: Architecture, size: int) -> None:
    encoder, images = initial_encoder(architecture, seed=1), _made_up(3, 3, size, size)
    with seeding_globals(stream(0, "check")):
        features = encoder.train()(images)
        _require_shape(features, (3, *getattr(features, "shape", [0])[-1:]), "[batch, features]")
        if features.requires_grad:
            features.sum().backward()
    reloaded = Encoder(architecture)
    reloaded.load_state_dict(encoder.state_dict())
    with torch.no_grad():
        features = encoder.eval()(images)
        if not features.isfinite().all():
            raise InputError("It gives features that are not finite.")
        if not _are_close(encoder(images[:2]), features[:2]):
            raise InputError(
                "In evaluation mode, an image's features depend on chance or on the other images "
                "of its batch. They are stored once for all episodes, so they must not."
            )
        if not _are_close(reloaded(images), features):
            raise InputError(
                "Its state_dict() does not restore it. Keep each tensor as a parameter or a "
                "buffer, and each layer as an attribute or in an nn.ModuleList."
            )


@cache
def _check_method(
    part: Part, architecture: Architecture, size: int, ways: int, shots: int, transductive: bool
) -> None:
    registered, encoder = REGISTRY[part.name], initial_encoder(architecture, seed=0)
    reads_images = "encoder" in registered.inputs
    shape = (3, size, size) if reads_images else (encoder.feature_size(size),)
    means, noise = _made_up(ways, 1, *shape), _made_up(ways, shots + _QUERIES, *shape).flip(0)
    support, query = (e.flatten(0, 1) for e in means.lerp(noise, 0.3).split([shots, _QUERIES], 1))
    labels = torch.arange(ways).repeat_interleave(shots)

    def logits(query: Tensor) -> Tensor:
        given = encoder if reads_images else None
        return own_logits(part, given, support, labels, query, stream(0, "check"))

    with registered.blamed(f"on a {ways}-way {shots}-shot episode"):
        if not logits(query).isfinite().all():
            raise InputError("It gives logits that are not finite.")
        if not transductive:
            require_inductive(part.name, logits, query)


def _made_up(*shape: int) -> Tensor:
    """Each row has a level of its own, so that a batch's statistics depend on its rows."""
    generator = torch.Generator().manual_seed(0)
    levels = torch.rand(shape[0], *[1] * (len(shape) - 1), generator=generator)
    return (levels + torch.rand(shape, generator=generator)) / 2


def _are_close(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() <= 1e-4 * other.abs().max())


def _require_module(given: object) -> nn.Module:
    if not isinstance(given, nn.Module):
        raise InputError(f"It must give a torch.nn.Module, and gives a {type(given).__name__}.")
    return given


def _require_shape(given: object, shape: tuple[int, ...], expected: object) -> None:
    if not isinstance(given, Tensor) or given.shape != shape:
        found = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise InputError(f"Its output must have the shape {expected}, and is {found}.")
