"""Searches for several arms, and what is said where arms are not tuned alike."""

from dataclasses import replace

import pytest
from helpers import TINY

from fsray import Claim, InputError, Range, Search, Study
from fsray.analysis.record_files import read_record

PLAIN, MIXED = {"method": "baseline"}, {"method": "mixstyle"}
SEARCHES = {
    arm["method"]: Search(
        {"train.lr": Range(1e-4, 0.1)}, arm=arm, trials=2, scored_on="glyphs_faded"
    )
    for arm in (PLAIN, MIXED)
}


def study_of(search):
    return Study(
        "arms",
        presets={"demo": TINY | {"train.epochs": 1}},
        axes={"method": ["baseline", "mixstyle"]},
        baseline=PLAIN,
        search=search,
        claims=[Claim("MixStyle helps", MIXED, PLAIN)],
    )


def test_a_mapping_tunes_one_arm_and_says_so_and_a_list_tunes_them_all(data, tmp_path):
    places = {"data": data, "out": tmp_path}
    warnings = study_of(SEARCHES).plan(**places)["warnings"]
    assert warnings == [
        "A mapping of searches is a choice of one, so the search 'mixstyle' did not run. To tune "
        "several arms, give a list: search=[Search(...), Search(...)].",
        "The arms are not tuned alike. Tuned by a search: method=baseline (2 trials). Not tuned: "
        "method=mixstyle.",
    ]
    one = study_of(SEARCHES).run(**places, in_process=True, progress=False)
    assert set(warnings) <= set(one.table.notes)
    assert "not tuned alike: 0 trials of a search against 2" in one.claims.at[0, "remarks"]

    both = study_of(list(SEARCHES.values())).run(**places, in_process=True, progress=False)
    assert "tuned alike" not in " ".join([*both.table.notes, both.claims.at[0, "remarks"]])
    record = read_record(both.folder)
    assert [search.name.split("/")[1] for search in record.searches] == ["baseline", "mixstyle"]
    assert [cell.settings["train.lr"] for cell in record.cells] == [
        search.best.point["train.lr"] for search in record.searches
    ]
    assert both.cells.at[0, "accuracy"] == one.cells.at[0, "accuracy"]


def test_a_search_of_what_an_arm_never_reads_does_not_tune_it(data, tmp_path):
    search = Search({"mixstyle.p": Range(0, 1)}, trials=3, scored_on="glyphs_faded")
    assert study_of(search).plan(data=data, out=tmp_path)["warnings"] == [
        "A search of mixstyle.p tunes nothing for the cells that never read it.",
        "The arms are not tuned alike. Tuned by a search: method=mixstyle (3 trials). Not tuned: "
        "method=baseline.",
    ]


@pytest.mark.parametrize(
    ("search", "overrides", "message"),
    [
        ([SEARCHES["baseline"]] * 2, {}, "Searches 1 and 2 of the list would tune the same cells"),
        (list(SEARCHES.values()), {"search": "baseline"}, "A list of searches runs them all"),
        (
            [replace(SEARCHES["baseline"], arm=PLAIN | {"seed": seed}) for seed in (0, 1)],
            {"seed": [0, 1]},
            "would run the same trials",
        ),
        ([{"train.lr": Range(0.1, 1)}], {}, "searches are fsray.Search objects"),
    ],
)
def test_a_list_with_no_clear_meaning_is_refused(search, overrides, message, data, tmp_path):
    with pytest.raises(InputError, match=message):
        study_of(search).plan(set=overrides, data=data, out=tmp_path)
