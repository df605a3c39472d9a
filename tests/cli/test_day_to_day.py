"""What a run prints, and `status`, `redo`, `forget`, `table` and `report` after it."""

import json
import re

import pandas as pd
import pytest
from helpers import TINY, fsray_command
from synthetic import make_cells, make_record

from fsray import Claim, InputError, Search, Study, load_runs
from fsray.cli import display
from fsray.report.exhibits.arm_scores import joined_table
from fsray.results.folder import write_results


def train(seed, width=1, rate=0.5):
    yield {"score": 0.0}
    with open(f"{FOLDER[0]}/calls", "a") as file:  # noqa: PTH123
        file.write(".")
        yield {"score": 10.0 * width + seed + rate, "calls": file.tell()}


FOLDER = []


def study(name="widths", **options):
    axes = {"width": [1, 2], "seed": [0, 1]}
    return Study(name, function=train, metric="score", axes=axes, **options)


@pytest.fixture
def out(tmp_path):
    FOLDER[:] = [str(tmp_path)]
    study().run(out=tmp_path, in_process=True)
    return tmp_path


def test_status_has_the_scores_and_a_refused_command_does_not_hide_them(out):
    with pytest.raises(InputError):
        study(claims=[Claim("", {"width": 1}, {"width": 2})]).run(out=out, set={"search": "x"})
    (row,) = json.loads(fsray_command("status", "--out", out, "--json").stdout)
    means = [(name, float(text.split()[0])) for name, text in row["scores"][1:]]
    assert (row["state"], means) == ("finished", [("width=1", 11), ("width=2", 21)])


def test_status_says_running_while_a_study_is_planned(out, monkeypatch):
    def planner(*given, usual=Study._planner):
        rows = json.loads(fsray_command("status", "--out", out, "--json").stdout)
        states.extend(row["state"] for row in rows)
        return usual(*given)

    states = []
    monkeypatch.setattr(Study, "_planner", planner)
    study().run(out=out, in_process=True)
    assert states == ["running"]


def test_redo_lists_first_and_then_has_only_those_cells_computed_again(out):
    words = "redo", "widths", "--where", "width=2", "--where", "seed=1", "--out", out
    assert "1 stage of 1 cell: width=2/seed-1" in fsray_command(*words).stdout
    assert study().plan(out=out)["stages"]["run"]["cached"] == 4
    fsray_command(*words, "--yes")
    (reason,) = study().plan(out=out)["reasons"]
    assert reason == "Again: 1 run stage and what follows, since `fsray redo` asked for it."
    cells = study().run(out=out, in_process=True).cells
    assert sorted(cells["calls"])[-2:] in ([3, 5], [4, 5])
    assert cells.query("calls == 5")[["width", "seed"]].to_numpy().tolist() == [[2, 1]]
    assert sorted(load_runs("widths", "demo", out=out)["calls"]) == sorted(cells["calls"])
    assert len(list(out.glob("store/manifests/*"))) == 5
    assert "Unknown width '3'" in fsray_command(*words, "--where", "width=3").stderr


def test_a_plan_names_the_setting_that_changed(data, tmp_path):
    tiny = Study("tiny", presets={"demo": TINY | {"seed": 0}})
    tiny.run(data=data, out=tmp_path, in_process=True)
    assert tiny.plan(data=data, out=tmp_path, set={"seed": [0, 1]})["reasons"] == []
    assert tiny.plan(data=data, out=tmp_path, set={"train.epochs": 3})["reasons"] == [
        "Again: 1 pretrain stage and what follows, since train.epochs was 2 and is 3."
    ]


def test_forget_lists_first_and_keeps_results_and_other_studies(out):
    study("other").run(out=out, in_process=True)

    def listed():
        return [
            e["study"] for e in json.loads(fsray_command("status", "--out", out, "--json").stdout)
        ]

    assert "Add --delete" in fsray_command("forget", "widths", "--out", out).stdout
    assert listed() == ["widths", "other"]
    fsray_command("forget", "widths", "--out", out, "--delete")
    assert listed() == ["other"]
    assert study().plan(out=out)["stages"]["run"]["cached"] == 4


def test_two_studies_make_one_table_that_says_how_they_differ(out):
    study("faster", settings={"rate": 2.5}).run(out=out, in_process=True)
    words = "table", "widths", "faster", "--out", out, "--to", out / "both.csv"
    assert "differ in rate (0.5, 2.5)" in fsray_command(*words).stdout
    rows = pd.read_csv(out / "both.csv")
    assert list(rows["study"]) == ["widths", "widths", "faster", "faster"]
    assert [float(each.split()[0]) for each in rows["score"]] == [11, 21, 13, 23]
    assert fsray_command(*words).exit_code == 2  # it overwrites nothing


def test_a_joined_table_counts_the_seeds_of_an_arm_that_has_fewer():
    def mean(cell):
        return None if (cell["norm"], cell["seed"]) == ("fn", 2) else 50

    axes = {"norm": ["bn", "fn"], "target": ["isic"], "shots": [5], "seed": [0, 1, 2]}
    records = make_record(make_cells(axes, mean)), make_record(make_cells(axes, episodes=30))
    table = joined_table(records)
    assert ["(n=2)" in row[2] for row in table.blocks[0].rows] == [False, True, False, False]
    assert table.notes[-1] == "The studies differ in episodes (20, 30)."


def test_report_alone_changes_a_caption_and_a_name_for_good(out):
    fsray_command("report", "widths", "--out", out, "--caption", "Ours", "--name", "width=Size")
    fsray_command("report", "--out", out)
    table = (out / "widths/demo/table.tex").read_text()
    assert ("caption{Ours" in table, "Size &" in table) == (True, True)


AXES = {
    "norm": ["bn", "bn_gamma", "bn_beta", "fn"],
    "method": ["baseline", "adabn"],
    "target": ["eurosat"],
    "shots": [1, 5],
    "seed": range(8),
}


def without_gamma_gains_three(axes):
    return 3.0 * (axes["norm"] in ("bn_beta", "fn"))


def test_a_run_ends_briefly_with_what_gamma_and_beta_did(tmp_path, capsys):
    cells = make_cells(AXES, without_gamma_gains_three)
    summary = {"study": "s", "preset": "demo", "stages": {}, "wall_seconds": 1}
    record = make_record(cells, claims=[Claim("FN wins", {"norm": "fn"}, {"norm": "bn"})])
    record.summary.update(summary | {"cells": {"finished": 128}, "warnings": ["Mind the leak."]})
    results = write_results(record, tmp_path)
    display.show_results(results, tmp_path, None)
    text, page = capsys.readouterr().out, (tmp_path / "report.html").read_text()
    assert re.search(r"norm +method +5-way 1-shot +5-way 5-shot\n", text)
    assert (len(text.split()) < 250, "Mind the leak." in text) == (True, True)
    results.show()
    shown = capsys.readouterr().out
    assert re.search(r"norm +\| method +\| +5-way 1-shot \| +5-way 5-shot \|\n", shown)
    assert ("**supported**: FN wins" in shown, "Holm's p =" in shown) == (True, False)
    first_screen = page[: page.index("<nav>")]
    for words in ("dropping γ helps and dropping γ and β helps.", "Without β: "):
        assert (words in text, words in first_screen) == (True, True)
    assert float(re.search(r"Without γ: (\S+)", text)[1]) == pytest.approx(3, abs=0.5)
    assert 'id="figure-affines"' in first_screen
    for anchor in re.findall(r'href="#([^"]+)"', page):
        assert f'id="{anchor}"' in page
    assert all((tmp_path / each).is_file() for each in re.findall(r'href="([^#"]+)"', page))


def tunable(seed, rate=0.5):
    return {"score": rate + seed, "validation": rate}


def test_redo_takes_the_untuned_cells_along(tmp_path):
    search = Search({"rate": [0.1, 0.9]}, trials=2, metric="validation")
    tuned = Study("t", function=tunable, metric="score", axes={"seed": [0, 1]}, search=search)
    tuned.run(out=tmp_path, in_process=True)
    fsray_command("redo", "t", "--out", tmp_path, "--yes")
    assert tuned.plan(out=tmp_path)["stages"]["run"] == {"total": 4, "cached": 0}


def test_gc_goes_on_after_the_last_study_is_forgotten(out):
    fsray_command("forget", "widths", "--out", out, "--delete")
    assert fsray_command("gc", "--unused", "--out", out).exit_code == 0
