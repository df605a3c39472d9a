import csv
import dataclasses
import math

import numpy as np
import pytest
from synthetic import MANIFEST, make_record, stage

from fsray.fewshot.dotted import experiment_from, flatten
from fsray.fewshot.results.cell import FewShotResult
from fsray.report.exhibits.main_table import main_table
from fsray.results.folder import write_results


def stages(**costs):
    return [
        stage(kind, seconds, seconds=seconds, flops=flops)
        for kind, (seconds, flops) in costs.items()
    ]


BASELINE = stages(images=(99, 0), pretrain=(10, 100), features=(1, 8), evaluate=(1, 2))
ADABN = stages(images=(99, 0), pretrain=(12, 100), adapt=(3, 30), features=(2, 8), evaluate=(1, 2))


def cell(accuracies, method="baseline", target="eurosat", seed=0):
    axes = {"method": method, "target": target, "shots": 5, "seed": seed}
    experiment = experiment_from(axes | {"episodes": 2})
    if accuracies is None:
        return FewShotResult(axes, flatten(experiment), "key", "failed", "It broke.")
    own = BASELINE if method == "baseline" else ADABN
    return FewShotResult(
        axes, flatten(experiment), "key", "finished", "", own, BASELINE, np.array(accuracies)
    )


def table_of(cells):
    return main_table(make_record(cells))


def test_a_cells_figures_match_those_worked_out_by_hand():
    assert cell([60, 80], "adabn").metrics == pytest.approx(
        {
            "accuracy": 70,
            "balanced_accuracy": 70,
            "ci95": 1.96 * 10 / math.sqrt(2),
            "train_seconds": 12,
            "adapt_seconds": 3,
            "eval_seconds": 3,
            "train_overhead": 1.2,
            "train_flops_overhead": 1,
            "adaptation_overhead": 3,
            "adaptation_flops_overhead": 4,
        }
    )


def test_without_a_baseline_there_is_no_ratio():
    alone = dataclasses.replace(cell([60, 80]), baseline_stages=())
    assert not [name for name in alone.metrics if "overhead" in name]


def test_seconds_from_another_device_give_no_ratio():
    gpu = MANIFEST.provenance.model_copy(update={"device": "H100"})
    baseline = [stage.model_copy(update={"provenance": gpu}) for stage in BASELINE]
    mixed = dataclasses.replace(cell([60, 80], "adabn"), baseline_stages=baseline)
    ratios = [name for name in mixed.metrics if "overhead" in name]
    assert ratios == ["train_flops_overhead", "adaptation_flops_overhead"]
    assert "Time is left out" in table_of([mixed]).notes[-2]


def test_the_table_averages_seeds_but_never_around_a_failure():
    cells = [
        cell([60, 80]),
        cell([70, 78], seed=1),
        cell([90, 90], "adabn"),
        cell(None, "adabn", seed=1),
    ]
    table = table_of(cells)
    (block,) = table.blocks
    assert (block.title, block.header) == (
        "5-way 5-shot",
        ["method", "eurosat", "time", "time, 95%", "FLOPs", "also saw"],
    )
    assert block.rows == [
        ["baseline", "72.00 ± 2.83", "1.00×", "", "1.00×", ""],
        ["adabn", "failed 1/2", "", "", "", "unlabelled images"],
    ]
    assert "standard deviation over 2 seeds" in table.notes[0]
    assert table.notes[-1] == "Failed: adabn/eurosat/5-shot/seed-1. It broke."


def test_one_seed_shows_the_episode_interval_with_a_warning():
    table = table_of([cell([60, 80])])
    assert table.blocks[0].rows[0][1] == "70.00 ± 13.86"
    assert "With one seed" in table.notes[0]


def test_names_stay_text_in_the_files(tmp_path):
    cells = [cell([60, 80], target="=1+1|<b>_x_"), cell(None, "adabn", target="=1+1|<b>_x_")]
    results = write_results(make_record(cells), tmp_path)
    rows = list(csv.DictReader((tmp_path / "cells.csv").read_text().splitlines()))
    assert [(row["target"], row["accuracy"]) for row in rows] == [
        ("'=1+1|<b>_x_", "70.0"),
        ("'=1+1|<b>_x_", ""),
    ]
    assert r"| =1+1\|\<b\>\_x\_ |" in (tmp_path / "table.md").read_text()
    assert results.episodes[["episode", "accuracy"]].to_numpy().tolist() == [[0, 60], [1, 80]]
    assert not results.finished
