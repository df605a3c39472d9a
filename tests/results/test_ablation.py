"""Ablations with planted effects."""

import itertools
import math
from dataclasses import replace
from statistics import fmean
from typing import Annotated

import numpy as np
import pandas as pd
import pytest

from fsray import Component, InputError, Range, Search, Study
from fsray.report.exhibits.ablation import sensitivity_curves, which_matter, with_check_marks
from fsray.report.exhibits.main_table import main_table
from fsray.results.cells import CellResult
from fsray.results.contrasts import Contrast
from fsray.results.folder import result_files, rewrite_results
from fsray.results.record import StudyRecord
from fsray.stats.paired import paired_tests
from fsray.study.places import Places
from fsray.tracking.addresses import default_uri
from fsray.tracking.tracker import open_client
from tests.synthetic import MANIFEST

pytestmark = pytest.mark.filterwarnings("error:The report lacks")


def train(seed, a=True, b=True, c=True, d=True, e=True, f=True, g=True, lr=0.01, size=1.0):
    noise = np.random.default_rng([seed, a, b, c, d]).normal(0, 0.1)
    loss = 10 - 3 * (a or b) - c * size + (math.log10(lr) + 2) ** 2 + noise
    return {"score": -loss, "loss": loss, "val": loss}


def study_of(components, seeds=6, **more):
    more = {"metric": "score", "axes": {"seed": range(seeds)}} | more
    return Study("parts", function=train, components=components, **more)


def planted(study, truth, noise=0.0, seed=0):
    """Each run has its own noise. One whose truth is None fails."""
    grid, rng, cells = study._grid("demo"), np.random.default_rng(seed), []
    heading = study._heading("demo", grid)
    for at, axes in enumerate(grid.points()):
        cell = CellResult(axes, settings := grid.settings(axes), str(at), "failed")
        if (value := truth(settings)) is not None:
            facts = {"metrics": {heading.metric.name: value + rng.normal(0, noise)}}
            stage = MANIFEST.model_copy(update={"key": str(at), "facts": facts})
            cell = replace(cell, status="finished", stages=[stage])
        cells.append(cell)
    return StudyRecord(heading, cells)


def of_measure(record, measure):
    return record.findings.components.query("measure == @measure").set_index("component")


def repeated_tests(study, truth, repeats, seeds):
    """Every effect, in many studies of so many seeds."""
    record = planted(replace(study, axes={"seed": range(repeats * seeds)}), truth, noise=1)
    ablation, metric = record.heading.ablation, record.heading.metric
    for effect in [*ablation.effects(metric), *ablation.interactions(metric)]:
        by_seed = Contrast.of(effect, record.cells).sample["by_seed"].reshape(repeats, seeds)
        yield effect, paired_tests(pd.DataFrame({"by_seed": list(by_seed)}))


def tangled(s):
    return s["a"] + 2 * s["b"] * s["c"] - 3 * (s["a"] or s["d"]) + 5 * s["a"] * s["b"] * s["d"]


@pytest.mark.parametrize("needs", [[], ["a"]])
def test_shapley_shares_equal_the_mean_over_all_orders(needs):
    components = {e: {e: False} for e in "abc"} | {"d": Component({"d": False}, needs=needs)}
    record = planted(study_of(components, design="factorial"), tangled)
    orders = [
        e for e in itertools.permutations("abcd") if all(e.index(n) < e.index("d") for n in needs)
    ]

    def worth(on):
        return tangled({name: name in on for name in "abcd"})

    expected = [
        fmean(worth(e[: e.index(name) + 1]) - worth(e[: e.index(name)]) for e in orders)
        for name in "abcd"
    ]
    assert list(of_measure(record, "shapley")["difference"]) == pytest.approx(expected, abs=1e-12)


def test_each_measure_is_with_minus_without_in_its_own_rows():
    record = planted(study_of(list("abcd"), design="factorial"), tangled)
    found = {e: list(of_measure(record, e)["difference"]) for e in ("removed", "added", "ladder")}
    assert found == {"removed": [6, 7, 2, 5], "added": [-2, 0, 0, -3], "ladder": [-2, 0, 2, 5]}
    assert list(of_measure(record, "average")["difference"]) == [0.75, 2.25, 1, -0.25]
    assert list(record.findings.interactions["difference"]) == [2.5, 0, 5.5, 2, 2.5, 0]


def test_a_design_that_has_a_fractions_rows_by_chance_gives_no_confounded_average():
    record = planted(study_of(list("abc"), design="add_one_in"), lambda s: s["b"] * s["c"], 0.1)
    assert set(record.findings.components["measure"]) == {"added"}


def test_intervals_cover_the_planted_effects():
    def truth(s):
        return s["a"] + 2 * s["b"] * s["c"] + 10 * math.sin(s["seed"])

    study = study_of(list("abc"), design="factorial")
    exact, covered = planted(study, truth).findings, {}
    known = exact.components.set_index(["measure", "component"])["difference"].to_dict()
    known |= {("interaction", f"{a} × {b}"): e for a, b, e, *_ in exact.interactions.to_numpy()}
    for effect, tests in repeated_tests(study, truth, repeats=400, seeds=5):
        size = known[effect.family, effect.text]
        covered.setdefault(effect.family, []).extend((tests.low < size) & (size < tests.high))
    print(shares := {family: fmean(each) for family, each in covered.items()})
    assert len(shares) == 6
    assert all(0.93 <= each <= 0.97 for each in shares.values())


def test_the_fraction_is_as_precise_as_leaving_one_out_from_under_half_the_runs():
    def truth(s):
        return sum(at * s[name] for at, name in enumerate("abcdefg"))

    errors = {}
    for design, seeds in {"leave_one_out": 12, "fractional": 4}.items():
        study = study_of(list("abcdefg"), design=design)
        assert len(study._grid("demo").axes["arm"]) == 8
        found = enumerate(repeated_tests(study, truth, 100, seeds))
        errors[design] = fmean(((e.difference - at) ** 2).mean() for at, (_, e) in found) ** 0.5
    print(errors)
    assert errors["fractional"] < errors["leave_one_out"]


@pytest.mark.parametrize(
    ("design", "words"),
    [
        ("factorial", "a and b can stand in for each other"),
        (["leave_one_out", "add_one_in"], "a and b help alone, and little in the full method"),
        ("leave_one_out", "look useless here; `factorial` shows them"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_redundant_pair_is_named(design, words, sign):
    study = study_of(list("abcd"), design=design, metric="score" if sign > 0 else "min:score")
    record = planted(study, lambda s: sign * (3 * (s["a"] or s["b"]) + s["c"] - s["d"]), 0.2)
    assert words in " ".join(which_matter(record))
    verdicts = list(of_measure(record, "removed")["verdict"])
    assert verdicts == ["unresolved", "unresolved", "helps", "hurts"]


def test_components_that_add_up_or_do_nothing_are_not_called_redundant():
    study = study_of(list("abcd"), design="factorial")
    for seed in range(3):
        record = planted(study, lambda s: s["a"] + s["b"], 0.2, seed)
        assert "stand in" not in " ".join(which_matter(record))


def test_an_effect_that_lacks_a_cell_has_no_figure_and_no_verdict():
    def truth(s):
        return None if s["arm"] == "no a" and s["seed"] == 3 else s["a"] + s["b"]

    record = planted(study_of(["a", "b"], seeds=9), truth, 0.1)
    rows = of_measure(record, "removed")
    assert list(rows["verdict"]) == ["unresolved", "helps"]
    assert rows.loc["a", ["difference", "low", "high", "p_holm"]].isna().all()
    table = with_check_marks(record, main_table(record)).blocks[0]
    assert table.rows[0][:4] == ["", "✓", "failed 1/9", "\N{EN DASH}"]


def test_a_component_is_taken_out_with_those_that_need_it_and_measured_without_them():
    components = {"a": {"a": False}, "b": Component({"b": False}, needs=["a"]), "c": {"c": False}}
    record = planted(study_of(components), lambda s: s["a"] + 2 * s["b"] + 4 * s["c"])
    assert record.values["arm"] == ["only c", "no b", "no c", "full"]
    assert list(of_measure(record, "removed")["difference"]) == [1, 2, 4]


def test_set_changes_the_full_method_and_not_what_takes_a_component_out():
    grid = study_of({"c": {"size": 0}})._grid("demo", {"size": 2})
    assert {e["arm"]: grid.settings(e)["size"] for e in grid.points()} == {"no c": 0, "full": 2}


@pytest.mark.parametrize(
    ("components", "more", "words"),
    [
        ({"x": {"size": 0}, "y": {"size": 2}}, {}, "x and y both set size"),
        (["a"], {"settings": {"a": False}}, "has a=False already"),
        (["a"], {"axes": {"a": [True, False]}}, "a is an axis"),
        (["a"], {"design": "leave_on_out"}, "leave_one_out"),
        (["a"], {"arms": {"x": {}}}, "leave out `arms`"),
        ({"x": Component({"a": False}, needs=["y"]), "y": {"b": False}}, {}, "declared before"),
        ({"x": False}, {}, "settings that take it out"),
        (["nothing"], {}, "nothing"),
        ((), {"design": "ladder"}, "with `components`"),
        ((), {"sensitivity": {"a": [False]}}, "other numbers for a"),
    ],
)
def test_an_ablation_without_a_meaning_is_refused(components, more, words, tmp_path):
    with pytest.raises(InputError, match=words):
        study_of(components, **more).plan(out=tmp_path)


def test_the_plan_gives_each_designs_cost_and_what_the_fraction_confounds(tmp_path):
    plan = study_of(list("abcde"), design=["leave_one_out", "ladder"]).plan(out=tmp_path)
    assert [each["cells"] for each in plan["designs"]] == [36, 42, 36, 192, 48]
    assert plan["cells"] == 60  # they share two rows
    confounds = plan["designs"][-1]["confounds"]
    study = study_of(list("abcde"), design="fractional")
    for pair in itertools.combinations("abcde", 2):
        record = planted(replace(study, axes={}), lambda s, pair=pair: s[pair[0]] == s[pair[1]])
        biased = set(of_measure(record, "average").query("difference != 0").index)
        assert biased == {name for name, pairs in confounds.items() if pair in pairs}


def test_no_search_moves_a_setting_of_a_component_that_is_off(tmp_path):
    search = Search({"lr": Range(1e-3, 1, log=True), "size": Range(0.5, 2.0)}, metric="min:val")
    components = {"c": Component({"c": False}, owns=["size"]), "rate": {"lr": 1.0}}
    study, places = study_of(components, search=search), Places.of(None, tmp_path, None)
    found = study._planner("demo", (), places, print, False).searches.objectives
    spaces = {each.cells[0]["arm"]: list(each.search.parsed) for each in found}
    assert spaces == {"no c": ["lr"], "no rate": ["size"], "full": ["lr", "size"]}


def stepped(
    seed, steps: Annotated[int, Range(0, 9)] = 3, rate: Annotated[float, Range(0, 1)] = 0.5
):
    return {"score": steps, "val": rate}


@pytest.mark.parametrize(
    ("space", "first", "rates"),
    [
        ("auto", [], Range(0, 1)),
        ({"steps": Range(0, 9), "rate": [0, 0.2, 0.5]}, [{"steps": 2, "rate": 0}], [0.2, 0.5]),
    ],
)
def test_no_search_takes_out_a_component_that_is_on(space, first, rates, tmp_path):
    search, components = (
        Search(space, first=first, metric="val"),
        {"s": {"steps": 0}, "r": {"rate": 0}},
    )
    study = Study("on", function=stepped, metric="score", components=components, search=search)
    planner = study._planner("demo", (), Places.of(None, tmp_path, None), print, False)
    found = {each.cells[0]["arm"]: each.search for each in planner.searches.objectives}
    assert found["full"].parsed == {"steps": Range(1, 9), "rate": rates}
    assert found["no r"].parsed == {"steps": Range(1, 9)}
    assert all(all(point.values()) for each in found.values() for point in each.first)


def test_a_curve_over_decades_shows_a_full_method_at_zero():
    study = study_of((), settings={"size": 0.0}, sensitivity={"size": [0.001, 0.01, 0.1]})
    chart, _ = sensitivity_curves(planted(study, lambda s: s["size"], 0.1))
    low, high = chart.figure.axes[0].get_xlim()
    assert low < 0 < 0.1 < high
    assert chart.figure.axes[0].get_xscale() == "symlog"


def test_a_curve_has_the_full_methods_value_once_unless_a_search_can_move_it():
    study = study_of((), sensitivity={"lr": [0.1, 0.01]})
    assert study._grid("demo").axes["arm"] == ["full", "lr=0.1"]
    assert study._grid("demo", tune=3).axes["arm"] == ["full", "lr=0.01", "lr=0.1"]
    _, table = sensitivity_curves(planted(study, lambda s: 100 * s["lr"] + s["seed"]))
    assert [(row[1], row[3]) for row in table.blocks[0].rows] == [("0.01", ""), ("0.1", "+9.0")]


def test_a_command_gets_the_settings_of_each_row(tmp_path):
    study = Study(
        "theirs",
        command="echo {act} {rate}",
        metric="score",
        settings={"act": "gelu", "rate": 0.5},
        components={"GELU": {"act": "relu"}, "dropout": {"rate": 0}},
    )
    grid = study._grid("demo")
    rows = {e["arm"]: (grid.settings(e)["act"], grid.settings(e)["rate"]) for e in grid.points()}
    assert rows == {"no GELU": ("relu", 0.5), "no dropout": ("gelu", 0), "full": ("gelu", 0.5)}
    assert study.plan(out=tmp_path)["stages"]["run"]["total"] == 3


def test_a_study_without_components_has_none_of_their_files(tmp_path):
    study = study_of((), axes={"a": [True, False], "seed": [0, 1]})
    files = result_files(planted(study, tangled, 1))
    assert not [name for name in files if "components" in name or "interactions" in name]
    assert "designs" not in study.plan(out=tmp_path)


@pytest.mark.slow
def test_a_whole_run_adds_seeds_for_open_effects_and_writes_every_file(tmp_path):
    study = study_of(["a", "c"], 3, metric="min:loss", sensitivity={"lr": [1e-3, 1e-2, 0.1]})
    results = study.run(out=tmp_path, in_process=True, progress=False, until_resolved=9)
    seeds = results.cells.groupby("arm").size().to_dict()
    assert seeds == {"no a": 9, "no c": 8, "full": 9, "lr=0.001": 3, "lr=0.1": 3}
    written = pd.read_csv(results.folder / "components.csv")
    assert list(written)[:6] == ["component", "measure", "difference", "low", "high", "p_holm"]
    assert list(written["verdict"]) == ["unresolved", "helps"]
    assert written["low"][1] < -1 < written["high"][1]
    assert "<b>For loss, c (−" in (results.folder / "report.html").read_text()
    assert "| ✓ | ✓ |" in (results.folder / "table.md").read_text()
    assert "U+" not in (results.folder / "table.tex").read_text()
    for name in ("interactions.csv", "figures/components.pdf", "figures/sensitivity.pdf"):
        assert (results.folder / name).is_file()
    pd.testing.assert_frame_equal(rewrite_results(results.folder).components, results.components)
    client = open_client(default_uri(tmp_path))
    experiment = client.get_experiment_by_name("parts/demo").experiment_id
    (summary,) = client.search_runs([experiment], "tags.`fsray.kind` = 'summary'")
    logged = summary.data.metrics["component_2_c/removed/difference"]
    assert logged == pytest.approx(written["difference"][1])
