"""The data sets and fixed weights that a study names, each looked up once."""

from dataclasses import dataclass, replace
from pathlib import Path

from fsray.config.errors import InputError
from fsray.config.settings import NO_SOURCE, Experiment
from fsray.data.catalog import MissingDataError, open_dataset
from fsray.data.dataset import Dataset
from fsray.data.decode import stored_side
from fsray.data.health import without_unreadable
from fsray.data.known import KNOWN
from fsray.data.sampling import class_sizes
from fsray.data.workspace import Workspace
from fsray.models import pretrained
from fsray.models.encoder import Architecture
from fsray.stages import recipes
from fsray.stages.inputs import Images, InitialWeights, PretrainedWeights
from fsray.stages.stage import Task
from fsray.store.keys import checksum


@dataclass(frozen=True)
class _Request:
    name: str
    skip_unreadable: bool
    index_split: bool
    split: str | None = None

    @classmethod
    def of(cls, name: str, experiment: Experiment) -> "_Request":
        return cls(name, experiment.skip_unreadable, name in experiment.index_split.split("+"))


class Inputs:
    """What is missing gets a stand-in key, so a study can be planned before it has data."""

    def __init__(self, data: Path, workspace: Workspace, download: bool) -> None:
        self._data, self._workspace, self._download = data, workspace, download
        self._datasets: dict[_Request, Dataset | None] = {}
        self._weights: dict[str, Task] = {}
        self.problems: list[InputError] = []

    def source(self, experiment: Experiment) -> Dataset | None:
        """The training classes, or every class where there is no class split."""
        if not trains_on_source(experiment):
            return None
        request = _Request.of(experiment.source, experiment)
        whole = self._dataset(request)
        if whole and (whole.splits or whole.split_is_due):
            return self._dataset(replace(request, split="train"))
        return whole

    def target(self, experiment: Experiment) -> Dataset | None:
        split = "test" if experiment.pool == "test_classes" else None
        return self._dataset(replace(_Request.of(experiment.target, experiment), split=split))

    def task(self, experiment: Experiment) -> Task:
        """The `evaluate` task of an experiment, with all that it depends on."""
        method = recipes.method_of(experiment)
        encoder = self._encoder(experiment)
        target = self.target(experiment)
        if (
            target
            and min(class_sizes(target, experiment.pool).values()) >= experiment.min_class_size
        ):
            # It leaves nothing out here, so the results without it hold.
            experiment = experiment.model_copy(update={"min_class_size": 0})
        stand_in = f"{experiment.target} {experiment.pool == 'test_classes'}"
        return method.task(experiment, encoder, _images(experiment, target, stand_in))

    def _encoder(self, experiment: Experiment) -> Task:
        if trains_on_source(experiment):
            source = _images(experiment, self.source(experiment), experiment.source)
            return recipes.pretrain(experiment, source)
        architecture = Architecture.of(experiment)
        if not pretrained.is_pretrained(architecture.backbone):
            return Task(InitialWeights(architecture=architecture, seed=experiment.seed))
        if architecture.backbone not in self._weights:
            self._weights[architecture.backbone] = self._published_weights(architecture)
        return self._weights[architecture.backbone]

    def _published_weights(self, architecture: Architecture) -> Task:
        backbone = architecture.backbone
        file = pretrained.cached_weights(backbone)
        if file is None and self._download:
            file = pretrained.download_weights(backbone)
        if file is None:
            self.problems.append(
                MissingDataError(f"The weights of {backbone} are yet to download.")
            )
        content = checksum(file) if file else "missing"
        return Task(PretrainedWeights(architecture=architecture, content=content, file=file))

    def _dataset(self, request: _Request) -> Dataset | None:
        if request not in self._datasets:
            try:
                self._datasets[request] = self._open(request)
            except InputError as error:
                self._datasets[request] = None
                self.problems.append(error)
        return self._datasets[request]

    def _open(self, request: _Request) -> Dataset | None:
        name, split = request.name, request.split
        if split is None:
            dataset = open_dataset(name, self._data, self._workspace, request.index_split)
            return (
                without_unreadable(dataset, self._workspace) if request.skip_unreadable else dataset
            )
        whole = self._dataset(replace(request, split=None))
        if whole is None:
            return None
        if whole.splits.get(split) and (part := whole.split(split)).items:
            return part
        advice = (
            f"List them in splits/{split}.txt beside its images, one class a line, or let the "
            f"index rule stand in with --set index_split={name}."
        )
        if not whole.splits and name in KNOWN and KNOWN[name].split:
            raise MissingDataError(
                f"{name} has no class split to take its {split} classes from. `fsray data get "
                f"{name}` or --download fetches the published one. Otherwise: {advice}"
            )
        raise InputError(f"{name} has no {split} classes. {advice}")


def trains_on_source(experiment: Experiment) -> bool:
    return experiment.source != NO_SOURCE and not pretrained.is_pretrained(experiment.backbone)


def _images(experiment: Experiment, dataset: Dataset | None, stand_in: str) -> Task:
    side = stored_side(experiment.image_size, experiment.zoom)
    content = dataset.digest if dataset else f"missing {stand_in}"
    return Task(Images(content=content, side=side, dataset=dataset))
