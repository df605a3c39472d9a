"""Error rates and verdicts where seeds are added until a question is answered."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import fsray_command
from scipy import stats
from synthetic import make_cells, make_record, verdict_line

from fsray import Claim, InputError
from fsray.report.exhibits.main_table import main_table
from fsray.results.verdicts import Rounds
from fsray.stats.differences import paired_differences
from fsray.stats.paired import paired_tests
from fsray.stats.sequential import allowing_for_looks, level_of_one_look, spent_by
from fsray.study.task import default_task

FN, BN = {"norm": "fn"}, {"norm": "bn"}


def table_of(differences):
    """A comparison for each row of differences, and a seed for each column."""
    table, seed = np.indices(differences.shape).reshape(2, -1)
    ours = pd.DataFrame({"table": table, "seed": seed, "score": 50 + differences.ravel()})
    return pd.concat([ours.assign(**FN), ours.assign(**BN, score=50.0)], ignore_index=True)


def resolved(differences, most=30, negligible=0):
    scores = table_of(differences)
    return paired_differences(scores, ["norm", "table"], BN, most, negligible)


def normal(mean, rows=6000, seeds=30):
    return np.random.RandomState(0).normal(mean, 1, (rows, seeds))


def test_a_row_stops_where_a_plain_loop_of_both_tests_does():
    differences = normal(0.7, rows=40)
    levels = level_of_one_look(0.05, np.arange(31.0))
    for row, values in zip(resolved(differences).to_dict("records"), differences, strict=True):
        tests = {count: stats.ttest_1samp(values[:count], 0) for count in range(7, 31)}
        passes = (
            count
            for count, test in tests.items()
            if test.pvalue < levels[count]
            and stats.binom.sf(np.sum(values[:count] > 0) - 1, count, 0.5)
            < (0.0095 if count < 24 else 0.031)
        )
        count = next(passes, 30)
        interval = tests[count].confidence_interval(1 - levels[count])
        assert [row["seeds"], row["low"], row["high"]] == pytest.approx([count, *interval])


@pytest.mark.parametrize("total", [0.005, 0.05, 0.3])
def test_each_look_spends_its_share_of_any_total(total):
    """Holm's correction needs the totals below 0.05, and a higher limit the looks after 30."""
    values, counts = normal(0, rows=60_000, seeds=45), np.arange(3.0, 46)
    means = values.cumsum(axis=1)[:, 2:] / counts
    variances = ((values**2).cumsum(axis=1)[:, 2:] - counts * means**2) / (counts - 1)
    bounds = stats.t.isf((levels := level_of_one_look(total, counts)) / 2, counts - 1)
    ended = np.maximum.accumulate(np.abs(means) > bounds * np.sqrt(variances / counts), axis=1)
    for count in (7, 10, 30, 45):
        allowed = total * spent_by(count)
        noise = 3.5 * np.sqrt(allowed / len(values))
        assert ended[:, count - 3].mean() == pytest.approx(allowed, abs=noise)
    np.testing.assert_allclose(allowing_for_looks(levels, counts)[4:], total)
    assert spent_by(200) == 1


def test_a_higher_limit_keeps_every_verdict_of_a_lower_one():
    differences = normal(0.6, rows=300)
    early, late = resolved(differences, 11), resolved(differences, 30)
    is_decided, columns = early["p"] < 0.05, ["difference", "low", "high", "p", "seeds"]
    assert 0 < is_decided.sum() < (late["p"] < 0.05).sum()
    assert early[is_decided][columns].equals(late[is_decided][columns])


def test_a_difference_at_the_margin_is_seldom_called_negligible():
    at_margin, none = (resolved(normal(mean, rows=1000), negligible=1) for mean in (1, 0))
    assert at_margin["is_negligible"].mean() < 0.03
    assert none["is_negligible"].mean() > 0.9
    assert (none["p"] < 0.05).mean() < 0.05
    assert (none[none["is_negligible"]][["low", "high"]].abs() < 1).all(axis=None)


def test_the_command_takes_seeds_in_rising_order_whatever_the_files(tmp_path):
    differences = normal(1, rows=3)
    scores = table_of(differences).sample(frac=1, random_state=0)
    for name, seeds in (("numbers", scores["seed"]), ("names", "run" + scores["seed"].map(str))):
        scores.assign(seed=seeds).to_csv(file := tmp_path / f"{name}.csv", index=False)
        words = "compare", file, "--by", "norm", "--baseline", "bn", "--metric", "score"
        words += ("--until-resolved",)
        rows = json.loads(fsray_command(*words, 20, "--json").stdout)
        found = pd.DataFrame(rows).set_index("table").sort_index()[["seeds", "low", "high", "p"]]
        np.testing.assert_allclose(found, resolved(differences, 20)[found.columns])
    assert "negligible" in fsray_command(*words, 20, "--negligible", 3).stdout
    refused = fsray_command(*words, 6)
    assert (refused.exit_code, "takes 7 to 200 seeds" in refused.stderr) == (2, True)


def test_a_failed_run_withholds_p_and_a_seed_that_was_never_needed_does_not():
    scores = table_of(5 + normal(0, rows=3, seeds=12))
    table, seed = (scores[name].where(scores["norm"] == "fn") for name in ("table", "seed"))
    scores.loc[(table == 0) & (seed == 11), "score"] = np.nan
    scores = scores[~((table == 1) & (seed == 2) | (table == 2) & (seed > 8))]
    rows = paired_differences(scores, ["norm", "table"], BN, 30)
    assert rows[["seeds", "missing"]].to_numpy().tolist() == [[7, 1], [7, 1], [7, 0]]
    assert rows["p"].isna().tolist() == [True, True, False]


def watched(cells, claims, most, first=3):
    record = make_record(cells, claims)
    return replace(record, heading=replace(record.heading, rounds=Rounds([*range(most)], first)))


def test_claims_close_one_by_one_under_holms_correction():
    gains = {"eurosat": 3, "isic": 0.45, "dtd": 0, "cub": 0}
    axes = {"norm": ["bn", "fn"], "target": list(gains), "shots": [5], "seed": range(30)}
    cells = make_cells(axes, lambda cell: 60 + gains[cell["target"]] * (cell["norm"] == "fn"))
    cells[150].accuracies[:] -= 1.5  # FN loses its first seed on isic
    claims = [Claim("", FN, BN, where={"target": each}) for each in gains]
    claims[3] = replace(claims[3], negligible=0.6)
    verdicts = watched(cells, claims, 30).verdicts
    assert verdicts["verdict"].tolist() == ["supported", "supported", "unresolved", "negligible"]
    assert verdicts.at[0, "seeds"] < verdicts.at[1, "seeds"] < verdicts.at[2, "seeds"] == 30
    assert "within ±0.6" in verdict_line(verdicts.loc[3])

    # The cells after a claim's last seed are of no account, so a run can leave them out.
    last = dict(zip(gains, verdicts["seeds"], strict=True))
    needed = [cell for cell in cells if cell.axes["seed"] < last[cell.axes["target"]]]
    record = watched(needed, claims, 30)
    pd.testing.assert_frame_equal(record.verdicts, verdicts)
    np.testing.assert_allclose(record.differences[["low", "p"]][:3], verdicts[["low", "p"]][:3])
    assert (record.differences["missing"] == 0).all()
    assert record.full_grid[0]["seed"].nunique() == 3
    assert f"(n={last['eurosat']})" in main_table(record).blocks[0].rows[0][1]


def test_a_failed_cell_ends_its_claim_with_no_verdict():
    axes = {"norm": ["bn", "fn"], "target": ["isic"], "shots": [5], "seed": range(5)}
    cells = make_cells(axes, lambda cell: "failed" if cell["seed"] == 4 else 60)
    (row,) = watched(cells, [Claim("", FN, BN)], 30).verdicts.to_dict("records")
    assert (row["verdict"], row["seeds"], row["missing"]) == ("unresolved", 4, 2)


def test_with_a_fixed_number_of_seeds_a_claim_can_be_negligible_too():
    samples = pd.DataFrame({"by_seed": [e + np.linspace(-0.3, 0.3, 5) for e in (0.1, 0.9, 3)]})
    rows = paired_tests(samples.assign(negligible=1))
    assert rows["is_negligible"].tolist() == [True, False, False]
    assert rows.at[0, "p"] == pytest.approx(paired_tests(samples.assign(margin=1)).at[0, "p"])
    with pytest.raises(InputError, match="Drop `negligible`"):
        Claim("", FN, BN, margin=1, negligible=1).checked(default_task())
