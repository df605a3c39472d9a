"""From an experiment's settings to those of its episodic method."""

from fsray.config.settings import Experiment
from fsray.data.sampling import EpisodeSampler
from fsray.methods.episodic import Noise, Routine
from fsray.methods.learners.learner import Design
from fsray.models.feature_wise import BLOCKS

_FT_STAR = (1.0,) * BLOCKS


def training_ways(experiment: Experiment) -> int:
    return int(experiment.ways if experiment.episodic.ways == "same" else experiment.episodic.ways)


def starts_pretrained(experiment: Experiment, design: type[Design]) -> bool:
    start = experiment.episodic.start
    return design.warm_start if start == "auto" else start == "pretrained"


def routine_of(experiment: Experiment) -> Routine:
    episodic, shots = experiment.episodic, int(experiment.shots)
    sampler = EpisodeSampler(
        ways=training_ways(experiment),
        shots=shots,
        queries=episodic.queries,
        episodes=experiment.maml.tasks if experiment.method == "maml" else 1,
        min_class_size=shots + episodic.queries,
        seed=experiment.seed,
    )
    return Routine(sampler=sampler, steps=episodic.steps, lr=episodic.lr)


def noise_of(experiment: Experiment) -> Noise | None:
    """A fixed θ of 0 throughout is no transformation, rather than softplus(0) of one."""
    if experiment.feature_wise == "none":
        return None
    if experiment.feature_wise == "ft_star":
        return Noise(gamma=_FT_STAR, beta=_FT_STAR, lft=None)

    def by_block(name: str) -> tuple[float, ...]:
        own = (getattr(experiment.ft, f"{name}_{block + 1}") for block in range(BLOCKS))
        return tuple(getattr(experiment.ft, name) if each == "same" else each for each in own)

    lft = experiment.lft if experiment.feature_wise == "lft" else None
    gamma, beta = by_block("gamma"), by_block("beta")
    return Noise(gamma=gamma, beta=beta, lft=lft) if lft or any(gamma + beta) else None
