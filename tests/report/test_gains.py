"""What the table says that tuning gained."""

import random

import pytest
from scipy import stats

from fsray import Search, Study


def train(seed, case, x=0):
    effects = {"gain": 5, "loss": -5, "chance": 0.01, "same": 0}
    noise = random.Random(f"{seed} {x} {case}").gauss(0, 1)
    return {"val": -x if case == "same" else x, "loss": 9 - x * effects[case] + noise}


def test_the_gain_is_of_fresh_seeds_and_an_arm_without_one_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    axes = {"case": ["gain", "loss", "chance", "same"], "seed": range(8)}
    search = Search({"x": [0, 1]}, trials=2, metric="val")
    study = Study("own", function=train, metric="min:loss", axes=axes, search=search)
    results = study.run(in_process=True, progress=False)
    block = results.table.blocks[-1]
    rows = {row[0]: dict(zip(block.header, row, strict=True)) for row in block.rows}
    for case in ("gain", "loss", "chance"):
        before, after = ([train(e, case, x)["loss"] for e in range(8)] for x in (0, 1))
        shown = rows[case]["95% interval"].replace("\N{MINUS SIGN}", "-").split(" to ")
        expected = stats.ttest_rel(before, after).confidence_interval()
        assert list(map(float, shown)) == pytest.approx(expected, abs=0.051)
    assert [note for note in results.table.notes if note.startswith("Tuning")] == [
        "Tuning made it worse on the cells' fresh seeds: case=loss.",
        "Tuning gained nothing that these seeds can tell from chance: case=chance.",
        "Tuning gained nothing on the cells' fresh seeds: case=same.",
    ]
    few = study.run(in_process=True, progress=False, set={"seed": [0, 1, 2], "case": "gain"})
    assert "It takes 5 seeds to test the gain of tuning." in few.table.notes
    assert "search seconds" in results.table.blocks[0].header
    assert (results.cells["search_seconds"] > 0).all()
