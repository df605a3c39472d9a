"""Against scipy, figures worked out by hand, and simulation."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from synthetic import AXES, FIVE_SEEDS, fn_gains, make_cells, make_record, plain_stages, stage

from fsray.fewshot.exhibits.words import noise
from fsray.report.exhibits.evidence import effects_table
from fsray.stats import effects
from fsray.stats.differences import paired_differences
from fsray.stats.paired import below_the_leader, holm, paired_tests


def scores_of(**arms):
    rows = [(arm, seed, score) for arm, each in arms.items() for seed, score in enumerate(each)]
    return pd.DataFrame(rows, columns=["norm", "seed", "score"])


def against_bn(scores):
    return paired_differences(scores, ["norm"], {"norm": "bn"}).set_index("norm")


def grid_of(**axes):
    return pd.DataFrame(itertools.product(*axes.values()), columns=list(axes))


@pytest.mark.parametrize(
    "gains", [[0.8, 1.9, 0.3, 1.3], [2, 0.1, 0.2, 3, 0.1], [2, 2.1, 2.2, 2, 2.3, -0.1, 2, 2.4]]
)
def test_p_is_the_larger_of_scipys_t_test_and_sign_test_in_any_row_order(gains):
    bn = 60 + np.arange(len(gains))
    row = against_bn(scores_of(bn=bn, fn=bn + gains).sample(frac=1, random_state=0)).loc["fn"]
    of_mean = stats.ttest_1samp(gains, 0)
    of_signs = stats.binomtest(sum(e > 0 for e in gains), len(gains), alternative="greater")
    assert row[["difference", "low", "high", "p", "worst"]].tolist() == pytest.approx(
        [
            np.mean(gains),
            *of_mean.confidence_interval(),
            max(of_mean.pvalue, of_signs.pvalue),
            min(gains),
        ]
    )


def test_the_worst_seed_speaks_most_against_the_mean_and_a_tie_does_not_agree():
    by_seed = [[-3, -2, 0, -4, -3], [0.1, 0.4, -0.6, 0.2, 0.3]]
    rows = paired_tests(pd.DataFrame({"by_seed": by_seed, "margin": [0, 1]}))
    assert rows[["worst", "agreeing"]].to_numpy().tolist() == [[0, 4], [-0.6, 5]]


def test_holms_correction_by_hand():
    adjusted = holm(np.array([0.04, np.nan, 0.01, 0.03, 0.9, 0.5]))
    np.testing.assert_allclose(adjusted, [0.12, np.nan, 0.05, 0.12, 1, 1])


def test_a_missing_seed_is_counted_and_leaves_its_partner_out():
    rows = against_bn(scores_of(bn=[60, 90, 62, 63], fn=[61, np.nan, 64], gamma=[np.nan] * 4))
    assert rows[["seeds", "missing"]].to_numpy().tolist() == [[2, 2], [0, 4]]
    assert rows.loc["fn", "difference"] == 1.5
    assert rows.loc["gamma", ["difference", "p"]].isna().all()


def test_one_seed_or_no_spread_gives_a_difference_and_no_test():
    for scores in (scores_of(bn=[60], fn=[70]), scores_of(bn=[60.1, 61.2], fn=[70.1, 71.2])):
        row = against_bn(scores).loc["fn"]
        assert row["difference"] == pytest.approx(10)
        assert row[["low", "high", "p", "p_holm", "seeds_needed"]].isna().all()


def test_identical_arms_do_not_differ():
    row = against_bn(scores_of(bn=[60, 62], fn=[60, 62])).loc["fn"]
    assert row[["difference", "low", "high", "p"]].tolist() == [0, 0, 0, 1]


def test_only_an_open_difference_needs_seeds():
    bn, noise = 60 + np.arange(5), np.array([0, 0.1, -0.1, 1, -1])
    rows = against_bn(scores_of(bn=bn, fn=bn + 9 + noise, gamma=bn + 0.001 + noise))
    np.testing.assert_equal(rows["seeds_needed"].to_numpy(), [np.nan, np.inf])
    assert against_bn(scores_of(bn=[60, 61, 62], fn=[70, 71.1, 72])).at["fn", "seeds_needed"] == 5


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_interval_of_equal_arms_covers_zero_at_the_nominal_rate(seeds):
    """Each seed shifts all arms, each trained model all its targets, and arms vary unequally."""
    random, tables = np.random.RandomState(seeds), 2000
    scores = grid_of(table=range(tables), norm="abcd", target="xyz", seed=range(seeds))
    scores["score"] = (
        3 * random.randn(tables, 1, 1, seeds)
        + random.randn(tables, 4, 1, seeds) * np.array([1, 0.5, 1, 2])[:, None, None]
        + 0.5 * random.randn(tables, 4, 3, seeds)
    ).ravel()
    rows = paired_differences(scores, ["table", "norm", "target"], {"norm": "a"})
    assert 0.94 < ((rows["low"] < 0) & (rows["high"] > 0)).mean() < 0.96


def test_effects_recover_what_was_planted_and_match_the_paired_test():
    record = make_record(make_cells(FIVE_SEEDS, fn_gains))
    found = record.effects.set_index("term")
    assert set(found.index[found["p_holm"] < 0.05]) == {"norm", "target", "norm × target"}
    assert found.loc["norm", "at"] == "fn"
    assert found.loc[["norm", "norm × target"], "largest"].tolist() == pytest.approx(
        [1.25, 1.25], abs=0.1
    )
    # Three terms of 1.25² each, beside the seeds' 18.
    assert found.loc["norm", "share"] == pytest.approx(1.25**2 / (3 * 1.25**2 + 18), abs=0.01)
    by_norm = record.frame.pivot_table("accuracy", "seed", "norm")
    expected = stats.ttest_rel(by_norm["fn"], by_norm["bn"]).statistic ** 2, 1 / 32
    assert found.loc["norm", ["F", "p"]].tolist() == pytest.approx(expected)
    assert make_record().effects["p"].min() == 1 / 16


def test_effects_of_equal_arms_are_seldom_found():
    random = np.random.RandomState(0)
    scores, p = grid_of(norm="abcd", target="xyz", seed=range(5)), []
    for _ in range(400):
        per_model = random.randn(4, 1, 5) * np.array([0.3, 0.3, 1, 3])[:, None, None]
        scores["score"] = (per_model + 0.3 * random.randn(4, 3, 5)).ravel()
        p += effects.effects(scores, ["norm", "target"])["p"].tolist()
    rate = np.mean(np.array(p) < 0.05)
    print(f"effects: p < 0.05 {rate:.2%}")
    assert 0 < rate < 0.06


def test_noise_is_split_between_training_and_episodes():
    random = np.random.RandomState(0)
    scores = grid_of(norm=range(400), seed=range(5))
    episodes = np.sqrt(3) * random.randn(len(scores), 1) + 10 * random.randn(len(scores), 100)
    scores = scores.assign(
        accuracy=episodes.mean(axis=1), ci95=1.96 * episodes.std(axis=1) / 10, episodes=100
    )
    found = noise(scores, ["norm"])
    assert (found.spread, found.episode_share) == pytest.approx((2, 0.25), rel=0.06)


def noise_notes(before_episodes):
    def stages(axes):
        return [*before_episodes(axes), plain_stages(axes)[1]]

    (table,) = effects_table(make_record(make_cells(mean=fn_gains, stages=stages)))
    return " ".join(table.notes)


@pytest.mark.parametrize(
    ("before_episodes", "words"),
    [
        ([stage("weights")], "all comes from the episodes"),
        ([stage("weights", settings={"seed": 0})], "from the seed's random weights."),
        ([stage("weights"), stage("adapt")], "from the seed's adaptation."),
        ([stage("weights"), stage("adapt", parents={})], "from the seed's training."),
        ([stage("pretrain")], "from the seed's training."),
    ],
)
def test_noise_is_put_down_only_to_what_the_seeds_did(before_episodes, words):
    notes = noise_notes(lambda _: before_episodes)
    assert ("training" in notes) == ("training" in words)
    assert words in notes


def test_fixed_weights_beside_trained_ones_are_not_pooled_with_them():
    notes = noise_notes(lambda axes: [stage("weights" if axes["norm"] == "bn" else "pretrain")])
    assert "In 16 of the cells, all comes from the episodes" in notes
    # A variance of 1/20 from the episodes, beside the seeds' 15.
    assert "In 16 of the cells, about 0% comes from drawing episodes and 100% from" in notes


@pytest.mark.parametrize(
    ("lacks", "left_out"),
    [
        (lambda cell: cell["seed"] == 3 and cell["norm"] == "fn", [("seed", 3)]),
        (lambda cell: cell["shots"] == 20 and cell["norm"] == "fn", [("shots", 20)]),
    ],
)
@pytest.mark.parametrize("status", ["failed", None])
def test_effects_name_what_they_leave_out_for_a_full_grid(lacks, left_out, status):
    axes = AXES | {"shots": [1, 5, 20]}
    record = make_record(make_cells(axes, lambda cell: status if lacks(cell) else fn_gains(cell)))
    assert record.full_grid[1] == left_out
    assert record.effects.set_index("term").loc["norm", "largest"] == pytest.approx(1.25, abs=0.1)


def test_episodes_are_paired_only_where_the_arms_met_the_same():
    def stages(axes):
        pretrain, evaluate = plain_stages(axes)
        own = {"facts": {"episodes_digest": axes["norm"]}} if axes["target"] == "isic" else {}
        return [pretrain, evaluate.model_copy(update=own)]

    cells = make_cells(AXES | {"shots": [1], "seed": [0]}, stages=stages, episodes=4)
    for cell in cells:
        cell.accuracies[:] = np.array([20, 80, 20, 80]) + (cell.axes["norm"] == "fn")
    rows = make_record(cells).differences
    assert rows["same_episodes"].tolist() == [True, False]
    assert rows["episode_ci95"].tolist() == pytest.approx([0, 1.96 * np.sqrt(2 * 900 / 4)])


def test_points_with_seeds_of_their_own_take_no_more_memory_than_with_shared_ones():
    shared = grid_of(target=range(400), norm=["bn", "fn"], seed=range(5))
    shared["score"] = np.random.default_rng(0).uniform(50, 60, len(shared))
    tables, peaks = [], []
    for scores in (shared, shared.assign(seed=shared["seed"] + 5 * shared["target"])):
        tracemalloc.start()
        tables.append(paired_differences(scores, ["norm", "target"], {"norm": "bn"}))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    pd.testing.assert_frame_equal(*tables)
    assert peaks[1] < 2 * peaks[0]


def test_each_arm_must_be_below_the_leader_at_bonferronis_level():
    tests = pd.DataFrame(dict.fromkeys(["p", "p_to_correct"], (0.001, 0.02, np.nan)))
    # Holm's second step would take the 0.02.
    assert below_the_leader(tests) == [True, False, False]
