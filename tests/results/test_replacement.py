"""A kill while results are replaced loses nothing, and those that are replaced are kept."""

import itertools
import os
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
from helpers import TINY, fsray_command
from synthetic import AXES, make_cells, make_record

from fsray import Claim, Study
from fsray.fewshot import register
from fsray.fewshot.exhibits import costs
from fsray.fewshot.exhibits.presentation import FewShotPresentation
from fsray.report import page as report
from fsray.results.folder import latest_record, write_progress, write_results
from fsray.results.replacement import holding

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

OLD = {"both": b"old", "sub/both": b"old", "sub/gone": b"old"}
NEW = {"both": b"new", "sub/both": b"new", "other/added": b"new"}
MINE = {"sub/mine": b"mine"}
CHANGES = ("os.rename", "os.remove")
WHOLE, NARROW = make_record(), make_record(make_cells(AXES | {"seed": [0]}))


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(FewShotPresentation, "exhibits", lambda _: [costs.cost_table])


def visible(folder):
    """What a script reads there."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        str(name): (folder / name).read_bytes()
        for name in names
        if name.parts[0] != "earlier" and not any(part[0] == "." for part in name.parts)
    }


def kept(folder):
    return [visible(each) for each in sorted(folder.glob("earlier/*"))]


def is_killed_at(step, action, events=CHANGES):
    """Runs `action` in a process that gets SIGKILL just before that step on the file system."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    steps = itertools.count()

    def kill_in_time(event, _):
        if event in events and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(kill_in_time)
        action()
        os._exit(0)
    finally:
        os._exit(1)


def put(folder, files, remove=()):
    with holding(folder) as held:
        held.replace(files, remove)


def test_the_next_holder_makes_one_version_of_what_a_kill_left(tmp_path):
    versions, seen = [OLD | MINE, NEW | MINE], []
    for step in itertools.count():
        put(folder := tmp_path / str(step), OLD | MINE)
        if not is_killed_at(step, partial(put, folder, NEW, OLD)):
            break
        with holding(folder):
            seen.append(versions.index(visible(folder)))
        assert {path.name for path in folder.rglob(".*")} <= {".lock"}
    assert (seen, set(seen)) == (sorted(seen), {0, 1})
    assert visible(folder) == NEW | MINE


@pytest.mark.parametrize("version", ["old", "new"])
def test_the_links_that_an_earlier_release_left_become_plain_files(tmp_path, version):
    work, versions = tmp_path / ".replacing", {"old": OLD, "new": NEW}
    for name, files in versions.items():
        put(work / name, files)
    (work / "names").write_text("\n".join(OLD | NEW))
    (work / "current").symlink_to(version)
    for name in OLD | NEW:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(work / "current" / name)
    with holding(tmp_path):
        assert visible(tmp_path) == versions[version]
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_kill_while_results_are_written_loses_neither_run(tmp_path):
    old, new = (visible(write_results(r, tmp_path / str(id(r))).folder) for r in (WHOLE, NARROW))
    seen = []
    for step in itertools.count(12, 9):
        folder = shutil.copytree(tmp_path / str(id(WHOLE)), tmp_path / f"at {step}")
        if not is_killed_at(step, partial(write_results, NARROW, folder), ["os.rename"]):
            break
        seen.append(visible(folder) == old)
        assert len(latest_record(folder).cells) == len(NARROW.cells)
        assert old in [visible(folder), *kept(folder)]
        assert fsray_command("report", folder).exit_code == 0
        assert (visible(folder), kept(folder)) == (new, [old])
    assert set(seen) == {True, False}


def test_a_crash_while_the_report_is_drawn_changes_no_file(tmp_path, monkeypatch):
    before = visible(write_results(WHOLE, tmp_path).folder)
    monkeypatch.setattr(report, "settings_block", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_results(NARROW, tmp_path)
    assert visible(tmp_path) == before


def in_state(status, seeds):
    return make_record(make_cells(mean=lambda cell: status if cell["seed"] in seeds else 60))


@pytest.mark.parametrize(
    "later",
    [
        NARROW,
        make_record(make_cells(AXES | {"seed": range(5)})),
        make_record(claims=[Claim("FN beats BN", {"norm": "fn"}, {"norm": "bn"})]),
        in_state("failed", [3]),
        in_state("unfinished", range(4)),
    ],
    ids=["narrower", "wider", "other claims", "failed", "interrupted"],
)
def test_a_run_with_other_tables_keeps_the_earlier_ones(tmp_path, later):
    before = visible(write_results(WHOLE, tmp_path).folder)
    results = write_results(later, tmp_path)
    assert visible(results.earlier) == before != visible(tmp_path)
    assert len(pd.read_csv(tmp_path / "cells.csv")) == len(later.cells)


def test_each_version_is_kept_once(tmp_path):
    slower = replace(WHOLE, summary=WHOLE.summary | {"wall_seconds": 9})
    records = [WHOLE, slower, NARROW, NARROW, slower, NARROW]
    first, again, whole, same, narrow, last = (write_results(r, tmp_path).earlier for r in records)
    assert (first, again, same, last) == (None, None, None, whole)
    assert sorted(tmp_path.glob("earlier/*")) == sorted([whole, narrow])


def test_the_parts_of_a_run_that_goes_on_are_not_kept(tmp_path):
    done = make_cells()
    for count in (0, 8, 16, 32):
        cells = [
            cell if at < count else replace(cell, status="unfinished", accuracies=None, stages=())
            for at, cell in enumerate(done)
        ]
        write_progress(make_record(cells), tmp_path)
        assert f"{count} of 32" in fsray_command("report", tmp_path).stdout
    assert kept(tmp_path) == []


def test_a_table_that_the_user_has_edited_is_kept(tmp_path):
    write_results(WHOLE, tmp_path)
    (tmp_path / "table.tex").write_text("edited")
    assert (write_results(WHOLE, tmp_path).earlier / "table.tex").read_text() == "edited"


def test_a_narrowed_run_says_where_the_whole_study_is(data, tmp_path, capsys):
    study = Study("kept", presets={"demo": TINY | {"norm": ["bn", "fn"], "seed": 0}})
    run = partial(study.run, data=data, out=tmp_path, in_process=True)
    before = visible(run().folder)
    narrowed = run(set={"norm": "bn"})
    assert pd.read_csv(tmp_path / "kept/demo/cells.csv")["accuracy"].tolist() == pytest.approx(
        narrowed.cells["accuracy"].tolist()
    )
    assert f"kept in {narrowed.earlier}" in capsys.readouterr().err
    assert run(set={"norm": "bn"}).earlier is None
    assert kept(narrowed.folder) == [before]

    file = tmp_path / "fn.safetensors"
    assert fsray_command("export", narrowed.earlier, file, "--where", "norm=fn").exit_code == 0
    assert "2 of 2 cells" in fsray_command("report", narrowed.earlier).stdout
    assert fsray_command("report", "--out", tmp_path).stdout.count("1 of 1 cell finished") == 1


@pytest.mark.slow
def test_an_error_that_names_a_file_which_is_not_utf_8_fails_only_its_cell(data, tmp_path):
    driver = os.getpid()

    @register.head
    def picky(support, labels, query):
        if len(support) == 9 and os.getpid() != driver:
            raise RuntimeError("No " + b"caf\xe9.png".decode(errors="surrogateescape"))
        return query @ support[labels.argsort()][:: len(support) // 3].T

    settings = TINY | {"method": "picky", "shots": [2, 3], "seed": 0}
    results = Study("odd", presets={"demo": settings}).run(data=data, out=tmp_path)
    cells = pd.read_csv(results.folder / "cells.csv")
    assert cells["status"].tolist() == ["finished", "failed"]
    assert cells["run_id"].notna().all()
    assert "No caf\\udce9.png" in cells["error"][1]
    assert "No caf\\udce9.png" in (results.folder / "report.html").read_text()
