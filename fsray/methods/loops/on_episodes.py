"""Training a learner on episodes of one or several seen domains."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fsray.config.settings import Experiment, Pool, Settings, added
from fsray.data.augment import Augmenter
from fsray.data.bank import ImageBank
from fsray.data.dataset import Indices
from fsray.data.sampling import EpisodePool, Episodes, EpisodeSampler
from fsray.errors import StageError
from fsray.host.device import upload
from fsray.methods.episodic.auxiliary import AuxiliaryLoss, auxiliary_weight
from fsray.methods.episodic.lft import Lft, Noise, look_ahead
from fsray.methods.features import Charge, extract_features
from fsray.methods.loops.own_state import OwnState
from fsray.methods.loops.predicting import LookUp
from fsray.methods.loops.trainer import (
    Steps,
    Trainer,
    fused_adam,
    one_number,
    percent_correct,
    stack_steps,
)
from fsray.methods.steps.learner import Classify, EpisodeModel, Learner, class_labels
from fsray.methods.steps.wrapper import TrainingEpisode, Wrapper
from fsray.models.feature_wise import FeatureWise
from fsray.models.weights import learned_parameters
from fsray.streams import seeding_globals, stream

_WRAPPER = "wrapper"


class Routine(Settings):
    """The episodes of one epoch, and Adam's rate."""

    sampler: EpisodeSampler  # of the episodes behind one update
    steps: int
    lr: float
    auxiliary: bool = added(False)

    @classmethod
    def of(cls, experiment: Experiment, design: Learner) -> Self:
        episodic, shots = experiment.episodic, int(experiment.shots)
        sampler = EpisodeSampler(
            ways=int(experiment.ways if episodic.ways == "same" else episodic.ways),
            shots=shots,
            queries=episodic.queries,
            episodes=design.episodes_per_update,
            min_class_size=shots + episodic.queries,
            seed=experiment.seed,
        )
        auxiliary = episodic.has_auxiliary_loss(experiment.feature_wise)
        return cls(sampler=sampler, steps=episodic.steps, lr=episodic.lr, auxiliary=auxiliary)


@dataclass(frozen=True)
class Domain:
    bank: ImageBank
    pool: EpisodePool

    @classmethod
    def of(cls, bank: ImageBank, pool: Pool = "all") -> Self:
        return cls(bank, EpisodePool.of(bank.labels, bank.groups, pool))


class EpisodicTrainer(Trainer):
    """Arms with one seed meet the same episodes and views, whatever their transformation."""

    def __init__(
        self,
        design: Learner,
        learner: EpisodeModel,
        domains: Sequence[Domain],
        augment: Augmenter,
        routine: Routine,
        noise: Noise | None,
        epochs: int = 1,
        wrapper: Wrapper | None = None,
    ) -> None:
        self.epochs, self.wrapper = epochs, wrapper
        self.learner, self.domains, self.augment, self.routine = learner, domains, augment, routine
        self.seed, self.lft = routine.sampler.seed, noise and noise.lft
        self.model = nn.ModuleDict({"learner": learner})
        self.weights = list(learned_parameters(learner).values())
        self.optimiser: torch.optim.Adam = fused_adam(self.weights, routine.lr)
        self.design, self.rate = design, f"episodic.lr={routine.lr:g}"
        self.own_state = OwnState(design, learner, domains[0].bank.device)
        if self.own_state.learned():
            raise StageError("A learner's parameters belong in the module that head() gives.")
        self.feature_wise = None
        if noise:
            self.feature_wise = FeatureWise(learner.encoder, noise.gamma, noise.beta)
            self.model["noise"] = self.feature_wise.to(self.weights[0])
            self.theta = list(self.feature_wise.requires_grad_(bool(noise.lft)).parameters())
        if self.lft:
            rates = self.lft.model_dump(include={"lr", "weight_decay"})
            self.optimiser.add_param_group({"params": self.theta, **rates})
        self.auxiliary = None
        if routine.auxiliary:
            self.auxiliary = AuxiliaryLoss(learner.encoder, domains[0].bank, augment, self.seed)
            self.model["auxiliary"] = classifier = self.auxiliary.classifier
            self.optimiser.add_param_group({"params": list(classifier.parameters())})
        self._wrapper_state, self._wrapper_weights = None, list[Tensor]()
        if wrapper:
            counts = [int(each.bank.labels.max()) + 1 for each in domains]
            self._first_classes = np.cumsum([0, *counts])
            with seeding_globals(stream(self.seed, "wrapper setup")):
                features = learner.eval().encoder.feature_size(augment.size)
                wrapper.setup(learner, features, sum(counts))
            self._wrapper_state = OwnState(wrapper, learner, domains[0].bank.device)
            self._wrapper_weights = self._wrapper_state.learned()
        if self._wrapper_weights:
            self.optimiser.add_param_group({"params": self._wrapper_weights})

    def state(self) -> dict[str, Tensor]:
        own = {_WRAPPER: self._wrapper_state.pack()} if self._wrapper_state else {}
        return super().state() | own

    def restore(self, state: dict[str, Tensor]) -> None:
        super().restore(state)
        if self._wrapper_state:
            self._wrapper_state.unpack(state[_WRAPPER])

    def run_epoch(self, epoch: int) -> Steps:
        count, first = self.routine.steps, epoch * self.routine.steps
        shares = np.arange(first, first + count) % len(self.domains)
        order = stream(self.seed, "domain order", epoch).permutation(shares)
        for each in filter(None, (self.design, self.wrapper)):
            each.epoch, each.progress = epoch, epoch / self.epochs
        steps = stack_steps(
            [self.step(domain, number) for number, domain in enumerate(order.tolist(), first)]
        )
        self.learner.eval()
        if self.feature_wise and self.lft:
            gamma, beta = torch.cat(self.feature_wise.deviations(), dim=1).detach()
            steps |= {"theta_gamma": gamma, "theta_beta": beta}
        return steps

    def step(self, domain: int, number: int) -> Steps:
        """One update. The losses of its episodes are summed."""
        self.optimiser.zero_grad()
        outcomes: list[Steps] = []
        if self.auxiliary:
            loss = self.auxiliary.at(number)
            # At once, since the episode moves the running statistics that this gradient needs.
            (auxiliary_weight(number // self.routine.steps, self.epochs) * loss).backward()
            outcomes.append({"auxiliary_loss": loss})
        for place, (support, query) in enumerate(self._episodes(domain, "training", number)):
            self.learner.train()
            if self.wrapper:
                classes = self._classes(domain, number)[place]
                loss, logits = self._wrapped(self.wrapper, number, support, query, classes)
            else:
                loss, logits = self._score(number, support, query)
            outcome = {"train_loss": loss.detach(), "train_accuracy": _accuracy(logits)}
            if self.lft:
                if self._wrapper_weights:
                    loss.backward(inputs=self._wrapper_weights, retain_graph=True)
                outcome["unseen_loss"] = self._look_ahead(loss, self.lft, domain, number)
            else:
                loss.backward()
            outcomes.append(outcome)
        self.optimiser.step()
        return {name: values.mean() for name, values in stack_steps(outcomes).items()}

    def _score(self, number: int, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """In training mode, under the step's one draw of the transformation."""
        noise = self.feature_wise if self.learner.training else None
        random = partial(stream, self.seed, "noise", number)
        with noise.applied(self.learner.encoder, random()) if noise else nullcontext():
            return loss_and_logits(self.design, self.learner, support, query)

    def _wrapped(
        self, wrapper: Wrapper, number: int, support: Tensor, query: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Its loss, and the first logits that it asks for in training mode."""
        noted: list[Tensor] = []

        def noting(support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
            loss, logits = self._score(number, support, query)
            noted.extend([logits] * self.learner.training)
            return loss, logits

        loss = wrapper.loss(TrainingEpisode.of(self.learner, support, query, classes, noting))
        if not noted:
            raise StageError("Its loss must call episode.score with the model in training mode.")
        return one_number(loss, "loss"), noted[0]

    def _classes(self, index: int, number: int) -> Tensor:
        """[episodes, images], among those of all the domains."""
        bank = self.domains[index].bank
        positions = self._positions(index, "training", number)
        return upload(bank.labels[positions] + self._first_classes[index], bank.device)

    def _positions(self, index: int, purpose: str, number: int) -> Indices:
        pool = self.domains[index].pool
        episodes = self.routine.sampler.draw(pool, f"{purpose} episodes", number)
        return np.hstack([episodes.support, episodes.query])

    def _look_ahead(self, seen_loss: Tensor, lft: Lft, seen: int, number: int) -> Tensor:
        """The weights get the pseudo-seen gradient, and θ that of another domain's loss."""
        others = [domain for domain in range(len(self.domains)) if domain != seen]
        unseen = others[stream(self.seed, "pseudo-unseen domain", number).randint(len(others))]
        gradients, stepped = look_ahead(self.learner, seen_loss, lft.inner_lr)
        self.learner.eval()
        loss, _ = score(self.design, stepped, *self._episodes(unseen, "pseudo-unseen", number)[0])
        gradients += torch.autograd.grad(loss, self.theta)
        for parameter, gradient in zip(self.weights + self.theta, gradients, strict=True):
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
            else:
                parameter.grad += gradient
        return loss.detach()

    def _episodes(self, index: int, purpose: str, number: int) -> list[tuple[Tensor, Tensor]]:
        domain, views = self.domains[index], stream(self.seed, f"{purpose} views", number)
        ways, shots = self.routine.sampler.ways, self.routine.sampler.shots
        batches = [
            self.augment(domain.bank, positions, views)
            for positions in self._positions(index, purpose, number)
        ]
        count = ways * shots
        return [(each[:count].unflatten(0, (ways, shots)), each[count:]) for each in batches]


def score(
    design: Learner, classify: Classify, support: Tensor, query: Tensor
) -> tuple[Tensor, Tensor]:
    """The learner's loss, and its accuracy."""
    loss, logits = loss_and_logits(design, classify, support, query)
    return loss, _accuracy(logits)


def _accuracy(logits: Tensor) -> Tensor:
    return percent_correct(logits, class_labels(logits.shape[1], len(logits), logits.device))


def loss_and_logits(
    design: Learner, classify: Classify, support: Tensor, query: Tensor
) -> tuple[Tensor, Tensor]:
    """The learner's loss, and the first logits that it asks for."""
    labels, noted = class_labels(len(support), len(query), query.device), []

    def noting(*images: Tensor) -> Tensor:
        noted.append(classify(*images))
        return noted[-1]

    loss = one_number(design.loss(noting, support, query, labels), "loss")
    logits = next((each for each in noted if each.shape == (len(query), len(support))), None)
    if logits is None:
        raise StageError(
            f"Its loss must come from logits of shape [queries, ways], here "
            f"{[len(query), len(support)]}, and has {[list(each.shape) for each in noted]}."
        )
    return loss, logits


def episode_logits(classify: nn.Module, look_up: LookUp, episodes: Episodes) -> Tensor:
    """[episodes, queries, ways]. `look_up` gives what `classify` reads, for pool positions."""
    with torch.no_grad():
        return torch.stack(
            [
                classify(look_up(support).unflatten(0, (episodes.ways, -1)), look_up(query))
                for support, query in zip(episodes.support, episodes.query, strict=True)
            ]
        )


def prepare(
    learner: EpisodeModel,
    domain: Domain,
    episodes: Episodes,
    size: int,
    charge: Charge = nullcontext,
) -> tuple[nn.Module, LookUp]:
    """What classifies these episodes, and what it reads. A frozen encoder sees each image once."""
    bank, pool = domain.bank, domain.pool.indices
    if learner.eval().reads == "images":
        return learner, lambda positions: bank.centre_crops(pool[positions], size)
    used = np.union1d(episodes.support, episodes.query)
    maps = learner.reads == "maps"
    encoded = extract_features(learner.encoder, bank, pool[used], size, maps, charge)

    def look_up(positions: Indices) -> Tensor:
        return encoded[upload(used.searchsorted(positions), bank.device)]

    return learner.head, look_up


def validate(
    learner: EpisodeModel, domain: Domain, sampler: EpisodeSampler, size: int, epoch: int
) -> float:
    """The mean accuracy over fresh episodes, or NaN if a logit is not finite."""
    episodes = sampler.draw(domain.pool, "validation episodes", epoch)
    logits = episode_logits(*prepare(learner, domain, episodes, size), episodes)
    if not logits.isfinite().all():
        return float("nan")
    return float(episodes.accuracies(logits.argmax(dim=2).cpu().numpy()).mean())
