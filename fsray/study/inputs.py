"""The data sets and fixed weights that a study names, each looked up once."""

from pathlib import Path

from fsray.config.errors import InputError
from fsray.config.settings import NO_SOURCE, Experiment
from fsray.data.bank import stored_side
from fsray.data.catalog import MissingDataError, open_dataset
from fsray.data.dataset import Dataset
from fsray.data.sampling import class_sizes
from fsray.models import pretrained
from fsray.models.encoder import Architecture
from fsray.stages import recipes
from fsray.stages.inputs import Images, InitialWeights, PretrainedWeights
from fsray.stages.stage import Task
from fsray.store.keys import checksum


class Inputs:
    """What is missing gets a stand-in key, so a study can be planned before it has data."""

    def __init__(self, data: Path, cache: Path | None, download: bool) -> None:
        self._data, self._cache, self._download = data, cache, download
        self._datasets: dict[tuple[str, str | None], Dataset | None] = {}
        self._weights: dict[str, Task] = {}
        self.problems: list[InputError] = []

    def source(self, experiment: Experiment) -> Dataset | None:
        """The training classes, or every class where there is no class split."""
        if not trains_on_source(experiment):
            return None
        whole = self._dataset(experiment.source)
        return self._dataset(experiment.source, "train") if whole and whole.splits else whole

    def target(self, experiment: Experiment) -> Dataset | None:
        return self._dataset(
            experiment.target, "test" if experiment.pool == "test_classes" else None
        )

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

    def _dataset(self, name: str, split: str | None = None) -> Dataset | None:
        if (name, split) not in self._datasets:
            try:
                self._datasets[name, split] = self._open(name, split)
            except InputError as error:
                self._datasets[name, split] = None
                self.problems.append(error)
        return self._datasets[name, split]

    def _open(self, name: str, split: str | None) -> Dataset | None:
        if split is None:
            return open_dataset(name, self._data, self._cache)
        whole = self._dataset(name)
        if whole and not whole.splits.get(split):
            raise InputError(
                f"{name} has no {split} classes: list them in splits/{split}.txt under "
                f"{whole.location}, one class folder a line."
            )
        return whole.split(split) if whole else None


def trains_on_source(experiment: Experiment) -> bool:
    return experiment.source != NO_SOURCE and not pretrained.is_pretrained(experiment.backbone)


def _images(experiment: Experiment, dataset: Dataset | None, stand_in: str) -> Task:
    side = stored_side(experiment.image_size, experiment.zoom)
    content = dataset.digest if dataset else f"missing {stand_in}"
    return Task(Images(content=content, side=side, dataset=dataset))
