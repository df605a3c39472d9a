"""Which settings mattered to a search, and its Pareto front."""

from collections.abc import Iterator

from fsray.report.exhibits import drawing
from fsray.report.exhibits.drawing import COLOURS, Chart
from fsray.report.table import Block, Table
from fsray.results.record import StudyRecord
from fsray.search.records import spell_point


def importances_table(record: StudyRecord) -> Iterator[Table]:
    rows = [
        [search.name, key, f"{share:.0%}"]
        for search in record.searches
        for key, share in search.importances.items()
    ]
    if rows:
        question = "Each setting's share in reaching the best scores, by Optuna's PED-ANOVA."
        block = Block("", ["search", "setting", "importance"], rows, 2)
        notes = ["From a few dozen trials it is a rough guide."]
        yield Table("Which settings mattered", question, [block], notes, "importances")


def pareto_fronts(record: StudyRecord) -> Iterator[Chart | Table]:
    searches = [each for each in record.searches if each.best and len(each.goals) == 2]
    for number, search in enumerate(searches, 1):
        figure, (panel,) = drawing.panels(1, height=3)
        legend: drawing.Legend = {
            "trial": {"color": "#888888", "marker": "o", "mfc": "none", "linestyle": "none"},
            "Pareto front": {"color": COLOURS[1], "marker": "s"},
        }
        for trials, style in zip((search.scored, search.front), legend.values(), strict=True):
            panel.plot(
                [e.second_score or 0 for e in trials], [e.score or 0 for e in trials], **style
            )
        panel.set(xlabel=search.goals[1].label, ylabel=search.goals[0].label)
        drawing.add_legend(figure, legend)
        name = f"pareto_{number}" if len(searches) > 1 else "pareto"
        yield Chart(
            name, f"The Pareto front: {search.name}", f"Scored on {search.scored_on}.", figure
        )
    blocks = [
        Block(
            search.name,
            ["trial", "point", *(goal.name for goal in search.goals)],
            [
                [
                    str(e.number),
                    spell_point(e.point),
                    search.spell_score(e),
                    search.spell_score(e, 1),
                ]
                for e in search.front
            ],
            2,
        )
        for search in searches
    ]
    if blocks:
        question = "No other trial beats these by one metric without losing by the other."
        yield Table(
            "Pareto fronts",
            question,
            blocks,
            ["The study's cells use the settings of the first trial listed."],
            "pareto",
        )
