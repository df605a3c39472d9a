"""A planned few-shot cell, and the metrics that it can have."""

from dataclasses import dataclass

from fsray.engine.stage import Node
from fsray.errors import InputError, first_few
from fsray.fewshot.data.all_classes import AllClassesSampler
from fsray.fewshot.data.sampling import EpisodePool
from fsray.fewshot.data.scoring import INFLUENCE, MOST_RECALLED_CLASSES, OF_HALVES, RECALL
from fsray.fewshot.models.architecture import has_fixed_weights
from fsray.fewshot.planning.datasets import Datasets
from fsray.fewshot.results.metric_names import ACTIVATIONS, is_score
from fsray.fewshot.settings import ALL, Experiment, Train
from fsray.fewshot.stages import monitor
from fsray.fewshot.stages.evaluate import Evaluation
from fsray.fewshot.stages.pretrain import Pretrain
from fsray.fewshot.stages.recipes import Materials, sampler_of
from fsray.fewshot.stages.train_episodes import EpisodicTraining
from fsray.settings import Value
from fsray.study.grid import Grid
from fsray.study.metrics import Metric
from fsray.study.plan import Cell, CurveSource, Plan


@dataclass(frozen=True)
class FewShotCell(Cell):
    experiment: Experiment
    datasets: Datasets
    materials: Materials

    def check_metric(self, name: str, asker: str) -> None:
        if need := _unmet_need(name, self):
            raise InputError(f"{asker} is about {name}, which needs {need}.")

    def gains_from_seeds(self, metric: str) -> bool:
        experiment = self.experiment
        return experiment.has_fixed_split or not (
            is_score(metric) and has_fixed_weights(experiment)
        )

    def reads(self) -> list[str]:
        from fsray.fewshot.planning.outlining import names_read

        return names_read(self)

    def identity_of(self, node: Node, grid: Grid) -> dict[str, Value]:
        from fsray.fewshot.planning.outlining import identity

        model = ["backbone", "norm"] if len(grid.values("backbone")) > 1 else ["norm"]
        return identity(node, grid.fixed | grid.own_settings(self.axes), model)

    def curve_of(self, metric: Metric, kind: str) -> CurveSource | None:
        """The accuracy curve of its stage of that kind. No other metric has a curve."""
        for node in self.node.lineage.values() if str(metric) == "accuracy" else ():
            match node.stage:
                case Evaluation(is_monitored=True) if kind == "evaluate":
                    return CurveSource(node.key, monitor.CURVE, monitor.MOST_STEPS)
                case Pretrain(train=Train(epochs=epochs)) | EpisodicTraining(epochs=epochs) if (
                    kind == node.stage.kind
                ):
                    if "validation" in node.parents:
                        return CurveSource(node.key, "val_accuracy", epochs)
                    if monitor.ROLE in node.parents:
                        return CurveSource(node.key, monitor.CURVE, min(epochs, monitor.MOST_STEPS))
        return None


def few_shot(cell: Cell) -> FewShotCell:
    assert isinstance(cell, FewShotCell)
    return cell


def cells_of(plan: Plan) -> list[FewShotCell]:
    return list(map(few_shot, plan.cells))


def _unmet_need(metric: str, cell: FewShotCell) -> str | None:
    experiment, target = cell.experiment, cell.datasets.target.dataset
    if metric == "source_accuracy" and not cell.datasets.validation:
        return "a base training that is validated, as with validation=holdout"
    if metric in ACTIVATIONS.values() and experiment.measure != "activations":
        return "measure=activations"
    if metric in OF_HALVES and (experiment.classes == ALL or experiment.pool != "split"):
        return "classes=base_to_novel and the test part"
    if metric == "auroc" and experiment.classes != ALL:
        return "classes=all"
    if metric.startswith(INFLUENCE):
        return "single episodes"
    if metric.startswith(RECALL) and experiment.ways != ALL:
        return "ways=all"
    if not (metric.startswith(RECALL) and target):
        return None
    sampler = sampler_of(experiment, ())
    pool = EpisodePool.of(target.labels, target.groups, experiment.pool)
    labels = sampler.members(pool) if isinstance(sampler, AllClassesSampler) else pool.members(1)
    if len(labels) > MOST_RECALLED_CLASSES:
        return f"at most {MOST_RECALLED_CLASSES} classes, and {target.name} has {len(labels):,}"
    tested = [target.classes[label] for label in labels]
    if metric.removeprefix(RECALL) not in tested:
        return f"one of the classes that are tested in {target.name}: {first_few(tested)}"
    return None
