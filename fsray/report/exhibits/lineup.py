"""What the report shows after the verdicts and the table, in order."""

from collections.abc import Callable, Iterable

from fsray.fewshot.exhibits import activations, beside_published, classes, feature_wise, shots
from fsray.report.exhibits import compute, costs, curves, evidence, search_outcomes, tuning
from fsray.report.exhibits.drawing import Chart
from fsray.report.exhibits.forest import forest_plot
from fsray.report.table import Table
from fsray.results.record import StudyRecord

# One that has nothing to show of a study yields nothing. A chart is saved as figures/NAME.pdf and
# .png, and a table as tables/NAME.md, .csv and .tex.
EXHIBITS: list[Callable[[StudyRecord], Iterable[Chart | Table]]] = [
    classes.ranking_tables,
    classes.labels_needed,
    classes.confusions,
    activations.sparsity_table,
    search_outcomes.search_table,
    forest_plot,
    evidence.differences_table,
    tuning.expected_best,
    tuning.importances_table,
    tuning.pareto_fronts,
    search_outcomes.search_charts,
    search_outcomes.trials_table,
    beside_published.published_tables,
    evidence.effects_table,
    shots.accuracy_by_shots,
    compute.accuracy_against_compute,
    costs.accuracy_against_cost,
    costs.cost_table,
    activations.distributions,
    feature_wise.theta_by_layer,
    feature_wise.domain_maps,
    curves.training_curves,
]
# These keep each point's seeds apart, so they get the seeds that only some points have too.
BY_POINT = (search_outcomes.search_table, forest_plot, evidence.differences_table)
