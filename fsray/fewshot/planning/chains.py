"""From an experiment to its nodes, by way of the data sets and fixed weights that it names."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fsray.engine.resources import DeviceKind
from fsray.engine.stage import Node
from fsray.errors import InputError
from fsray.fewshot.data.catalog import MissingDataError
from fsray.fewshot.data.class_names import class_names
from fsray.fewshot.data.dataset import Dataset
from fsray.fewshot.data.decode import Resizing, stored_side
from fsray.fewshot.data.fixed_split import base_classes
from fsray.fewshot.data.sampling import class_sizes
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.dotted import experiment_from
from fsray.fewshot.methods.method import Method, method_of
from fsray.fewshot.methods.prompts import Wording, parse_prompts
from fsray.fewshot.models.architecture import (
    Architecture,
    WeightsFile,
    input_settings,
    starts_from_given_weights,
)
from fsray.fewshot.models.hubs import is_published, published
from fsray.fewshot.models.traits import traits_of
from fsray.fewshot.parts.registry import forget_digests
from fsray.fewshot.planning.combinations import check_combination
from fsray.fewshot.planning.datasets import DataRef, DatasetFinder, Datasets
from fsray.fewshot.planning.head_candidates import head_candidates
from fsray.fewshot.planning.limits import check_limits
from fsray.fewshot.planning.metrics import Derived
from fsray.fewshot.planning.network_checks import check_own_parts
from fsray.fewshot.planning.precision import default_precision
from fsray.fewshot.settings import ALL, Aspect, Experiment
from fsray.fewshot.stages.intake import Images, InitialWeights, PackedFiles, PretrainedWeights
from fsray.fewshot.stages.recipes import Materials, nodes_of
from fsray.host.paths import fingerprint
from fsray.store.keys import checksum
from fsray.store.store import Store
from fsray.study.grid import Grid


@dataclass(frozen=True)
class Chain:
    """An experiment's `evaluate` node, those that measure it or its encoder, and their data."""

    node: Node
    measures: list[Node]
    datasets: Datasets
    materials: Materials
    method: Method


class Inputs:
    """Finds data sets and weights. Missing ones get a stand-in key, so planning needs no data."""

    def __init__(
        self,
        data: Path,
        workspace: Workspace,
        download: bool,
        bring: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.finder, self._download = DatasetFinder(data, workspace, bring), download
        self._workspace = workspace
        self._weights_by_request: dict[Hashable, Node] = {}
        self._of_cells = self._of_trials = Derived()
        self._monitored = ""
        forget_digests()

    @property
    def problems(self) -> list[InputError]:
        return self.finder.problems

    def expect(self, reported: Collection[str], searched: Collection[str]) -> None:
        """Cells get all the user's metrics, and trials only those that score them."""
        self._of_cells, self._of_trials = Derived.of(reported, True), Derived.of(searched, False)

    def completed(self, grid: Grid, store: Store, device: DeviceKind) -> Grid:
        """The grid with each backbone's size and preprocessing as defaults, and a precision."""
        brought = {}
        has_size = any("image_size" in each for each in (grid.given, *grid.links.values()))
        for backbone in map(str, grid.values("backbone")):
            self._fetch_design(backbone)
            brought[backbone] = input_settings(backbone, has_size)
        grid = grid.with_defaults_by("backbone", brought)
        if "precision" in grid.given:
            return grid
        chosen = default_precision(
            grid, device, store, lambda e: self.chain(experiment_from(e)).node
        )
        return replace(grid, fixed=grid.fixed | {"precision": chosen})

    def chain(
        self, experiment: Experiment, is_trial: bool = False, like: Chain | None = None
    ) -> Chain:
        """Builds an experiment's chain, or refuses a combination of settings that has no meaning.

        `like` is the experiment's chain under another seed, whose data need not be found again.
        """
        derived = self._of_trials if is_trial else self._of_cells
        if like and not experiment.has_fixed_split:  # whose images the seed draws
            datasets = like.datasets
            materials = replace(like.materials, weights=self._weights(experiment))
        else:
            check_limits(experiment)
            self._fetch_design(experiment.backbone)
            check_combination(experiment, self.finder.domains(experiment))
            check_own_parts(experiment)
            datasets = self.finder.datasets(experiment, is_trial)
            materials = self._materials(experiment, datasets)
            materials = replace(materials, needed_files=derived.files, monitored=self._monitored)
        target, fewest = datasets.target.dataset, experiment.min_class_size
        if fewest and target and min(class_sizes(target, experiment.pool).values()) >= fewest:
            # It leaves nothing out here, so the results without it hold.
            experiment = experiment.model_copy(update={"min_class_size": 0})
        method = like.method if like and not like.method.reads_seed else method_of(experiment)
        node, measures = nodes_of(experiment, materials, method)
        return Chain(node, measures + derived.nodes(node, experiment), datasets, materials, method)

    def _materials(self, experiment: Experiment, datasets: Datasets) -> Materials:
        target = datasets.target.dataset
        validation, classes = datasets.validation, datasets.validation_classes
        architecture = Architecture.of(experiment)
        of_target = partial(_target_images, experiment.on_target, architecture)
        return Materials(
            architecture=architecture,
            weights=self._weights(experiment),
            sources=[
                _images(experiment, source, packed=experiment.train.stream)
                for source in datasets.sources
            ],
            validation=_images(experiment, validation, "keep") if validation else None,
            validation_classes=_images(experiment, classes) if classes else None,
            target=of_target(datasets.target),
            alphabets=target.alphabets if target else (),
            wording=_wording(experiment, target, architecture),
            class_sizes=tuple(class_sizes(target, experiment.pool).values())
            if target and experiment.ways == ALL
            else (),
            head_candidates=head_candidates(experiment),
            support=of_target(datasets.support) if datasets.support else None,
            held_out=of_target(datasets.held_out) if datasets.held_out else None,
            base_classes=base_classes(target) if target and experiment.classes != ALL else (),
        )

    def _fetch_design(self, backbone: str) -> None:
        file = WeightsFile.named_by(backbone)
        name = file.architecture if file else backbone
        if is_published(name) and not published(name).fetch_design(self._download):
            self._note_missing_weights(name)

    def _note_missing_weights(self, backbone: str) -> None:
        self.problems.append(MissingDataError(f"The weights of {backbone} are yet to download."))

    def _weights(self, experiment: Experiment) -> Node:
        is_given = starts_from_given_weights(experiment)
        name = experiment.backbone, experiment.model, experiment.norm, experiment.of_parts
        request = name, None if is_given else experiment.seed
        if request not in self._weights_by_request:
            self._weights_by_request[request] = Node(
                self._given_weights(experiment)
                if is_given
                else InitialWeights(architecture=Architecture.of(experiment), seed=experiment.seed)
            )
        return self._weights_by_request[request]

    def _given_weights(self, experiment: Experiment) -> PretrainedWeights:
        architecture, within = Architecture.of(experiment), None
        if own := WeightsFile.named_by(experiment.backbone):
            file: Path | None = own.path
            within = own.within
        elif not (file := (hub := published(architecture.backbone)).cached_weights()):
            if self._download:
                file = hub.download_weights()
            else:
                self._note_missing_weights(architecture.backbone)
        content = "missing"
        if file:
            keys = [f"checksum {fingerprint(str(file))}"]
            (content,) = self._workspace.recall(
                "Reading weights", [file], keys, lambda files: list(map(checksum, files))
            )
        return PretrainedWeights(
            architecture=architecture, content=content, within=within, file=file
        )


def _wording(
    experiment: Experiment, target: Dataset | None, architecture: Architecture
) -> Wording | None:
    """The class names for a head that asks for them, with prompts if there is a text tower."""
    network = traits_of(architecture, experiment.backbone)
    head = method_of(experiment).head.step
    if not head.asks_for_names(network):
        return None
    if network.text_tower and architecture.hub and experiment.weights == "scratch":
        raise InputError(
            f"method={experiment.method_name} reads class names, and with weights=scratch the text "
            "tower is random: no training reaches it."
        )
    has_prompts = network.text_tower and not head.sees_text_tower
    prompts = parse_prompts(experiment.prompts) if has_prompts else ()
    if not target:
        return Wording(names=(), prompts=prompts)
    names = class_names(target.classes, experiment.class_names, target.name, target.has_split_file)
    return Wording(names=names, prompts=prompts)


def _target_images(experiment: Experiment, architecture: Architecture, wanted: DataRef) -> Node:
    node, hub = _images(experiment, wanted, experiment.target_aspect), architecture.hub
    if not hub or experiment.preprocessing == "protocol" or experiment.weights == "scratch":
        return node
    own, size = hub.preprocessing, experiment.image_size
    resizing = Resizing(interpolation=own.interpolation, crop=size)
    changes = {"side": own.resized_side(size), "aspect": own.aspect, "resizing": resizing}
    return Node(node.stage.model_copy(update=changes))


def _images(
    experiment: Experiment, wanted: DataRef, aspect: Aspect = "squash", packed: bool = False
) -> Node:
    side, dataset = stored_side(experiment.image_size, experiment.zoom), wanted.dataset
    content = dataset.digest if dataset else f"missing {wanted.stand_in}"
    stage = PackedFiles if packed else Images
    return Node(stage(content=content, side=side, aspect=aspect, dataset=dataset))
