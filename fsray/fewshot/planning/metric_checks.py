"""Refuses a claim or a search on a metric that its cells will not have."""

from collections.abc import Sequence

from fsray.errors import InputError, first_few
from fsray.fewshot.data.all_classes import AllClassesSampler
from fsray.fewshot.data.sampling import EpisodePool
from fsray.fewshot.data.scoring import INFLUENCE, MOST_RECALLED_CLASSES, RECALL
from fsray.fewshot.dotted import flatten
from fsray.fewshot.settings import ALL
from fsray.fewshot.stages.recipes import sampler_of
from fsray.results.cells import ACTIVATIONS
from fsray.study.claims import Claim
from fsray.study.plan import Cell


def check_claimed_metrics(claims: Sequence[Claim], cells: Sequence[Cell]) -> None:
    """A claim of which the grid has only one side is not tested, and so not refused."""
    claims = [claim.checked() for claim in claims if claim.metric != "accuracy"]
    seed = cells[0].experiment.seed
    points = [(e, flatten(e.experiment)) for e in cells if claims and e.experiment.seed == seed]
    for claim in claims:
        arm, versus = (
            [
                cell
                for cell, settings in points
                if side.items() <= settings.items()
                and all(settings.get(key) in values for key, values in claim.where.items())
            ]
            for side in (claim.arm, claim.versus)
        )
        for cell in arm + versus if arm and versus else ():
            check_metric(claim.metric, cell, f"The claim {claim.text!r}")


def check_metric(metric: str, cell: Cell, asker: str) -> None:
    if need := _unmet_need(metric, cell):
        raise InputError(f"{asker} is about {metric}, which needs {need}.")


def _unmet_need(metric: str, cell: Cell) -> str | None:
    experiment, target = cell.experiment, cell.datasets.target.dataset
    if metric == "source_accuracy" and not cell.datasets.validation:
        return "a base training that is validated, as with validation=holdout"
    if metric in ACTIVATIONS.values() and experiment.measure != "activations":
        return "measure=activations"
    if metric.startswith(INFLUENCE):
        return "single episodes"
    if metric.startswith(RECALL) and experiment.ways != ALL:
        return "ways=all"
    if not (metric.startswith(RECALL) and target):
        return None
    sampler = sampler_of(experiment, ())
    assert isinstance(sampler, AllClassesSampler)
    labels = sampler.members(EpisodePool.of(target.labels, target.groups, experiment.pool))
    if len(labels) > MOST_RECALLED_CLASSES:
        return f"at most {MOST_RECALLED_CLASSES} classes, and {target.name} has {len(labels):,}"
    tested = [target.classes[label] for label in labels]
    if metric.removeprefix(RECALL) not in tested:
        return f"one of the classes that are tested in {target.name}: {first_few(tested)}"
    return None
