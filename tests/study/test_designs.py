"""Studies that are no full grid, and the one that `fsray new` writes."""

import pytest
from helpers import BRIEF, TINY, fsray_command, run_without_ray

from fsray import Claim, InputError, Study
from fsray.cli.study_files import load_study

SMALLEST = TINY | BRIEF | {"seed": [0, 1]}
AXES = {"norm": ["bn", "fn", "bn_beta"], "method": ["baseline", "adabn"], "head.lr": [0.01, 0.1]}
ARMS = {"plain": {}, "fn + adabn": {"norm": "fn", "method": "adabn"}, "long": {"head.epochs": 6}}


def points(study, overrides=()):
    return [tuple(point.values())[:-3] for point in study._grid("demo", overrides).points()]


def run(study, data, out):
    grid = study._grid("demo")
    for point in grid.points():
        run_without_ray(data, out / "store", grid.settings(point))
    return study.run(data=data, out=out)


def test_one_change_at_a_time_is_compared_with_the_baseline(data, tmp_path):
    options = {"axes": AXES, "one_at_a_time": True, "presets": {"demo": SMALLEST}}
    study = Study("ablate", baseline={"head.lr": 0.1}, **options)
    assert points(study, {"seed": 0}) == [
        ("bn", "baseline", 0.01),
        ("bn", "baseline", 0.1),
        ("bn", "adabn", 0.1),
        ("fn", "baseline", 0.1),
        ("bn_beta", "baseline", 0.1),
    ]
    with pytest.raises(InputError, match="No cell is within one change"):
        points(study, ["norm=fn", "method=adabn"])

    results = run(study, data, tmp_path)
    means = results.cells.groupby(list(AXES))["accuracy"].mean()
    differences = results.differences.set_index(list(AXES))["difference"]
    assert differences.to_dict() == pytest.approx(
        (means - means["bn", "baseline", 0.1]).drop(("bn", "baseline", 0.1)).to_dict()
    )


def test_named_arms_are_an_axis_whose_first_value_is_the_baseline(data, tmp_path):
    claim = Claim("Both help", {"arm": "fn + adabn"}, {"arm": "plain"})
    study = Study("named", arms=ARMS, claims=[claim], presets={"demo": SMALLEST})
    results = run(study, data, tmp_path)
    assert results.cells["arm"].unique().tolist() == list(ARMS)
    assert results.differences["arm"].tolist() == ["fn + adabn", "long"]
    assert results.claims["difference"][0] == pytest.approx(results.differences["difference"][0])
    assert "Arm long: head.epochs=6." in (results.folder / "table.md").read_text()
    assert (
        study.plan(set=["arm=long"], data=data, out=tmp_path)["stages"]["evaluate"]["cached"] == 2
    )
    compared = fsray_command(
        "compare", results.folder / "cells.csv", "--by", "arm", "--baseline", "plain"
    )
    assert "fn + adabn" in compared.stdout
    with pytest.raises(InputError, match="Did you mean 'long'"):
        study.plan(set=["arm=lng"], out=tmp_path)


def test_new_writes_a_study_that_plans_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert fsray_command("new", "first").exit_code == 0
    plan = load_study("first.py").plan()
    assert (plan["cells"], plan["problems"]) == (48, [])
    (tmp_path / "first.py").write_text("mine")
    for name, cause in {"first": "File exists", "a b": "letters", "torch": "hide"}.items():
        refused = fsray_command("new", name)
        assert refused.exit_code == 2
        assert cause in refused.stderr
    assert (tmp_path / "first.py").read_text() == "mine"
