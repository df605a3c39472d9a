"""Which settings a cell reads: those that its result's key depends on."""

from collections.abc import Mapping
from dataclasses import replace

from fsray.engine.stage import Node
from fsray.errors import InputError
from fsray.fewshot.dotted import experiment_from
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.parts.registry import built_in
from fsray.fewshot.planning.datasets import trains_on_source
from fsray.fewshot.planning.head_candidates import head_candidates
from fsray.fewshot.settings import Experiment
from fsray.fewshot.stages.intake import Images, InitialWeights
from fsray.fewshot.stages.recipes import Materials, nodes_of
from fsray.settings import Value

_GROUPS = ("augment", "train", "head", "episodic")
_GENERAL = ("transductive", "feature_length")
_OF_INPUTS = ("train.stream",)


def unread(settings: Mapping[str, Value], changes: Mapping[str, Value]) -> set[str]:
    """The keys of `changes` that would leave the result of a cell with `settings` as it is.

    The data and the network are stand-ins here, so what bears on those counts as read.
    """
    is_idle = "index_split" in changes and not _splits_by_index(settings, changes["index_split"])
    of_steps = {key: value for key, value in changes.items() if _is_of_steps(key)}
    return {*["index_split"] * is_idle, *_unread_by_steps(settings, of_steps)}


def _splits_by_index(settings: Mapping[str, Value], other: Value) -> bool:
    """Whether either value of `index_split` names one of the cell's data sets."""
    data = "+".join(str(settings[key]) for key in ("source", "target", "validation"))
    named = f"{settings['index_split']}+{other}".split("+")
    return any(f"+{name}+" in f"+{data}+" for name in named if name != "none")


def _unread_by_steps(settings: Mapping[str, Value], changes: Mapping[str, Value]) -> set[str]:
    if not changes or (own := _result_key(settings)) is None:
        return set()
    if _result_key({**settings, **changes}) == own:
        return set(changes)
    return {key for key, value in changes.items() if _result_key({**settings, key: value}) == own}


def _is_of_steps(key: str) -> bool:
    group, dot, _ = key.partition(".")
    part = built_in().get(group)
    is_steps = group in _GROUPS or (part and part.kind not in ("backbone", "norm", "dataset"))
    return key in _GENERAL or bool(dot and is_steps and key not in _OF_INPUTS)


def _result_key(settings: Mapping[str, Value]) -> str | None:
    architecture = Architecture.of(Experiment())
    images = Node(Images(content="any", side=8, aspect="squash", dataset=None))
    weights = Node(InitialWeights(architecture=architecture, seed=0))
    try:
        experiment = experiment_from(settings)
        sources = [images] * trains_on_source(experiment)
        materials = Materials(architecture, weights, sources, None, None, images, ())
        materials = replace(materials, head_candidates=head_candidates(experiment))
        return nodes_of(experiment, materials)[0].key
    except (InputError, ValueError):  # planning says what is wrong with it
        return None
