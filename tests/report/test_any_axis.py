"""Any setting can be an axis, and one that does nothing is never evidence."""

import io
from dataclasses import replace

import pandas as pd
import pytest
from helpers import BRIEF, TINY
from synthetic import make_cells, make_record, verdict_line

from fsray import Claim, InputError, Study
from fsray.fewshot import register
from fsray.fewshot.parts.values import default_settings, field_of, parse_value
from fsray.report.exhibits.main_table import main_table
from fsray.results.folder import as_csv
from fsray.results.record_files import record_files

OTHER_VALUES = (False, True, 9, 10, 0.25, 0.75, 1.5, "fn")
STANDING = {"target": ["eurosat"], "shots": [5], "seed": [0, 1, 2]}


def two_values(key, default):
    named = getattr(field_of(key).annotation, "__args__", ())
    for value in (*(each for each in named if isinstance(each, str | int)), *OTHER_VALUES):
        try:
            if (parsed := parse_value(key, value)) != default:
                return [default, parsed]
        except InputError:
            continue
    raise AssertionError(f"{key} needs a second value here.")


def test_every_setting_labels_its_rows_and_gets_its_difference():
    @register.head
    def accuracy(support, labels, query, p: float = 0.5, status: str = "a", seed: int = 0): ...

    settings = {key: each for key, each in default_settings().items() if key != "seed"}
    assert {"transductive", "episodes", "accuracy.p"} <= settings.keys()
    for key, default in settings.items():
        first, second = two_values(key, default)
        axes = {key: [first, second]} | {k: v for k, v in STANDING.items() if k != key}
        cells = make_cells(axes, lambda cell, key=key, at=second: 50 + 20 * (cell[key] == at))
        record = make_record(cells, [Claim("", {key: second}, {key: first})], {key: first})

        stored = pd.read_parquet(io.BytesIO(record_files(record)["episodes.parquet"]))
        for frame in (record.frame, stored, pd.read_csv(io.BytesIO(as_csv(record.frame)))):
            means = frame.groupby(frame[key].map(str), sort=False)["accuracy"].mean()
            assert means.round(-1).to_dict() == {str(first): 50, str(second): 70}, key
        for frame in (record.differences, record.verdicts):
            assert frame["difference"].tolist() == [pytest.approx(20, abs=1)], key
        assert record.effects["term"].tolist() == [key]
        assert main_table(record).blocks


@pytest.fixture(scope="module")
def study():
    on, off = {"transductive": True}, {"transductive": False}
    maml, linear = {"method": "maml"}, {"method": "baseline"}
    return Study(
        "idle",
        presets={"demo": TINY | BRIEF | {"seed": [0, 1]}},
        axes={"method": ["baseline", "maml"], "transductive": [False, True]},
        baseline=off,
        claims=[
            Claim("No matter to a linear head", on, off, where=linear, margin=1),
            Claim("It helps", on, off),
            Claim("It helps MAML", on, off, where=maml),
        ],
    )


@pytest.fixture(scope="module")
def results(study, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return study.run(data=data, out=out, in_process=True, progress=False)


def test_the_axis_says_what_was_asked_for_and_the_mark_what_was_done(results):
    columns = ["method", "transductive", "ran_transductive"]
    assert pd.read_csv(results.folder / "cells.csv")[columns].values.tolist()[::2] == [
        ["baseline", False, False],
        ["baseline", True, False],
        ["maml", False, False],
        ["maml", True, True],
    ]


def test_arms_of_one_computation_are_no_evidence(results):
    idle, mixed, maml = results.claims.to_dict("records")
    assert (idle["verdict"], pd.isna(idle["p"])) == ("unresolved", True)
    assert "The two arms are one computation" in verdict_line(idle)
    assert mixed["difference"] == maml["difference"] != 0
    assert "2 pairs of cells are one computation and are left out" in verdict_line(mixed)
    assert results.differences.set_index("method")["p"].isna()["baseline"]
    assert any("transductive does nothing with method=baseline" in n for n in results.table.notes)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"method": "adam_head", "head.lr": [0.1, 1]}, "The axis head.lr does nothing: no stage"),
        (
            {"method": ["baseline", "adam_head"], "head.lr": [0.1, 1]},
            "nothing with method=adam_head:",
        ),
        (
            {"method": ["baseline", "adabn_fine_affine", "adabn+fine_affine"]},
            "The values adabn_fine_affine, adabn+fine_affine of method mean the same.",
        ),
        ({"head.lr": [0.1, 1], "norm": ["bn", "fn"]}, None),
    ],
)
def test_planning_names_an_axis_that_does_nothing(settings, warning, data, tmp_path):
    plan = Study("idle", presets={"demo": TINY | settings}).plan(data=data, out=tmp_path)
    assert [warning in each for each in plan["warnings"]] == [True] * bool(warning)


def alike_in_both_norms(change):
    cells = make_cells({"norm": ["bn", "fn"], **STANDING})
    return [
        replace(cell, accuracies=change(cells[at % 3].accuracies, cell.axes["norm"]))
        for at, cell in enumerate(cells)
    ]


def test_nor_are_arms_whose_keys_differ_by_a_setting_that_was_never_read():
    arms = {"norm": "fn"}, {"norm": "bn"}
    claims = [Claim("", *arms, margin=1), Claim("", *arms, metric="train_flops", margin=1)]
    verdicts = make_record(alike_in_both_norms(lambda each, _: each), claims).verdicts
    assert verdicts["verdict"].tolist() == ["unresolved", "supported"]
    assert "one computation" in verdicts.at[0, "remarks"]


@pytest.mark.parametrize(
    "change",
    [lambda each, norm: each[::-1] if norm == "fn" else each, lambda each, _: 0 * each + 100],
    ids=["in another order", "perfect"],
)
def test_equal_means_of_different_computations_support_no_margin(change):
    claim = Claim("", {"norm": "fn"}, {"norm": "bn"}, margin=1)
    (row,) = make_record(alike_in_both_norms(change), [claim]).verdicts.to_dict("records")
    assert (row["verdict"], row["difference"]) == ("unresolved", pytest.approx(0))
    assert "the very same results" in verdict_line(row)
