"""The LaTeX tables in a study's own names."""

from dataclasses import replace
from itertools import combinations

import pytest
from helpers import TINY
from synthetic import AXES, ORIGIN, make_cells, make_record, rich_record, stage

from fsray import InputError, Study
from fsray.fewshot.exhibits.presentation import FewShotPresentation
from fsray.report.exhibits import drawing, evidence, forest, labels
from fsray.report.paper import Names, PaperForm, short_paths
from fsray.results.folder import write_results


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(FewShotPresentation, "exhibits", lambda _: [evidence.differences_table])


def tex_of(record, folder):
    return (write_results(record, folder).folder / "table.tex").read_text()


def test_the_table_has_the_chosen_caption_names_and_columns(tmp_path):
    names = {"fn": "FN (ours)", "bn": "BN", "isic": "ISIC", "mean": "Avg.", "startup": "STARTUP"}
    record = rich_record(
        seeds=5, paper=PaperForm(names, ["isic", "mean", "FLOPs"], "Accuracy & cost")
    )
    tex = tex_of(record, tmp_path)
    assert r"\caption{Accuracy \& cost.}\label{tab:study-demo}" in tex
    assert r"norm & method & ISIC & Avg. & FLOPs \\" in tex
    cells = record.frame.query("norm == 'fn' and method == 'startup' and shots == 5")
    isic, seeds = cells.query("target == 'isic'")["accuracy"], cells.groupby("seed")["accuracy"]
    bold, mean = (rf"{each.mean():.2f} $\pm$ {each.std():.2f}" for each in (isic, seeds.mean()))
    assert rf"FN (ours) & STARTUP & \textbf{{\boldmath {bold}}} & {mean} & 901$\times$ \\" in tex
    assert "Also saw unlabelled images: STARTUP." in tex
    assert "A note." not in tex  # the departures, which the report lists
    assert "FN (ours)" in (tmp_path / "tables" / "differences.tex").read_text()
    assert "FN (ours)" not in (tmp_path / "cells.csv").read_text()


def test_a_mark_for_other_devices_is_explained(tmp_path):
    def stages(at):
        origin = ORIGIN.model_copy(update={"device": "H100" if at["norm"] == "fn" else "A10G"})
        return [stage("evaluate", *at.values(), provenance=origin)]

    record = make_record(make_cells(stages=stages, baseline={"norm": "bn"}))
    assert r"$\ddagger$ For at least one seed" in tex_of(record, tmp_path)


@pytest.mark.parametrize("column", ["targets", "time"])
def test_only_a_table_with_times_has_their_note(column, tmp_path):
    cells = make_cells(AXES | {"target": ["maritime"]}, baseline={"norm": "bn"})
    tex = tex_of(make_record(cells, paper=PaperForm(columns=[column])), tmp_path)
    assert ("A ratio of times" in tex) == (column == "time")


def test_no_latex_table_has_a_local_path(tmp_path):
    targets = ["/home/me/old scans/skin", "/home/me/new/skin", "./retina"]
    cells = make_cells(AXES | {"target": targets})
    cells[0] = replace(cells[0], status="failed", accuracies=None, error="See /home/me/out/a.txt")
    assert "old scans/skin & new/skin & retina & mean" in tex_of(make_record(cells), tmp_path)
    files = list(tmp_path.rglob("*.tex"))
    assert len(files) == 2
    assert not [file for file in files if "home" in file.read_text()]
    assert short_paths(["file:/a/b/w.pth", "cub+/a/c", "timm/resnet18"]) == {
        "/a/b/w.pth": "w.pth",
        "/a/c": "c",
    }


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"columns": ["flops"]}, "FLOPs"),
        ({"columns": "mean"}, "as a list"),
        ({"names": ["BN"]}, "`names` gives texts"),
    ],
)
def test_a_wrong_form_is_refused_before_anything_runs(form, message, data, tmp_path):
    with pytest.raises(InputError, match=message):
        Study("s", presets={"demo": TINY}, **form).run(data=data, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_names_take_symbols_and_latex_only_when_asked(tmp_path):
    names = {"fn": "λ₁ × ✓ $x$", "bn": r"latex:$\beta$~\cite{bn}", "mean": "Avg."}
    tex = tex_of(rich_record(seeds=5, paper=PaperForm(names)), tmp_path)
    assert r"$\lambda$\textsubscript{1} $\times$ \checkmark{}" in tex
    assert r"\$x\$ & startup" in tex
    assert r"Bold: above {$\beta$~\cite{bn}}" in tex
    assert r"mean $\pm$ standard deviation" in tex


def test_a_column_can_be_any_metric(tmp_path):
    cells = [replace(e, scores={"macro_f1": e.accuracies / 2}) for e in make_cells()]
    record = make_record(cells, paper=PaperForm(columns=["macro_f1", "isic"]))
    seeds = record.frame.query("norm == 'fn' and shots == 5").groupby("seed")["accuracy"].mean() / 2
    tex = tex_of(record, tmp_path)
    assert r"norm & macro\_f1 & isic \\" in tex
    assert rf"fn & {seeds.mean():.2f} $\pm$ {seeds.std():.2f} & " in tex


@pytest.mark.parametrize("targets", [["isic"], ["isic", "b", "c"]])
def test_a_figure_has_the_names_whole_and_apart(targets):
    long = "a name that is far too long for one line of any panel of a figure"
    names = {"fn": long, "bn": r"latex:$\beta$", "isic": long, "5-shot": long, "maml": "$5 ^$"}
    names["startup"] = r"latex:\cite{startup}"
    with drawing.house_style():
        (chart,) = forest.forest_plot(rich_record(targets))
        figure = chart.figure
        labels.put_names(figure, Names(names, {}))
        labels.lay_out(figure)
        figure.draw_without_rendering()
    texts = [*figure.axes[0].get_yticklabels(), *figure.texts, *figure.legends[0].texts]
    texts += [panel.title for panel in figure.axes]
    shown = [" ".join(text.get_text().split()) for text in texts]
    assert {long, f"{long}/startup", rf"{long}/\$5 ^\$ †"} <= set(shown)
    assert r"accuracy minus that of $\beta$/baseline, in points" in shown
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.get_points())
