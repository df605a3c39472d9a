"""How often the rule gives a verdict on simulated differences. `-s` prints the manual's figures."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fsray.stats.differences import until_resolved
from fsray.stats.paired import below_the_leader, holm, paired_tests
from fsray.stats.power import seeds_needed
from fsray.stats.sequential import repeated_sign_p

ROWS, BOUND = 5000, 0.065


def collapsing(random, size):
    """One seed in ten loses 30, and the others lie so that the median is 0."""
    usual = random.normal(stats.norm.ppf(0.5 / 0.9), 1, size)
    return usual - 30 * (random.random_sample(size) < 0.1)


# Each has a median of 0.
SHAPES = {
    "normal": lambda random, size: random.normal(0, 1, size),
    "exponential": lambda random, size: random.exponential(1, size) - np.log(2),
    "log-normal, to the left": lambda random, size: 1 - random.lognormal(0, 1, size),
    "collapses": collapsing,
    "two humps": lambda random, size: random.choice([-1, 1], size) + random.normal(0, 0.2, size),
}


def drawn(shape, seeds, rows=ROWS):
    return SHAPES[shape](np.random.RandomState(0), (rows, seeds))


def at_once(differences, **options):
    return paired_tests(pd.DataFrame({"by_seed": list(differences), **options}))


def resolved(differences, **options):
    by_seed = until_resolved(list(differences), differences.shape[1], **options)
    return at_once(by_seed, looked=True, **options)


def rates(differences):
    """With 5, 10 and 30 seeds, and until resolved."""
    tests = [*(at_once(differences[:, :seeds]) for seeds in (5, 10, 30)), resolved(differences)]
    found = [(each["p"] < 0.05).mean() for each in tests]
    print(*(f"{each:.1%}" for each in found), f"{tests[-1]['seeds'].mean():.1f} seeds")
    return found, tests[-1]


@pytest.mark.parametrize("shape", SHAPES)
def test_false_verdicts_are_rare_whatever_the_shape(shape):
    differences = drawn(shape, 30)
    assert max(rates(differences)[0]) <= BOUND
    for seeds in (2, 3, 4):
        assert at_once(differences[:, :seeds])["p"].min() > 0.05


@pytest.mark.parametrize(
    ("effect", "with_five", "until", "most_seeds"),
    [(0.5, 0.1, 0.53, 27), (1, 0.3, 0.98, 16), (2, 0.85, 0.999, 8)],
)
def test_the_power_and_the_seeds_spent(effect, with_five, until, most_seeds):
    found, rows = rates(effect + drawn("normal", 30))
    assert (found[0] >= with_five, found[-1] >= until) == (True, True)
    assert rows["seeds"].mean() <= most_seeds
    assert ((rows["low"] < effect) & (effect < rows["high"])).mean() >= 0.94
    assert (rows.loc[rows["p"] < 0.05, ["low", "high"]].prod(axis="columns") > 0).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_median_at_the_margin_is_seldom_called_inside_or_outside(shape):
    at_margin = 10 + drawn(shape, 30, 2000)
    for seeds in (5, 30):
        assert (at_once(at_margin[:, :seeds], margin=10)["p"] < 0.05).mean() <= BOUND
    rows = resolved(at_margin[:500], negligible=10)
    assert (rows["is_negligible"] & (rows["p"] < 0.05)).mean() <= BOUND


@pytest.mark.parametrize("shape", SHAPES)
def test_seven_tests_together_seldom_give_a_false_verdict(shape):
    found = []
    for seeds in (5, 10, 30):
        rows = at_once(drawn(shape, seeds, 7 * 2000))
        tables = rows[["p", "p_to_correct"]].to_numpy().reshape(-1, 7, 2)
        found.append(
            np.mean([np.maximum(p, holm(each)).min() < 0.05 for p, each in tables.swapaxes(1, 2)])
        )
    print(*(f"{each:.1%}" for each in found))
    # With five seeds the correction rests on the t test, which two humps defeat.
    assert max(found[1:] if shape == "two humps" else found) <= BOUND


def test_five_seeds_that_agree_pass_many_tests():
    rows = at_once(20 + drawn("normal", 5, 50))
    assert rows["p_holm"].tolist() == [1 / 32] * 50
    assert all(below_the_leader(rows))


@pytest.mark.parametrize("total", [0.01, 0.05])
def test_the_sign_test_keeps_any_total_over_all_its_looks(total):
    agreeing = np.random.RandomState(0).randint(2, size=(20_000, 40)).cumsum(axis=1)
    p = [repeated_sign_p(each, np.full(len(each), at)) for at, each in enumerate(agreeing.T, 1)]
    assert total / 2 < np.mean(np.nanmin(p, axis=0) < total) < 1.1 * total


@pytest.mark.parametrize(("effect", "margin"), [(0.4, 0), (0.7, 0), (1.2, 0), (0, 0.8), (0.3, 1)])
def test_the_seeds_that_are_called_for_give_a_verdict_four_times_in_five(effect, margin):
    (needed,) = seeds_needed(at_once([effect + np.array([-1, 0, 1])], margin=margin)).astype(int)
    differences = effect + drawn("normal", max(needed, 30), 2000)
    assert 0.78 < (at_once(differences[:, :needed], margin=margin)["p"] < 0.05).mean() < 0.92
    if needed <= 30 and not margin:  # where the report advises --until-resolved 30
        assert (resolved(differences[:500])["p"] < 0.05).mean() > 0.78
