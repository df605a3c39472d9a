"""A step of each costly method as one writes it in stock PyTorch, on images that are in place."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.feature_wise import transformed_layers
from fsray.fewshot.settings import Experiment

Step = Callable[[], None]
_CLASSES, _PROJECTION, _INNER_STEPS, _TASKS = 64, 128, 5, 4


class Stock:
    """fsray's network and sizes, in torch's default layout and with its default optimisers."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        self.experiment, self.device = experiment, device
        self.network = Architecture.of(experiment).build().to(device)
        self.d = self.features(self.images(2)).shape[1]
        self.ways, self.shots = int(experiment.ways), int(experiment.shots)

    def images(self, count: int) -> Tensor:
        size = self.experiment.image_size
        return torch.rand(count, 3, size, size, device=self.device)

    def features(self, images: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
        is_rounded = self.experiment.precision == "bf16"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=is_rounded):
            found: Tensor = functional_call(self.network, weights or {}, images)
        return found.float()

    def classes(self, each: int) -> Tensor:
        return torch.arange(self.ways, device=self.device).repeat_interleave(each)

    def linear(self, outputs: int) -> nn.Linear:
        return nn.Linear(self.d, outputs, device=self.device)

    def base_training(self) -> Step:
        layer, images = self.linear(_CLASSES), self.images(self.experiment.train.batch_size)
        labels = torch.randint(_CLASSES, [len(images)], device=self.device)
        optimiser = torch.optim.Adam([*self.network.parameters(), *layer.parameters()])
        return _descending(optimiser, lambda: F.cross_entropy(layer(self.features(images)), labels))

    def fine_affine(self) -> Step:
        layer, images = self.linear(self.ways), self.images(self.experiment.head.batch_size)
        labels = torch.randint(self.ways, [len(images)], device=self.device)
        self.network.eval().requires_grad_(False)
        norms = nn.ModuleList(e for e in self.network.modules() if isinstance(e, nn.BatchNorm2d))
        learned = [*norms.requires_grad_().parameters(), *layer.parameters()]
        optimiser = torch.optim.SGD(learned, 1e-3)
        return _descending(optimiser, lambda: F.cross_entropy(layer(self.features(images)), labels))

    def startup(self) -> Step:
        count, layer = self.experiment.train.batch_size, self.linear(_CLASSES)
        projector = nn.Sequential(self.linear(self.d), nn.ReLU(), self.linear(_PROJECTION))
        batches = [self.images(count) for _ in range(3)]
        soft = torch.rand(3 * count, _CLASSES, device=self.device).softmax(dim=1)
        partners = torch.arange(2 * count, device=self.device).roll(count)
        model = nn.ModuleList([self.network, layer, projector])

        def loss() -> Tensor:
            features = torch.cat([self.features(each) for each in batches])
            views = F.normalize(projector(features[count:]))
            alike = (views @ views.T).fill_diagonal_(-1e4)
            return F.cross_entropy(layer(features), soft) + F.cross_entropy(alike, partners)

        return _descending(torch.optim.SGD(model.parameters(), 1e-3, 0.9), loss)

    def maml(self) -> Step:
        layer = self.linear(self.ways)
        labels, asked = self.classes(self.shots), self.classes(self.experiment.episodic.queries)
        support, query = self.images(len(labels)), self.images(len(asked))
        names = [name for name, _ in self.network.named_parameters()]
        start = [*self.network.parameters(), layer.weight, layer.bias]
        optimiser = torch.optim.Adam(start)

        def loss(weights: list[Tensor], images: Tensor, truth: Tensor) -> Tensor:
            features = self.features(images, dict(zip(names, weights, strict=False)))
            return F.cross_entropy(F.linear(features, weights[-2], weights[-1]), truth)

        def step() -> None:
            optimiser.zero_grad()
            for _ in range(_TASKS):
                weights: list[Tensor] = list(start)
                for _ in range(_INNER_STEPS):
                    weights = _stepped(weights, loss(weights, support, labels))[1]
                loss(weights, query, asked).backward()
            optimiser.step()

        return step

    def lft(self) -> Step:
        """Around ProtoNet."""
        asked, count = self.classes(self.experiment.episodic.queries), self.ways * self.shots
        images, weights = self.images(count + len(asked)), dict(self.network.named_parameters())
        theta = {
            layer: torch.full((2, layer.num_features, 1, 1), 0.3, device=self.device)
            for layer in transformed_layers(self.network).values()
        }

        def transform(layer: nn.Module, _: object, maps: Tensor) -> Tensor:
            if not layer.training:
                return maps
            scale, shift = torch.randn_like(theta[layer]) * F.softplus(theta[layer], 100)  # type: ignore[index]
            return torch.addcmul(shift, maps, 1 + scale)

        def loss(own: list[Tensor]) -> Tensor:
            features = self.features(images, dict(zip(weights, own, strict=True)))
            means = features[:count].unflatten(0, (self.ways, -1)).mean(dim=1)
            return F.cross_entropy(-(features[count:, None] - means).square().sum(dim=2), asked)

        for layer, each in theta.items():
            layer.register_forward_hook(transform)
            each.requires_grad_()
        start: list[Tensor] = list(weights.values())
        optimiser = torch.optim.Adam([*start, *theta.values()])

        def step() -> None:
            optimiser.zero_grad()
            self.network.train()
            gradients, stepped = _stepped(start, loss(start))
            self.network.eval()
            loss(stepped).backward(inputs=list(theta.values()))
            for weight, gradient in zip(start, gradients, strict=True):
                weight.grad = gradient.detach()
            optimiser.step()

        return step


def _stepped(weights: list[Tensor], loss: Tensor) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    slopes = torch.autograd.grad(loss, weights, create_graph=True)
    return slopes, [each - 1e-3 * slope for each, slope in zip(weights, slopes, strict=True)]


def _descending(optimiser: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> Step:
    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step
