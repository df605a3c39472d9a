"""`--plan --estimate`. How near its times come is for the benchmarks to say."""

import json

import pytest
from helpers import BRIEF, CPU, METHODS, TINY, as_options, fsray_command, plan_for, run_without_ray

from fsray import InputError, Range, Search, Study, register
from fsray.engine.execute import Order, execute
from fsray.fewshot.planning import estimate
from fsray.fewshot.planning.miniature import miniatures
from fsray.fewshot.results.predictions import BULK_FILES
from fsray.fewshot.stages.timing import Timing
from fsray.store.store import Store


def estimate_of(settings, data, out, search=None):
    study = Study("costed", presets={"demo": TINY | BRIEF | settings}, search=search)
    return study.plan(data=data, out=out, estimate=True, workers=1)["estimate"]


@pytest.fixture
def a_second_for_each_unit_of_effort(monkeypatch):
    def time_nodes(nodes, *_):
        return {name: Timing(0, node.effort, 1) for name, node in nodes.items()}

    monkeypatch.setattr(estimate, "time_nodes", time_nodes)


@pytest.mark.slow
def test_every_method_is_timed_and_the_disk_is_near_what_a_run_stores(data, tmp_path):
    settings = {"method": list(METHODS), "source": "digits", "target": "glyphs_faded"}
    cost = estimate_of(settings, data, tmp_path)
    assert not (tmp_path / "store").exists()
    assert all(each["seconds"] > 0 for each in cost["stages"].values())

    run_without_ray(data, tmp_path / "store", settings)
    files = Store(tmp_path / "store").files
    size = sum(each.size for folder in ("artifacts", "manifests") for each in files.list(folder))
    assert cost["disk_bytes"] == pytest.approx(size, rel=0.1)
    assert estimate_of(settings, data, tmp_path)["device_hours"] == 0


def test_a_miniature_has_few_steps_of_the_same_size(data, tmp_path):
    (cell,) = plan_for(data, tmp_path, {"source": "glyphs", "train.epochs": 400}).cells
    (small,) = {b.key: b for a, b in miniatures(cell) if a.stage.kind == "pretrain"}.values()
    train = small.stage.train
    assert (train.epochs, train.batch_size) == (1, 16)
    assert len(small.parents["images"].stage.dataset.items) == 4 * 16


def test_a_student_scales_from_its_miniature_as_its_counted_work_does(data, tmp_path):
    settings = {"method": "startup", "target": "digits", "startup.batch_size": 32}
    (cell,) = run_without_ray(data, tmp_path, settings | {"startup.probe_steps": 12}).cells
    (pair,) = {a.key: (a, b) for a, b in miniatures(cell) if a.stage.kind == "adapt"}.values()
    for node in pair:
        for each in node.lineage.values():
            work = execute(Order.of(each), Store(tmp_path), CPU).manifest.work
        assert node.effort == pytest.approx(3 * work.images_backward)


@pytest.mark.usefixtures("a_second_for_each_unit_of_effort")
def test_each_pending_stage_counts_once_at_its_full_size(data, tmp_path):
    settings = {"method": ["baseline", "adabn"], "seed": [0, 1], "shots": [1, 2], "train.epochs": 9}
    nodes = plan_for(data, tmp_path, settings).nodes.values()
    expected = sum(node.effort for node in nodes if node.parents)
    assert estimate_of(settings, data, tmp_path)["device_hours"] * 3600 == pytest.approx(expected)


@pytest.mark.usefixtures("a_second_for_each_unit_of_effort")
def test_a_search_counts_every_trial_but_what_they_share_once(data, tmp_path):
    def seconds(trials):
        search = Search({"head.lr": Range(0.01, 1)}, arm={}, trials=trials, scored_on="digits")
        stages = estimate_of({}, data, tmp_path, search)["stages"]
        return stages["pretrain"]["seconds"], stages["evaluate"]["seconds"]

    (trained, evaluated), (trained_for_more, evaluated_for_more) = seconds(1), seconds(9)
    # The cell is evaluated tuned and untuned, beside the trials.
    assert (trained_for_more, evaluated_for_more) == pytest.approx((trained, 11 / 3 * evaluated))


def test_the_command_shows_it_and_needs_the_data(data, tmp_path):
    words = ["run", "ablation_affines", "--data", data, "--out", tmp_path, "--plan", "--estimate"]
    words += as_options(TINY | {"method": "baseline", "shots": 1})
    assert "device-hours (CPU core)" in fsray_command(*words, "--workers", 1).stdout
    cost = json.loads(fsray_command(*words, "--workers", 2, "--json").stdout)["estimate"]
    assert (cost["workers"], list(cost["stages"])[1]) == (2, "pretrain")
    with pytest.raises(InputError, match="An estimate needs the data"):
        estimate_of({"target": "eurosat"}, data, tmp_path)


@pytest.mark.usefixtures("a_second_for_each_unit_of_effort")
def test_the_disk_of_predictions_is_counted_and_a_metric_is_not_timed(data, tmp_path):
    settings = {"source": "none", "target": "glyphs", "ways": 5, "queries": 15, "episodes": 200}
    register.metric("first")(lambda logits, labels: logits[0, 0])
    stages = estimate_of(settings, data, tmp_path)["stages"]
    assert "metric" not in stages
    run_without_ray(data, tmp_path / "store", settings)
    files = (each for name in BULK_FILES for each in tmp_path.rglob(name))
    size = sum(each.stat().st_size for each in files)
    assert stages["evaluate"]["disk_bytes"] == pytest.approx(size, rel=0.1)
