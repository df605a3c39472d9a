"""`fsray compare`, on files as people and programs save them."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from synthetic import fn_gains, make_cells, make_record
from typer.testing import CliRunner

from fsray import InputError, table_reading
from fsray.cli.app import app
from fsray.results.compare.comparison import compare_file
from fsray.results.compare.runs import Columns
from fsray.results.folder import as_csv

PLAIN = """norm,task,seed,accuracy
bn,café,0,60.5
bn,café,1,62.25
bn,café,2,61.0
fn,café,0,61.5
fn,café,1,64.0
fn,café,2,62.5
bn,none,0,40.5
bn,none,1,41.0
bn,none,2,39.0
fn,none,0,40.0
fn,none,1,42.0
fn,none,2,39.25
"""
HEADER, *ROWS = PLAIN.splitlines()


def with_columns(**columns):
    extra = [",".join(map(str, values)) for values in zip(*columns.values(), strict=True)]
    return "\n".join(map(",".join, zip([HEADER, *ROWS], [",".join(columns), *extra], strict=True)))


@pytest.fixture
def compare(tmp_path):
    def run(content, *options, by="norm", baseline="bn"):
        file = tmp_path / "scores"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return CliRunner().invoke(
            app, ["compare", str(file), "--by", by, "--baseline", baseline, *options]
        )

    return run


@pytest.fixture
def rows(compare):
    def run(*args, **options):
        result = compare(*args, "--json", **options)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout, parse_constant=pytest.fail)

    return run


def test_the_json_has_each_groups_paired_test(rows):
    first, second = rows(PLAIN)
    expected = stats.ttest_rel([61.5, 64, 62.5], [60.5, 62.25, 61])
    low, high = expected.confidence_interval()
    assert first == pytest.approx(
        {"task": "café", "arm": "fn", "difference": 4.25 / 3, "low": low, "high": high}
        | {"p": 1 / 8, "p_holm": 1 / 8, "worst": 1}
        | {"seeds": 3, "missing": 0, "seeds_needed": 5}
    )
    assert (second["task"], second["difference"]) == ("none", 0.25)


SAVED = {
    "excel in europe": PLAIN.replace(",", ";").replace(".", ",").encode("cp1252"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "accents as macOS keeps them": PLAIN.replace("fn,café", "fn,cafe\u0301"),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "title, blanks and a remark": f"sep=,\nOur runs,,,\n\n{PLAIN},,,\nExported on Monday\n",
    "headings for people": "\n".join(["norm , task,Seed,Accuracy (%)", *ROWS]),
    "percent signs": "\n".join([HEADER, *(f"{row}%" for row in ROWS)]),
    "joined files": "\n".join([HEADER, *ROWS[:6], HEADER, *ROWS[6:]]),
    "sorted with its header": "\n".join(sorted(PLAIN.splitlines())),
    "a comment with commas": f"{PLAIN}# run again, on Monday, with more, seeds, please\n",
    "only failures marked": with_columns(status=[""] * 12),
    "an axis that sounds like a status": with_columns(bn_state=["running"] * 12),
    "done as Ray Tune leaves it": with_columns(done=[False] * 12),
    "typed in full width": with_columns(status=["ｏｋ"] * 12).replace("64.0", "６４．０"),  # noqa: RUF001
    "seeds as floats": PLAIN.replace("fn,café,1,", "fn,café,1.0,"),
    "an index": "\n".join([f",{HEADER}", *(f"{i},{row}" for i, row in enumerate(ROWS))]),
    "other scores": with_columns(precision=[1] * 4 + [*np.linspace(0.9, 0.99, 8)], f1=range(12)),
    "timings": with_columns(took=np.arange(12) * 1.7, minutes=[3, 4, 3] * 4),
    "coarse measurements": with_columns(best=[9, 8, 9, 9, 8, 8, 8, 8, 9, 9, 9, 8]),
    "by seed and by arm": with_columns(gpu=["A", "B", "A"] * 4, size=[7, 7, 7, 5, 5, 5] * 2),
    "a few remarks": with_columns(note=["", "again", *[""] * 10], owner=["me"] * 12),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_form_of_a_file_changes_nothing(rows, form):
    assert rows(SAVED[form]) == rows(PLAIN)


def test_utf8_is_read_as_utf8_however_odd_its_text_looks(rows):
    found = rows(PLAIN.replace("café", "森林").replace("none", "湖泊"))
    assert [(row["task"], row["arm"]) for row in found] == [("森林", "fn"), ("湖泊", "fn")]


def with_status(heading, good, bad):
    """The run on line 6 has an accuracy, but did not finish."""
    return with_columns(**{heading: [good] * 4 + [bad] + [good] * 7})


@pytest.mark.parametrize(
    ("heading", "good", "bad"),
    [
        *(("status", "finished", bad) for bad in ("timeout", "OOM", "cancelled", "diverged")),
        *(("status", "done", bad) for bad in ("terminated", "disk was full", "")),
        ("Status", "FINISHED", "KILLED"),
        ("status", "TERMINATED", "ERROR"),
        ("status", "", "OOM"),
        ("State", "finished", "crashed"),
        ("state", "TrialState.COMPLETE", "TrialState.PRUNED"),
        ("Job State", "COMPLETED", "CANCELLED by 1001"),
        ("run_status", "ok", "nan loss"),
        ("outcome", "success", "early exit"),
        ("is_finished", True, False),
        ("diverged", 0, 1),
        ("exit_code", 0, 137),
        ("error", "", "CUDA is out of memory"),
    ],
)
def test_only_a_finished_run_counts_and_the_others_are_listed(rows, compare, heading, good, bad):
    content = with_status(heading, good, bad)
    first, second = found = rows(content)
    assert (first["difference"], first["seeds"], first["missing"]) == (1.25, 2, 1)
    assert (second["difference"], second["seeds"]) == (0.25, 3)
    assert rows(content.replace("64.0", "-1")) == found
    listed = f"{heading}: {bad if bad is not False else 'False'!r} (line 6)"
    assert f"missing by their {listed}".lower() in compare(content).stdout.lower()


@pytest.mark.parametrize("lost", ["fn,{},,ok", "fn,{},20,diverged", ""])
def test_no_p_is_given_for_the_survivors_unless_the_user_asks(rows, compare, lost):
    lines = [f"bn,{seed},60,ok" for seed in range(8)]
    lines += [f"fn,{seed},{61 + seed / 10},ok" for seed in range(5)]
    content = "\n".join(["norm,seed,accuracy,status", *lines, *map(lost.format, (5, 6, 7))])
    (row,), (asked,) = rows(content), rows(content, "--ignore-missing")
    assert [row[name] for name in ("p", "p_holm", "low", "seeds", "missing")] == [None] * 3 + [5, 3]
    assert "--ignore-missing" in compare(content).stdout
    assert (asked["p"], asked["missing"]) == (1 / 32, 3)


def test_fractions_are_printed_with_the_digits_that_they_need(compare):
    output = compare("norm,seed,accuracy\nbn,0,0.7\nfn,0,0.7038\nbn,1,0.6\nfn,1,0.6042").stdout
    assert output.splitlines()[2].split()[:5] == ["fn", "+0.0040", "+0.0015", "to", "+0.0065"]


@pytest.mark.parametrize(("entry", "loss"), [("0.1", -62.15), ("0.64%", -61.61)])
def test_a_run_that_learned_nothing_is_not_taken_for_a_fraction(rows, entry, loss):
    (row, _) = rows(PLAIN.replace("64.0", entry))
    assert row["difference"] == pytest.approx((1 + 1.5 + loss) / 3)


def test_a_status_in_other_words_is_refused_until_it_is_named(rows, compare):
    content = with_status("status", "fertig", "kaputt")
    refusal = compare(content)
    assert refusal.exit_code == 2
    assert all(words in refusal.stderr for words in ("no finished run", "'fertig'", "--finished"))
    assert rows(content, "--finished", "fertig") == rows(PLAIN.replace("64.0", ""))


@pytest.mark.parametrize(
    ("heading", "good", "bad"),
    [
        ("Lauf", "ok", "Timed out"),
        ("note", "", "OOM"),
        ("success", True, False),
        ("status", "", "lost"),
    ],
)
def test_a_column_that_may_hold_statuses_is_asked_about(rows, compare, heading, good, bad):
    content = with_status(heading, good, bad)
    refusal = compare(content)
    assert (refusal.exit_code, "--status COLUMN" in refusal.stderr) == (2, True)
    assert rows(content, "--status", "") == rows(PLAIN)
    without = rows(PLAIN.replace("64.0", ""))
    assert rows(content, "--status", heading, "--finished", str(good)) == without


def test_a_remark_on_a_run_without_a_result_needs_no_option(rows):
    content = with_status("note", "", "OOM").replace("64.0", "diverged")
    assert rows(content) == rows(PLAIN.replace("64.0", ""))


def test_a_column_that_is_named_as_an_axis_holds_no_statuses(rows):
    content = PLAIN.replace("task", "state").replace("café", "complete").replace("none", "pruned")
    assert [row["seeds"] for row in rows(content, "--axes", "state")] == [3, 3]


def test_a_row_that_starts_with_a_hash_counts_unless_it_is_commented_out(rows, compare):
    named = PLAIN.replace("fn,", "# 2,")
    assert rows(named) == [row | {"arm": "# 2"} for row in rows(PLAIN)]
    assert "count as rows: 5, 6, 7" in compare(named).stdout
    commented = PLAIN.replace("fn,café,1", "# fn,café,1")
    assert rows(commented) == rows(PLAIN.replace("64.0", ""))
    assert "comments them out: 6." in compare(commented).stdout


def test_an_arm_whose_name_starts_with_a_hash_is_compared(rows):
    found = rows("norm,seed,accuracy\nbn,0,60\nfn,0,61\n# 2,0,64")
    assert [(row["arm"], row["difference"]) for row in found] == [("fn", 1), ("# 2", 4)]


def test_a_seed_is_paired_only_within_one_value_of_transductive(rows):
    lines = ["bn,False,0,60", "bn,False,1,60", "fn,False,0,61", "fn,True,1,70"]
    found = rows("\n".join(["norm,transductive,seed,accuracy", *lines]))
    assert [(row["difference"], row["seeds"]) for row in found] == [(1, 1), (None, 0)]


def test_a_line_that_is_taken_for_a_remark_is_named(compare):
    content = PLAIN.replace("fn,café,1,64.0", "fn;café;1;64.0")
    assert "since they hold no result: 6." in compare(content, "--json").stderr


def test_transductive_rows_are_not_paired_with_inductive_ones(rows):
    content = PLAIN.replace("task", "transductive").replace("café", "True").replace("none", "False")
    expected = [("True", pytest.approx(4.25 / 3), 3), ("False", 0.25, 3)]
    assert [(r["transductive"], r["difference"], r["seeds"]) for r in rows(content)] == expected

    # Only its second seed was run as the baseline was.
    mixed = with_columns(transductive=[False] * 3 + [True, False, True] + [False] * 6)
    assert [(r["transductive"], r["task"], r["seeds"]) for r in rows(mixed)] == [
        ("True", "café", 0),
        ("False", "café", 1),
        ("False", "none", 3),
    ]


def test_an_arm_that_is_transductive_where_the_baseline_is_not_is_named(rows, compare):
    content = with_columns(transductive=([False] * 3 + [True] * 3) * 2, device=["cpu", "gpu"] * 6)
    assert rows(content) == rows(PLAIN)
    output = compare(content).stdout
    assert "differ from the baseline in `transductive`: fn (True)." in output
    assert "These columns are not treated as axes: transductive, device" in output


def test_how_a_row_ran_is_no_axis_beside_the_axis_transductive(rows, compare):
    # As asked for by the axis, only fn ran transductively.
    content = with_columns(ran_transductive=[False] * 3 + [True] * 3 + [False] * 6)
    content = content.replace("task", "transductive").replace("café", "True")
    content = content.replace("none", "False")
    found = rows(content)
    assert [list(row)[:2] for row in found] == [["transductive", "arm"]] * 2
    assert [(row["difference"], row["seeds"]) for row in found] == [
        (pytest.approx(4.25 / 3), 3),
        (0.25, 3),
    ]
    assert "differ from the baseline in `ran_transductive`: fn (True)." in compare(content).stdout
    by_it = rows(content, by="transductive", baseline="False")
    assert [(*list(row)[:2], row["seeds"]) for row in by_it] == [("norm", "arm", 3)] * 2


def test_an_axis_without_a_heading_is_kept(rows):
    assert [row["column 2"] for row in rows(PLAIN.replace("task", ""))] == ["café", "none"]


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_ROWS", 11, "rows, more than the limit of 11"),
        ("MAX_COLUMNS", 3, "4 columns, more than the limit of 3"),
        ("MAX_ENTRIES", 47, "(rows times columns), more than the limit of 47"),
    ],
)
def test_a_table_past_a_limit_is_refused(compare, monkeypatch, limit, value, words):
    monkeypatch.setattr(table_reading, limit, value)
    for content in (PLAIN, pd.read_csv(io.StringIO(PLAIN)).to_parquet()):
        result = compare(content)
        assert (result.exit_code, words in result.stderr) == (2, True)


def test_a_text_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table_reading.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="limit of 1 GB"):
        compare_file(tmp_path / "huge.csv", Columns(["norm"]), ["bn"])


def test_fsrays_own_files_give_the_runs_own_differences(rows):
    lost = {"norm": "fn", "target": "isic", "shots": 1, "seed": 0}
    record = make_record(make_cells(mean=lambda cell: "failed" if cell == lost else fn_gains(cell)))
    expected = record.differences.rename(columns={"norm": "arm"})
    assert expected["missing"].sum() == 1
    for content in (as_csv(record.frame), record.episodes.to_parquet()):
        found = pd.DataFrame(rows(content)).drop(columns="seeds_needed")
        assert list(found)[:3] == ["target", "shots", "arm"]
        pd.testing.assert_frame_equal(found, expected[list(found)])


def test_arms_can_be_numbers_or_several_columns(rows):
    by_rate = PLAIN.replace("bn,", "1e-3,").replace("fn,", "0.01,")
    assert [row["arm"] for row in rows(by_rate, baseline="0.001")] == [0.01, 0.01]
    both = rows(PLAIN, by="norm,task", baseline="bn,café")
    assert [row["arm"] for row in both] == ["fn/café", "bn/none", "fn/none"]


def test_two_ways_to_pair_the_rows_are_refused(rows, compare):
    content = with_columns(gpu=list("AAABBBBBBAAA"))
    assert "--axes task or --axes gpu" in compare(content).stderr
    assert rows(content, "--axes", "task") == rows(PLAIN)


@pytest.mark.parametrize(
    "content",
    [
        with_columns(gpu=list("ABA") * 4) + "\nfn,café,0,70,B",
        with_columns(minutes=[3, 4, 3, 4, 4, 3] * 2) + "\nfn,café,1,70,3\nbn,none,0,40,4",
        with_columns(took=[9, 8, 7, 9, 6, 5, 4, 3, 2, 1, 3, 1])
        .replace("café", "x")
        .replace("none", "x"),
    ],
    ids=["a device by seed", "a coarse timing", "everything twice"],
)
def test_what_only_tells_a_repeated_run_from_its_twin_is_no_axis(compare, content):
    refusal = compare(content)
    assert refusal.exit_code == 2
    assert re.search("repeats line.*--axes", refusal.stderr)


@pytest.mark.parametrize(
    ("lacking", "seeds"),
    [
        ("fn,café,1", [2, 3]),
        ("none,2", [3, 2]),
        ("fn,none", [3]),
        ("none,[12]", [3, 1]),
        ("fn,café,1|bn,none,1", [2, 2]),
    ],
)
def test_a_grid_that_lacks_rows_needs_no_option(rows, lacking, seeds):
    content = "\n".join(line for line in PLAIN.splitlines() if not re.search(lacking, line))
    assert [row["seeds"] for row in rows(content)] == seeds


def test_data_sets_with_seeds_of_their_own_are_not_pooled(rows):
    content = PLAIN.replace("task", "dataset").replace("none,", "none,1")
    assert [(row["dataset"], row["seeds"]) for row in rows(content)] == [("café", 3), ("none", 3)]


def losses(scale=1.0, shift=0.0, gains=(0.11, 0.12, 0.13, 0.14, 0.15, 0.16)):
    """Six seeds, in each of which fn has the lower loss."""
    lines = [
        f"{norm},{seed},{(seed + shift - (gain if norm == 'fn' else 0)) * scale!r}"
        for seed, gain in enumerate(gains)
        for norm in ("bn", "fn")
    ]
    return "\n".join(["norm,seed,loss", *lines])


@pytest.mark.parametrize(("scale", "shift"), [(1, -3), (1e-12, 1), (1e9, 1), (1, 5000.0001)])
def test_a_metric_may_have_any_scale(rows, scale, shift):
    (row,) = rows(losses(scale, shift), "--metric", "min:loss")
    low, high = stats.ttest_1samp(-np.arange(11, 17) / 100, 0).confidence_interval()
    found = [row[name] / scale for name in ("difference", "low", "high")]
    assert [*found, row["p"]] == pytest.approx([-0.135, low, high, 1 / 64])


@pytest.mark.parametrize(
    ("metric", "verdict"), [("min:loss", "better"), ("max:loss", "worse"), ("loss", "lower")]
)
def test_the_verdict_follows_the_metrics_direction(compare, metric, verdict):
    words = compare(losses(1e-4), "--metric", metric).stdout.splitlines()[2].split()
    assert (words[1], words[-1]) == ("−1.35e−05", verdict)


def test_an_infinite_loss_is_a_failed_run(rows):
    (row,) = rows(losses() + "\nbn,9,1\nfn,9,inf", "--metric", "min:loss")
    assert (row["p"], row["missing"]) == (None, 1)


def test_a_separator_of_thousands_is_not_taken_for_a_decimal_mark(rows, compare):
    content = "norm;seed;steps\nbn;0;1,250\nfn;0;{}"
    for unclear in (content.format("980"), content.format("980,5").replace("1,", "1.")):
        assert "line 2: the steps" in compare(unclear, "--metric", "steps").stderr
    assert rows(content.format("1,5"), "--metric", "steps")[0]["difference"] == 0.25
    for clear in ("1,234,567.5", "1.234.567,5", "1\xa0234\xa0567,5"):
        (row,) = rows(content.replace("1,250", "0").format(clear), "--metric", "steps")
        assert row["difference"] == 1234567.5


@pytest.mark.parametrize("others", [{}, {"accuracy": 1, "run_id": "", "preset": "demo"}])
def test_the_cells_of_a_function_need_only_the_arms(rows, others):
    cells = pd.DataFrame(
        {"act": act, "p": p, "seed": seed, "status": "finished"}
        | {"rmse": 900 + seed + (p * (1 + seed) if act == "gelu" else 0), "size": 2 * p, **others}
        for act in ("relu", "gelu")
        for p in (1, 2)
        for seed in range(5)
    )
    cells.loc[19, ["status", "rmse", "size"]] = "failed", None, None
    found = rows(cells.to_csv(index=False), by="act", baseline="relu")
    assert [(row["p (axis)"], row["difference"], row["p"]) for row in found] == [
        (1, 3, pytest.approx(1 / 32)),
        (2, 5, None),
    ]


def test_axes_can_be_named(rows):
    (first, _) = rows(with_columns(gpu=["A"] * 12), "--axes", "gpu,task")
    assert list(first)[:3] == ["gpu", "task", "arm"]


def test_the_table_says_what_is_missing_and_what_was_ignored(compare):
    content = with_columns(took=range(12)).replace("64.0", "#N/A").replace("62.5", "")
    output = compare(content).stdout
    for words in (
        "1 of 3",
        "with one seed nothing follows",
        "These columns are not treated as axes: took",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "needs a header with `seed` and the column of --by"),
        (PLAIN.replace("seed", "fold"), "It starts: 'norm,task,fold,accuracy'"),
        (PLAIN.replace("accuracy", "score"), "--metric COLUMN, one of: norm, task, seed, score"),
        (PLAIN.replace("64.0", '"64.0'), "line 6, has a quote that is not closed"),
        (HEADER, "a header and no rows"),
        (b"PK\x03\x04 a workbook", "Save the sheet as CSV"),
        (with_columns(finished=[False] * 12), "no finished run"),
        (b"PAR1 cut short", "damaged Parquet"),
        (PLAIN.replace("norm", "layer"), "no column 'norm', only layer, task"),
        (PLAIN.replace("bn,", "batch,"), "Unknown norm 'bn'"),
        (PLAIN.replace("64.0", "64 ± 1"), "line 6: the accuracy '64 ± 1' is not a number"),
        (PLAIN.replace("64.0", "-1"), "not between 0 and 100"),
        (PLAIN.replace("64.0", "64,5"), "line 6, has more fields"),
        (PLAIN.replace("64.0", "0.64").replace("61.5", "61.5%"), "Use one scale"),
        (PLAIN.replace("64.0", "0.64"), "line 6: the accuracy '0.64' looks like a fraction"),
        ('{"args": {"norm": "bn", "seed": 0}, "accuracy": 60}', "holds JSON"),
        (PLAIN.replace("fn,café,1", ",café,1"), "line 6, has no 'norm'"),
        (PLAIN.replace("fn,café,1", "FN,café,1"), "'FN' where others have 'fn'"),
        (PLAIN.replace("fn,café,1", "fn.,café,1"), "Use one spelling"),
        (PLAIN + "bn,café,mean,61\nfn,café,mean,62", "is no seed"),
        (PLAIN + "fn,café,1,70", "line 14, repeats line 6"),
        (with_columns(took=range(12)) + "\nfn,café,1,70,99", "line 14, repeats line 6"),
        (with_columns(day=["Mon"] * 12) + "\nfn,café,1,70,Tue", "line 14, repeats line 6"),
        ("norm,seed,accuracy\nbn,0,60\nfn,1,61", "shares a seed with bn"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(compare, content, cause):
    result = compare(content, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("norm,task,params.seed,metrics.accuracy", ()),
        ("norm,task,config/seed,Accuracy", ()),
        ("norm,task,params_seed,value", ("--accuracy", "value")),
        ("norm,task,Fold,metrics.top1", ("--accuracy", "top1", "--seed", "fold")),
    ],
)
def test_seed_and_accuracy_under_the_headings_of_exports(compare, header, options):
    content = "\n".join([header, *ROWS, header])
    assert compare(content, "--json", *options).stdout == compare(PLAIN, "--json").stdout
    if options:
        assert re.search("--(metric|seed) COLUMN", compare(content).stderr)


def test_a_named_column_wins_over_the_one_called_accuracy(compare):
    content = with_columns(val=range(12)).replace("accuracy,val", "test,accuracy")
    assert (
        compare(content, "--json", "--accuracy", "test").stdout == compare(PLAIN, "--json").stdout
    )
    assert "'tset'" in compare(content, "--accuracy", "tset").stderr
    twice = content.replace("test,accuracy", "metrics.accuracy,params.accuracy")
    assert "Choose with --metric" in compare(twice).stderr
