"""A ratio of seconds has an interval, and is only of seconds that were taken alike."""

from functools import partial

import numpy as np
import pytest
from helpers import TINY
from scipy import stats
from synthetic import AXES, ORIGIN, make_cells, make_record, stage

from fsray import Claim, Study
from fsray.fewshot.exhibits import costs
from fsray.report.exhibits.main_table import main_table

FN, BN = {"norm": "fn"}, {"norm": "bn"}
ONE_TASK = AXES | {"target": ["isic"], "shots": [1]}
SLOWER = [1.9, 2.2, 2.0, 2.1, 2.05]
CLAIMS = [Claim("", FN, BN, metric=name) for name in ("adaptation_overhead", "eval_seconds")]


def timed(seconds, kind, *identity, **origin):
    made = ORIGIN.model_copy(update={"run": "first"} | origin)
    return stage(kind, *identity, seconds=seconds, flops=10, provenance=made)


def record_of(fn, bn=lambda seed: [timed(1, "evaluate", "bn", seed)], axes=ONE_TASK):
    def stages(point):
        return (fn if point["norm"] == "fn" else bn)(point["seed"])

    return make_record(make_cells(axes, stages=stages, baseline=BN, episodes=2), CLAIMS)


def slower(seed, **origin):
    return [timed(SLOWER[seed], "evaluate", "fn", seed, **origin)]


def shown(table):
    """The last arm's ratio and interval."""
    row = dict(zip(table.blocks[0].header, table.blocks[0].rows[-1], strict=True))
    return row["time"], row.get("time, 95%")


def test_a_ratio_has_the_t_interval_of_its_logarithms_wherever_it_is_shown():
    record = record_of(slower, axes=ONE_TASK | {"seed": range(5)})
    low, high = np.exp(stats.ttest_1samp(np.log(SLOWER), 0).confidence_interval())
    expected = f"{stats.gmean(SLOWER):.2f}×", f"{low:.2f} to {high:.2f}"
    assert shown(main_table(record)) == expected
    (table,) = costs.cost_table(record)
    assert tuple(table.blocks[0].rows[1][4:6]) == expected
    (chart,) = costs.accuracy_against_cost(record)
    bars = [lines.get_segments()[0][:, 0].tolist() for lines in chart.figure.axes[1].collections]
    assert pytest.approx([low, high]) in bars
    assert record.verdicts["verdict"].tolist() == ["supported"] * 2


def test_identical_work_on_a_noisy_clock_seldom_reads_as_a_difference():
    from fsray.results.cells import time_ratio

    random, found = np.random.RandomState(0), []
    for _ in range(200):
        seconds = random.lognormal(sigma=0.3, size=(2, 4))

        def stages(point, seconds=seconds):
            norm, seed = point["norm"], point["seed"]
            return [timed(seconds[int(norm == "fn"), seed], "evaluate", norm, seed)]

        arm = make_cells(ONE_TASK | {"norm": ["fn"]}, stages=stages, baseline=BN, episodes=2)
        found.append(time_ratio(arm, "adaptation_overhead"))
    rate = np.mean([not each.interval[0] < 1 < each.interval[1] for each in found])
    print(f"ratios of time: the interval misses 1 in {rate:.1%}")
    assert 0.01 < rate < 0.09
    assert np.median([each.value for each in found]) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    "origin", [{"run": "later"}, {"run": ""}, {"sharing": 7}, {"threads": 7}, {"device": "H100"}]
)
def test_seconds_that_were_not_taken_alike_give_no_ratio_and_no_verdict(origin):
    record = record_of(partial(slower, **origin))
    assert record.frame["adaptation_overhead"].isna().tolist() == [False] * 4 + [True] * 4
    assert record.verdicts["verdict"].tolist() == ["unresolved"] * 2
    assert record.verdicts["remarks"].str.contains("4 of its 4 pairs .* not timed alike").all()
    assert shown(table := main_table(record)) == ("", "")
    assert "were not timed alike" in " ".join(table.notes)


def test_a_seed_that_a_stop_divided_costs_only_its_own_ratio():
    record = record_of(lambda seed: slower(seed, run="later" if seed == 3 else "first"))
    value, interval = shown(main_table(record))
    assert (value, interval[-5:]) == (f"{stats.gmean(SLOWER[:3]):.2f}×", ", n=3")
    assert record.verdicts["verdict"].tolist() == ["unresolved"] * 2


def test_episodes_added_later_to_both_arms_are_alike():
    def stages(norm, seed):
        later = {"run": "later", "sharing": 7}
        return [timed(1, "features", norm, seed), timed(1, "evaluate", norm, seed, **later)]

    record = record_of(partial(stages, "fn"), partial(stages, "bn"))
    assert record.frame["adaptation_overhead"].tolist() == [1] * 8


@pytest.mark.parametrize(("host", "is_alike"), [(ORIGIN.host, True), ("another", False)])
def test_a_study_timed_alone_compares_across_commands_on_one_machine(host, is_alike):
    record = record_of(partial(slower, run="later", alone=True, host=host))
    assert record.frame["adaptation_overhead"].notna().all() == is_alike


def test_a_stage_that_serves_all_seeds_is_one_timing():
    def stages(norm, seed):
        features = timed(15 if norm == "fn" else 10, "features", norm)
        return [features, timed(SLOWER[seed] / 100, "evaluate", norm, seed)]

    record = record_of(partial(stages, "fn"), partial(stages, "bn"))
    assert record.verdicts["verdict"].tolist() == ["unresolved"] * 2
    assert record.verdicts["remarks"].str.contains("timed once").all()
    assert shown(main_table(record)) == ("1.50×", "timed once")


def test_one_seed_is_one_timing():
    record = record_of(slower, axes=ONE_TASK | {"seed": [0]})
    assert shown(main_table(record)) == ("1.90×", "timed once")


@pytest.mark.parametrize("timed_alone", [False, True])
def test_an_arm_that_a_later_command_adds(data, tmp_path, timed_alone):
    presets = {"demo": TINY | {"seed": [0, 1]}}
    study = Study("timed", presets=presets, baseline=BN, timed_alone=timed_alone)
    run = partial(study.run, data=data, out=tmp_path, in_process=True)
    assert run(set={"norm": ["bn", "fn"]}).cells["adaptation_overhead"].notna().all()
    cells = run(set={"norm": ["bn", "fn", "bn_beta"]}).cells
    assert cells["adaptation_overhead"].notna().tolist() == [True] * 4 + [timed_alone] * 2
    assert cells["adaptation_flops_overhead"].notna().all()
