"""The shipped studies' claims and published figures, on their grids with made-up results."""

import numpy as np
import pytest

from fsray import InputError, Study
from fsray.analysis.cells import CellResult
from fsray.analysis.exhibits.beside_published import published_tables
from fsray.analysis.published_tables import meaning, read_published, shipped_tables
from fsray.analysis.record import StudyRecord
from fsray.cli.study_files import load_study, shipped_studies
from fsray.config.dotted import experiment_from


def record_of(study, preset, **overrides):
    grid = study._grid(preset, {"seed": [0, 1]} | overrides)
    cells = [
        CellResult(
            point,
            experiment_from(grid.settings(point)),
            "key",
            "finished",
            accuracies=np.array([40.0 + 2 * point["seed"] + 10 * (point.get("norm") == "fn")]),
        )
        for point in grid.points()
    ]
    return StudyRecord(study._heading(preset, grid), cells)


@pytest.mark.parametrize("name", shipped_studies())
def test_a_shipped_studys_claims_have_their_cells_in_every_preset(name):
    study = load_study(name)
    assert study.claims
    for preset in study.presets:
        assert not record_of(study, preset).verdicts["remarks"].str.contains("no such pair").any()


@pytest.mark.parametrize("name", shipped_studies())
def test_its_published_figures_compare_under_the_paper_preset_alone(name):
    study = load_study(name)
    assert bool(study.published) == (name != "pretrained_backbones")  # which follows no paper
    for preset in study.presets:
        record = record_of(study, preset, transductive=True)  # as the papers' learners are
        for table, source in zip(published_tables(record), record.heading.published, strict=True):
            has_times = any("overhead" in column for column in source.rows[0].figures)
            is_comparable = preset == "paper" and not has_times
            assert table.question.startswith("Comparable" if is_comparable else "Not comparable")
            if preset == "paper":
                targets = {meaning(column)[0] for column in source.rows[0].figures} - {None}
                assert targets <= set(record.values["target"])


def test_an_inductive_learner_does_not_compare_with_its_transductive_original():
    for methods, standing in (["protonet", "maml"], "Not comparable"), ("protonet", "Comparable"):
        table, _ = published_tables(record_of(load_study("overhead"), "paper", method=methods))
        assert table.question.startswith(standing)


def test_every_shipped_table_is_used():
    used = {name for study in shipped_studies() for name in load_study(study).published}
    assert used == set(shipped_tables())


@pytest.mark.parametrize(
    ("overrides", "standing"),
    [
        ({"norm": "fn", "target": "isic", "shots": [5, 7]}, "Comparable"),
        ({"train.epochs": 40}, "Not comparable: the settings depart"),
        ({"episodes": [60, 600]}, "Not comparable: the settings depart"),
    ],
)
def test_narrowing_the_paper_preset_keeps_it_comparable_and_changing_it_does_not(
    overrides, standing
):
    (table,) = published_tables(record_of(load_study("ablation_affines"), "paper", **overrides))
    assert table.question.startswith(standing)


def test_each_figure_stands_beside_its_own_cell():
    record = record_of(load_study("ablation_affines"), "small", method="baseline")
    (table,) = published_tables(record)
    assert [block.title for block in table.blocks] == ["1-shot", "5-shot"]
    assert table.blocks[1].header[:4] == ["method", "norm", "eurosat, paper", "eurosat, ours"]
    assert [row[:5] for row in table.blocks[1].rows] == [
        ["baseline", "bn", "79.90 ± 0.69", "41.00 ± 1.41", "89.93 ± 0.52"],
        ["baseline", "fn", "80.51 ± 0.67", "51.00 ± 1.41", "91.14 ± 0.49"],
    ]


def test_a_file_of_ones_own_is_matched_by_its_settings(tmp_path):
    file = tmp_path / "theirs.csv"
    file.write_text("# Somebody (2020)\nbackbone,norm,eurosat\nconv4,bn,70 +- 1\nconv4,fn,\n")
    axes = {"norm": ["bn", "fn"], "queries": [5, 15]}
    study = Study("mine", axes=axes, presets={"paper": {}}, published=[file])
    (table,) = published_tables(record_of(study, "paper"))
    assert table.title == "Published: Somebody (2020)"
    assert table.question.startswith("Not comparable")  # ours is a ResNet10
    assert [row[:3] for row in table.blocks[0].rows[1:3]] == [
        ["bn", "15", "70 ± 1"],
        ["fn", "5", "\N{EN DASH}"],
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("norm,eurosat\nbn,70\n", "needs a first line `# CITATION`"),
        ("# Cited\nnorm,eurosat\nbn,70\nbm,71\n", "line 4: Unknown norm 'bm'"),
        ("# Cited\nnorm,eurosat\nbn,about 70\n", "'about 70' is no figure"),
        ("# Cited\nnorm,eurosat\nbn,70,5\n", "more fields"),
        ("# Cited\nnorm\nbn\n", "has no figures"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "theirs.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_published(tmp_path / "theirs.csv")


def test_an_unknown_table_is_refused():
    with pytest.raises(InputError, match="Did you mean 'affines_table2'"):
        read_published("affines_table_2")
