"""The sentences that a report opens with, and the departures that it lists."""

import numpy as np
import pytest
from helpers import BRIEF, TINY, plan_for
from scipy import stats
from synthetic import AXES, FIVE_SEEDS, fn_gains, make_cells, make_record, rich_record, verdict_line

from fsray import Claim, Study
from fsray.fewshot.api.steps import meanings_of
from fsray.fewshot.parts.values import default_settings
from fsray.fewshot.planning.protocol import unread
from fsray.report import answer, page
from fsray.results.arms import standings
from fsray.results.verdicts import Rounds
from fsray.study.grid import Grid
from fsray.tracking.run_records import summary_record

NORMS = ["bn", "bn_gamma", "bn_beta", "fn"]
FN_WINS = Claim("FN beats BN", {"norm": "fn"}, {"norm": "bn"})


def with_gains(gains, claims, **heading):
    """FN gains just so much in each seed."""
    axes = {"norm": ["bn", "fn"], "target": ["isic"], "shots": [1], "seed": range(len(gains))}
    cells = make_cells(axes)
    for cell in cells:
        cell.accuracies[:] = 60 + gains[cell.axes["seed"]] * (cell.axes["norm"] == "fn")
    return make_record(cells, claims, **heading)


@pytest.mark.parametrize("step", [0.1, 0.5, 1])
def test_the_best_arm_and_its_ties_are_those_of_plain_paired_tests(step):
    cells = make_cells(
        FIVE_SEEDS | {"norm": NORMS}, lambda cell: 60 + step * NORMS.index(cell["norm"])
    )
    record = make_record(cells)
    for standing, (_, frame) in zip(standings(record), record.frame.groupby("target"), strict=True):
        seeds = frame.pivot_table("accuracy", "seed", "norm")
        best, *others = seeds.mean().sort_values(ascending=False).index
        ties = [
            name
            for name in others
            if stats.ttest_rel(seeds[best], seeds[name]).pvalue >= 0.05 / 3
            or (seeds[best] <= seeds[name]).any()
        ]
        assert [arm[0].axes["norm"] for arm in standing.ranked] == [best, *others]
        assert [arm[0].axes["norm"] for arm in standing.ties] == ties


def test_the_answer_is_over_shared_shots_and_says_what_the_best_arm_saw():
    record = rich_record(seeds=5)  # MAML has no 20 shots
    means = record.frame.query("target == 'eurosat' and shots == 5 and norm == 'fn'")
    means = means.groupby("method")["accuracy"].mean()
    (leader, remarks), (_, on_isic) = answer.on_tests(record)
    assert leader == f"On eurosat, fn/startup is highest, with {means['startup']:.2f}% (5-shot)."
    assert remarks == (
        "No arm ties with it; the next is bn/startup. fn/startup also saw: unlabelled images. "
        f"Without any such help, fn/baseline has {means['baseline']:.2f}%."
    )
    assert on_isic.startswith("It ties with")


def test_mlflows_summary_has_no_means_over_different_tasks():
    def means(holes):
        cells = make_cells(mean=lambda at: None if (at["norm"], at["shots"]) in holes else 60)
        metrics = summary_record(make_record(cells), {}).metrics
        return [name for name in metrics if name.startswith("mean_accuracy/")]

    assert means([("fn", 5)]) == ["mean_accuracy/bn"]
    assert means([("fn", 5), ("bn", 1)]) == []


def test_an_arm_with_a_failed_cell_is_named_and_not_ranked():
    def mean(cell):
        return {"bn": 50, "fn": 90 if cell["seed"] else "failed"}[cell["norm"]]

    record = make_record(make_cells(mean=mean))
    (leader, remarks), _ = answer.on_tests(record)
    assert leader.startswith("On eurosat, bn is highest")
    assert remarks == "Not ranked, for lack of results: fn."
    assert next(answer.next_steps(record)).startswith("Fix the failures and repeat")


def test_an_easier_task_is_not_a_better_arm():
    record = make_record(make_cells({"ways": [2, 5], **AXES}, lambda cell: 90 - cell["ways"]))
    assert [list(each.test) for each in standings(record)] == [["target", "ways"]] * 4


def test_the_claims_are_counted():
    loses = Claim("BN beats FN", {"norm": "bn"}, {"norm": "fn"})
    cells = make_cells(FIVE_SEEDS, fn_gains)
    texts = [answer.on_claims(make_record(cells, e)) for e in ([], [FN_WINS], [FN_WINS, loses])]
    assert texts == [
        "",
        "The study's one claim is supported.",
        "Of 2 claims, 1 is supported and 1 is contradicted.",
    ]


@pytest.mark.parametrize(
    ("gains", "why"),
    [
        ([1.0, 1.6, 2.0], "at least 5 seeds"),
        ([0.2, 0.9, 1.0, 2.0, 2.2], "p is 0.031 before the correction"),
        ([2.0, 2.1, 2.2, 2.0, 2.1, -0.1], "5 of the 6 seeds"),
    ],
)
def test_a_claim_whose_interval_excludes_zero_says_why_it_is_open(gains, why):
    row = with_gains(gains, [FN_WINS] * 3).verdicts.iloc[0].to_dict()
    assert (row["verdict"], row["low"] > 0) == ("unresolved", True)
    assert why in verdict_line(row)


@pytest.mark.parametrize(
    ("gains", "rounds", "advice"),
    [
        ([1.0, 1.6, 2.0], None, "with --until-resolved 30"),  # no error has been spent
        ([1, 2, -0.5, 1, 0.2], None, "--set seed=$(seq -s, 5 {last})"),
        ([1, 2, -0.5, 1, 0.2, 1, 1], Rounds([*range(7)], 3), "with --until-resolved 30"),
        ([1, 2, -1.5, 1, -1, 1, 0], Rounds([*range(7)], 3), "7 {last}) and no --until-resolved"),
        ([1, -1, 0.1, 1, -1], None, "`negligible`"),
    ],
)
def test_seeds_are_added_only_to_a_test_that_has_error_left(gains, rounds, advice):
    record = with_gains(gains, [FN_WINS], rounds=rounds)
    (step,) = answer.next_steps(record)
    last = len(gains) + record.verdicts.at[0, "seeds_needed"] - 1
    assert advice.format(last=f"{last:.0f}") in step


def test_a_method_means_what_its_steps_say():
    study = Study("s", presets={"demo": {"method": ["baseline", "adabn+cosine", "startup"]}})
    meanings = meanings_of(study._grid("demo", {}))["method"]
    assert len(meanings) == 3
    assert meanings["adabn+cosine"].startswith("New running statistics")
    assert not [text for text in meanings.values() if "Your own" in text]
    assert list(page.meanings(make_record())["norm"]) == ["bn", "fn"]


@pytest.mark.parametrize(
    "arm",
    [
        {"method": "adabn+logistic", "nested": 2},
        {"method": "startup"},
        {"method": "protonet", "source": "parted", "episodic.validation_episodes": 2},
    ],
)
def test_what_is_called_unread_changes_no_key_of_a_real_plan(arm, data, tmp_path):
    grid = Grid.of(TINY, BRIEF, arm)
    settings = grid.settings(next(iter(grid.points())))
    numbers = {k: v for k, v in default_settings().items() if type(v) in (int, float) and v}
    changes = {key: type(v)(np.ceil(v / 2) if v > 1 else v / 2) for key, v in numbers.items()}
    changes = {key: value or 2 for key, value in changes.items()}  # a count of 1 has no half
    changes = {key: value for key, value in changes.items() if value != settings[key]}
    idle = unread(settings, changes)
    assert 10 < len(idle) < len(changes)
    plans = (plan_for(data, tmp_path, arm | e) for e in ({}, {k: changes[k] for k in idle}))
    assert len({plan.cells[0].node.key for plan in plans}) == 1
