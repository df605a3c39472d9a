"""What a few-shot study adds to its tables, its page and its runs in MLflow."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from fsray.fewshot.data.scoring import OF_HALVES
from fsray.fewshot.exhibits import words
from fsray.fewshot.exhibits.beside_published import protocol_notes
from fsray.fewshot.exhibits.words import noise_notes
from fsray.fewshot.results.cell import FewShotResult, differ_in_training
from fsray.fewshot.results.metric_names import is_measure, is_score
from fsray.fewshot.results.record import FewShotRecord
from fsray.fewshot.results.search_costs import HEADING, SearchCosts
from fsray.fewshot.results.theta import HAND_TUNED, THETAS, given_theta, learned_theta, theta_of
from fsray.report.paper import ALL_TARGETS
from fsray.report.presentation import Extras, Presentation
from fsray.results.cells import groups, values_of
from fsray.search.records import SearchRecord, TrialRecord
from fsray.stats.digits import PERCENT
from fsray.store.manifest import Manifest

if TYPE_CHECKING:
    from fsray.report.page import Exhibit

ORIGIN_TAG = "fsray.theta"
_ORIGINS = {"none": "no transformation", "lft": "learned", "searched": "searched"}
_ADAPTATION = {"time": "adaptation_overhead", "FLOPs": "adaptation_flops_overhead"}
_TRAINING = {"train time": "train_overhead", "train FLOPs": "train_flops_overhead"}
_SAW_NOTE = (
    "Also saw: what an arm knew about the target besides the support set. That can be the target's "
    "unlabelled images, the episode's other queries, the prior that classes have equal counts of "
    "queries, groups of queries that were formed by their true classes, the class names, or "
    "validation labels."
)


class FewShotPresentation(Presentation):
    ONE_SEED = "The ± is over episodes alone"
    CELL = "an arm on one target, shot count and seed"
    RANKED_APART = ("ways", "queries", "pool", "dirichlet", "novel_classes", "min_class_size")
    COLUMNS = (ALL_TARGETS, "mean", *_ADAPTATION, *_TRAINING, "also saw")
    OWN_SECONDS = "training seconds"
    BESIDE_COSTS: ClassVar[Mapping[str, Sequence[str]]] = dict.fromkeys(
        _ADAPTATION | _TRAINING, (HEADING,)
    )
    MEANINGS: ClassVar[Mapping[str, Mapping[str, str]]] = {
        "norm": {
            "bn": "Batch norm, with its learnable scale γ and shift β.",
            "bn_gamma": "Batch norm with the scale γ only.",
            "bn_beta": "Batch norm with the shift β only.",
            "fn": "Feature normalisation: batch norm with neither γ nor β.",
        },
        "feature_wise": {
            "none": "No feature-wise transformation.",
            "ft": "Random scales and shifts of the features in training, of a fixed size θ.",
            "ft_star": "The feature-wise transformation with θ = 1.",
            "lft": "The feature-wise transformation with a learned θ.",
            "searched": "The feature-wise transformation with the θ that a search found.",
        },
    }
    HEADINGS: ClassVar[Mapping[str, str]] = {
        "mean": "The mean over the targets within each seed, and then over the seeds.",
        "time": "Seconds of adaptation and evaluation, divided by the baseline arm's.",
        "FLOPs": "Counted operations of adaptation and evaluation, divided by the baseline arm's.",
        "train time": "Seconds of base training, divided by the baseline arm's.",
        "train FLOPs": "Counted operations of base training, divided by the baseline arm's.",
        "also saw": "What the arm knew about the target besides the support set.",
        "episodes alone": "The 95% interval for these models, without the variance of training.",
        "ratio": "This cost divided by the same cost of the baseline arm.",
    }

    record: FewShotRecord

    @property
    def quantity(self) -> str:
        return "Accuracy" if self.metric.name == "accuracy" else self.metric.name

    @property
    def caption(self) -> str:
        return f"Few-shot {self.metric.name}"

    def entry(self, cells: Sequence[FewShotResult], metric: str = "") -> str:
        if metric in self.record.heading.own_metrics:  # of any size, so it needs its own digits
            return super().entry(cells, metric)
        if metric or self.metric.unit:
            is_main = not metric or metric in self.other_metrics
            return words.entry(cells, metric or self.metric.name, is_main)
        return super().entry(cells)

    def block_title(self, cells: Sequence[FewShotResult]) -> str:
        return words.task_name(cells)

    def offered_costs(self) -> dict[str, str]:
        """The cost ratios. Training's are left out beside a search, which they do not count."""
        shows_training = differ_in_training(self.record.cells) and not self.record.searches
        return _ADAPTATION | (_TRAINING if shows_training else {})

    @cached_property
    def other_metrics(self) -> list[str]:
        heading = self.record.heading
        if self._has_halves and not heading.paper.columns:
            return [each for each in OF_HALVES if each != self.metric.name]
        return [e for e in heading.paper.columns if is_measure(e) or e in heading.own_metrics]

    @cached_property
    def _has_halves(self) -> bool:
        return "base_to_novel" in values_of(self.record.cells, "classes")

    def search_cost_column(self) -> dict[str, Callable[[Any], str]]:
        return {HEADING: self._searched.entry}

    def entries_note(self, for_paper: bool) -> str:
        if not is_score(self.metric.name):
            return super().entries_note(for_paper)
        episodes, seeds = words.episode_counts(self.record.cells), len(self.record.values["seed"])
        what = self.quantity
        if self.metric.unit:
            what += " in %" if for_paper else " in percent"
        if seeds > 1:
            return f"{what}: mean ± standard deviation over {seeds} seeds of {episodes}."
        if for_paper:
            return f"{what} ± the 95% interval over {episodes}, for one seed."
        return (
            f"{what} ± the 95% interval over {episodes}. With one seed it leaves out the variance "
            "of training, so it does not show that one arm beats another."
        )

    def notes(self, header: Sequence[str], for_paper: bool) -> Iterator[str]:
        searches = [self._searched.note] if self.record.searches else []
        costs = [each for each in header if each in self.BESIDE_COSTS]
        formats = list(map(str, values_of(self.record.cells, "precision")))
        if {cell.device for cell in self.record.cells if cell.stages} == {"cpu"}:
            formats = ["fp32" if each == "tf32" else each for each in formats]  # only a GPU has it
        yield f"Computed in {' and '.join(dict.fromkeys(formats))}."
        if self._has_halves:
            yield "Base to novel: each test image is classified within its own half of the classes."
        if self.other_metrics and len(self.record.tests) > 1:
            yield f"{', '.join(self.other_metrics)}: averaged over the targets."
        if for_paper:
            yield from searches
            yield from self._paper_notes(header, costs)
            return
        if any(cell.saw for cell in self.record.cells):
            yield _SAW_NOTE
        if costs:
            training = (
                " (or of base training, in the 'train' columns)" if "train FLOPs" in costs else ""
            )
            yield (
                f"Time and FLOPs: the cost of adaptation and evaluation{training} relative to the "
                "baseline arm, averaged over targets and seeds. Time also depends on the hardware; "
                "FLOPs do not."
            )
        yield from searches

    def closing_notes(self) -> Iterable[str]:
        return protocol_notes(self.record)

    def exhibits(self) -> Sequence["Exhibit"]:
        from fsray.fewshot.exhibits import (
            activations,
            affines,
            beside_published,
            classes,
            compute,
            costs,
            feature_wise,
            shots,
        )

        *comparisons, effects, curves = super().exhibits()
        return [
            feature_wise.theta_against_cost,
            affines.affine_effects,
            classes.ranking_tables,
            classes.labels_needed,
            classes.confusions,
            activations.sparsity_table,
            *comparisons,
            beside_published.published_tables,
            effects,
            shots.accuracy_by_shots,
            compute.accuracy_against_compute,
            costs.accuracy_against_cost,
            costs.cost_table,
            activations.distributions,
            feature_wise.theta_by_layer,
            feature_wise.domain_maps,
            curves,
        ]

    def difference_entries(self, row: Mapping[Any, Any]) -> dict[str, str]:
        unpaired = " unpaired" if row["same_episodes"] is False else ""
        alone = f"± {row['episode_ci95']:.2f}{unpaired}" if row["episode_ci95"] >= 0 else ""
        return super().difference_entries(row) | {"episodes alone": alone}

    def differences_notes(self) -> Iterator[str]:
        yield (
            "Episodes alone: the 95% interval for these trained models. It does not show how the "
            "result would vary if they were trained again. It is unpaired where the arms were "
            "tested on different episodes."
        )

    def noise_notes(self) -> Iterator[str]:
        if self.metric.name == "accuracy":
            yield from noise_notes(self.record)
        if self.record.heading.targets:
            yield "With fixed weights, these tests are for these images only."

    def trained(self, cell: FewShotResult) -> Sequence[Manifest]:
        return [stage for stage in cell.stages if stage.kind in ("pretrain", "adapt")]

    def code_of(self, stage: Manifest) -> list[str]:
        """The names of its code and of a user's steps. All base trainings share one figure."""
        if stage.kind == "pretrain":
            return []
        own = {"own_training", "own_adaptation", "own_method"} & stage.settings.keys()
        return [*sorted(stage.code), *(stage.settings[e]["name"] for e in stage.code if e in own)]

    def curves_title(self, stages: Sequence[Manifest], cells: Sequence[FewShotResult]) -> str:
        methods = ", ".join(dict.fromkeys(cell.experiment.method_name for cell in cells))
        if stages[0].kind != "pretrain":
            return methods
        are_all = len(stages) == sum(stage.kind == "pretrain" for stage in self.record.stages)
        return "base training" if are_all else f"base training of {methods}"

    def plane(self, search: SearchRecord, numbers: list[str]) -> list[tuple[str, list[str]]]:
        """θγ and θβ as a landscape's dimensions, however many blocks have their own."""
        thetas = {e: [k for k in numbers if k.startswith(f"ft.{n}")] for n, e in THETAS.items()}
        if not all(thetas.values()):
            return super().plane(search, numbers)
        return [(f"{e}, mean over blocks" if keys[1:] else e, keys) for e, keys in thetas.items()]

    def add_to_landscape(self, panel: Any, search: SearchRecord, places: Any) -> tuple[Any, str]:
        from fsray.report.exhibits.drawing import COLOURS
        from fsray.report.exhibits.search_outcomes import draw_marks

        if not all(any(e.startswith(f"ft.{n}") for e in search.keys) for n in THETAS):
            return {}, ""
        for place in (e for e, trial in zip(places, search.trials, strict=True) if trial.is_first):
            label = HAND_TUNED.get(place, "")
            panel.annotate(label, place, (0, 10), textcoords="offset points", ha="center")
        # The cells that differ from the searched ones only in their transformation.
        others = [axis for axis in self.record.values if axis != "feature_wise"]
        wanted = {tuple(axes[axis] for axis in others) for axes in search.cells}
        rivals = [cell for cell in self.record.cells if cell.at(others) in wanted]
        gamma, beta = (learned_theta(rivals, each).values() for each in THETAS)
        layers = [(one[2], other[2]) for one, other in zip(gamma, beta, strict=True)]
        remark = " A triangle is the median θ that LFT learned for one layer." if layers else ""
        return draw_marks(panel, "LFT, by layer", layers, "^", 6, COLOURS[3]), remark

    def answers(self) -> Iterable[str]:
        from fsray.fewshot.exhibits.affines import affine_answers
        from fsray.fewshot.exhibits.classes import answers
        from fsray.fewshot.exhibits.feature_wise import theta_answers

        even = self.record.first_round
        return [*answers(even), *(list(theta_answers(even)) or affine_answers(even))]

    def leading_figures(self) -> Sequence[str]:
        components, *others = super().leading_figures()
        return components, "theta", "affines", "labels_needed", *others

    def has_own_answer(self, cell: FewShotResult) -> bool:
        return cell.experiment.has_all_classes

    def cautions(self) -> Iterator[str]:
        if any(table.departures for table in self.record.heading.published):
            yield (
                "This is not the published protocol, so nothing here confirms or refutes a paper."
            )

    def next_steps(self) -> Iterable[str]:
        if not all(map(self.has_own_answer, self.record.cells)):
            return super().next_steps()
        return [
            "Label new images with the best arm: fsray predict NEW --support LABELLED --study "
            "FOLDER, where FOLDER holds this report."
        ]

    @property
    def has_private_figures(self) -> bool:
        return bool(self.record.pictures)

    def arm_means(self) -> dict[str, str]:
        return {
            "flops_ratio": "adaptation_flops_overhead",
            "time_ratio": "adaptation_overhead",
            "cell_seconds": "adaptation_seconds",
            "train_flops_ratio": "train_flops_overhead",
            "train_time_ratio": "train_overhead",
            "mean_train_seconds": "train_seconds",
            "mean_balanced": "balanced_accuracy",
        }

    def arm_columns(self) -> tuple[list[str], list[str]]:
        record = self.record
        costs = ["flops_ratio", "time_ratio"] if record.heading.baseline else ["cell_seconds"]
        if record.searches:
            costs.insert(0, self._searched.metric)
        elif not record.heading.baseline:
            costs.append("mean_train_seconds")
        elif differ_in_training(record.cells):
            costs[:0] = ["train_flops_ratio", "train_time_ratio"]
        elif any("train_overhead" in cell.metrics for cell in record.cells):
            costs.append("train_time_ratio")
        return ["mean_balanced"] if any(map(self.has_own_answer, record.cells)) else [], costs

    def cell_columns(self) -> tuple[list[str], list[str]]:
        overheads = ["adaptation_flops_overhead", "adaptation_overhead"]
        return ["accuracy", "ci95"], overheads if self.record.heading.baseline else ["eval_seconds"]

    def search_columns(self, space: list[str]) -> tuple[list[str], list[str], list[str]]:
        if (others := [key for key in space if not key.startswith("ft.")]) == space:
            return [], space, []
        return [f"theta_{name}" for name in THETAS], others, [ORIGIN_TAG]

    def arm_extras(self, arm: Any) -> Extras:
        if not self.record.searches:
            return {}, {}
        cost = self._searched.mean(arm.averaged)
        metrics = {} if cost is None else {self._searched.metric: cost}
        if "feature_wise" not in arm.axes:
            return metrics, {}
        origin = _ORIGINS.get(str(arm.axes["feature_wise"]), "hand-tuned")
        return metrics | _theta_metrics(theta_of(arm.cells)), {ORIGIN_TAG: origin}

    @classmethod
    def trial_extras(cls, search: SearchRecord, trial: TrialRecord) -> Extras:
        if not any(key.startswith("ft.") for key in trial.point):
            return {}, {}
        theta = given_theta(search.settings | trial.point)
        known = next((name for at, name in HAND_TUNED.items() if at == theta), None)
        return _theta_metrics(theta), {ORIGIN_TAG: f"trial of {known}" if known else "trial"}

    @classmethod
    def score_names(cls, search: SearchRecord) -> list[str]:
        is_default = list(map(str, search.goals)) == ["accuracy"]
        return ["score"] if is_default else super().score_names(search)

    @classmethod
    def curve_name(cls, search: SearchRecord) -> str:
        return "val_accuracy"

    def _digits(self, metric: str) -> int:
        return PERCENT if self.record.heading.unit_of(metric) else super()._digits(metric)

    @cached_property
    def _searched(self) -> SearchCosts:
        return SearchCosts(self.record)

    def _paper_notes(self, header: Sequence[str], costs: Sequence[str]) -> Iterator[str]:
        if costs:
            training = " (or of training, where marked)" if _TRAINING.keys() & costs else ""
            yield (
                f"Costs are those of adaptation and evaluation{training}, relative to the baseline "
                "arm."
            )
        if {"time", "train time"}.intersection(header):
            yield "A ratio of times is a geometric mean over seeds."
        if "also saw" in header:
            heading = "also saw" if "also saw" in self.record.heading.paper.names else "Also saw"
            yield f"{heading}: what an arm had beside the support set."
            return
        methods: dict[str, list[str]] = {}  # a table must say so even without that column
        for name, cells in groups(self.record.cells, lambda cell: cell.sole_name).items():
            for seen in dict.fromkeys(each for cell in cells for each in cell.saw):
                is_partly = any(cell.stages and seen not in cell.saw for cell in cells)
                methods.setdefault(seen, []).append(f"{name}, in some rows" if is_partly else name)
        for seen, own in methods.items():
            yield f"Also saw {seen}: {', '.join(own)}."


def _theta_metrics(theta: Sequence[float]) -> dict[str, float]:
    return {f"theta_{name}": value for name, value in zip(THETAS, theta, strict=False)}
