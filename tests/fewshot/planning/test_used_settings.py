"""A cell's MLflow run has the values that the cell used, and no setting that it never reads."""

import pytest
from helpers import METHODS, TINY, plan_for

from fsray.fewshot.dotted import experiment_from, flatten
from fsray.fewshot.planning.outlining import names_read
from fsray.fewshot.results.cell import FewShotResult
from fsray.fewshot.stages.recipes import nodes_of
from fsray.tracking.run_records import cell_record


def params_of(cell):
    result = FewShotResult(cell.axes, flatten(cell.experiment), cell.node.key, "failed")
    return cell_record(result, names_read(cell)).params


def test_each_form_of_the_transformation_logs_its_own_theta(data, tmp_path):
    forms = {"feature_wise": ["none", "ft", "ft_star", "lft"], "source": "parted+base"}
    plan = plan_for(data, tmp_path, {"method": "protonet", **forms})
    logged = [
        [params_of(cell).get(key) for key in ("ft.gamma", "ft.beta", "lft.lr")]
        for cell in plan.cells
    ]
    assert logged == [
        [None, None, None],
        ["0.3", "0.5", None],
        ["1.0", "1.0", None],
        ["0.3", "0.5", "0.001"],
    ]


def test_fixed_weights_log_no_source(data, tmp_path):
    settings = {"backbone": "torchvision:resnet18", "weights": ["fixed", "tuned"]}
    logged = [params_of(cell).get("source") for cell in plan_for(data, tmp_path, settings).cells]
    assert logged == [None, TINY["source"]]


@pytest.mark.parametrize("source", [TINY["source"], "none"])
def test_a_group_is_logged_exactly_if_the_result_depends_on_it(source, data, tmp_path):
    methods = METHODS if source != "none" else ["baseline", "adabn", "simclr"]
    for cell in plan_for(data, tmp_path, {"method": methods, "source": source}).cells:
        settings, params = flatten(cell.experiment), params_of(cell)
        numbers = {k: v for k, v in settings.items() if "." in k and type(v) in (int, float)}
        del numbers["model.width"]  # the network is among the materials

        def changes_the_key(keys, cell=cell, settings=settings):
            changes = {
                key: old + 1 if type(old := settings[key]) is int else old * 0.99 for key in keys
            }
            node, _ = nodes_of(experiment_from(settings | changes), cell.materials)
            return node.key != cell.node.key

        assert not changes_the_key(numbers.keys() - params.keys()), cell.axes
        logged = numbers.keys() & params.keys()
        for group in {key.partition(".")[0] for key in logged}:
            assert changes_the_key(key for key in logged if key.startswith(f"{group}.")), group
