"""Combinations of settings that have no meaning, each with the reason."""

from collections.abc import Iterator, Sequence

from fsray.config.settings import NORMS, VARIABLE, Experiment
from fsray.errors import InputError
from fsray.models.architecture import Architecture, has_fixed_weights, starts_from_given_weights
from fsray.stages.designs import training_ways
from fsray.stages.recipes import METHODS, linear_head, method_of


def check_combination(experiment: Experiment, domains: Sequence[str]) -> None:
    """`domains` are the names of the sources that it trains on."""
    for objections in (_to_the_episodes, _to_the_training, _to_the_domains, _to_the_target):
        for reason in objections(experiment, domains):
            raise InputError(reason)


def _to_the_episodes(experiment: Experiment, _: Sequence[str]) -> Iterator[str]:
    method, name = method_of(experiment), f"method={experiment.method}"
    if (experiment.ways == VARIABLE) != (experiment.shots == VARIABLE):
        yield "Meta-Dataset's sampler draws ways and shots together: set both to variable."
    if experiment.classifier == "adam" and method.evaluate is not linear_head:
        yield f"classifier=adam is a head on frozen features, and {name} brings its own."
    if experiment.ways == VARIABLE and experiment.classifier != "adam":
        frozen = [each for each in METHODS if METHODS[each].evaluate is linear_head]
        yield (
            "Episodes of variable size need classifier=adam, with one of the methods "
            f"{', '.join(frozen)}."
        )
    fixed_ways = method.design and "ways" in method.design.model_fields
    if fixed_ways and training_ways(experiment) != experiment.ways:
        yield (
            f"{name} has an output for each way, so one trained for {training_ways(experiment)} "
            f"ways cannot be tested on {experiment.ways}."
        )


def _to_the_training(experiment: Experiment, domains: Sequence[str]) -> Iterator[str]:
    method, name = method_of(experiment), f"method={experiment.method}"
    if starts_from_given_weights(experiment) and experiment.norm != "bn":
        if not domains:
            yield (
                f"norm={experiment.norm} needs base training, but {experiment.backbone} comes "
                "with its γ and β already learned. Add --set norm=bn, or --set weights=scratch."
            )
        if experiment.norm not in NORMS:
            yield (
                f"norm={experiment.norm} has no place for the batch norms' weights of "
                f"{experiment.backbone}. Add --set weights=scratch."
            )
    own_norm = Architecture.of(experiment).own_norm
    if domains and own_norm and own_norm.name != experiment.norm:
        yield (
            f"{experiment.backbone} has the norm {own_norm.name!r}, so it cannot be trained on as "
            f"norm={experiment.norm}. Use weights=fixed, or weights=scratch."
        )
    if has_fixed_weights(experiment) and method.design:
        yield (
            f"{name} trains its encoder on episodes, and {experiment.backbone} has fixed weights. "
            "Add --set weights=tuned, or --set weights=scratch."
        )
    if experiment.method == "startup" and not domains:
        yield (
            "method=startup needs a teacher trained on a source, whose classes the student "
            "learns too. It cannot go with source=none or fixed weights."
        )
    if experiment.feature_wise != "none":
        perturbed = f"feature_wise={experiment.feature_wise} perturbs the episodic training"
        if not method.design or method.design.reads == "images":
            yield f"{perturbed} of a metric-based method, and {name} is not one."
        if not domains:
            yield f"{perturbed}, and source=none has none."
    if experiment.measure != "none" and experiment.method == "maml":
        yield f"measure={experiment.measure} needs running statistics, which MAML does not keep."


def _to_the_domains(experiment: Experiment, domains: Sequence[str]) -> Iterator[str]:
    source = f"source={experiment.source}"
    if len(set(domains)) < len(domains) or not all(domains):
        yield f"{source} must name each of its domains once, joined by +."
    if len(domains) > 1 and not method_of(experiment).design:
        yield f"{source} has several domains, and method={experiment.method} trains on one."
    if experiment.feature_wise == "lft" and len(domains) < 2:
        yield (
            f"LFT plays one seen domain against another, and {source} has one. Join two or more "
            "with +, as in source=a+b."
        )


def _to_the_target(experiment: Experiment, domains: Sequence[str]) -> Iterator[str]:
    name = f"method={experiment.method}"
    if len(domains) > 1 and experiment.target in domains:
        yield (
            f"The target {experiment.target} is among the seen domains of "
            f"source={experiment.source}, so it is not unseen."
        )
    if method_of(experiment).adapt and experiment.pool != "labelled80":
        yield (
            f"{name} adapts to the unlabelled 20% of the target, and "
            f"pool={experiment.pool} would test on those images. Use pool=labelled80."
        )
    if experiment.novel_classes and not domains:
        yield "novel_classes=true leaves out the source's classes, and no source is trained on."
    if experiment.on_target.image_size != experiment.image_size:
        if experiment.method == "startup" or method_of(experiment).design:
            yield f"{name} needs source and target at one size: leave out target_size."
        if experiment.measure == "domains":
            yield "measure=domains needs source and target at one size: leave out target_size."
