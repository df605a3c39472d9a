"""What the `paper` presets run, at toy size: the authors' form of each method."""

import pytest
from helpers import TINY, of_kind, run_without_ray
from safetensors.torch import load_file

from fsray.presets import AS_PUBLISHED, FT_PAPER
from fsray.store.store import Store

TOY = {**FT_PAPER, **AS_PUBLISHED, **TINY, "pool": "all", "episodic.epochs": 1, "episodic.steps": 1}


def stored(kind, data, store, **settings):
    (node,) = of_kind(run_without_ray(data, store, TOY | settings), kind)
    return Store(store).get(node.key)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


def test_matchingnet_has_one_cell_for_the_support_set_and_one_for_the_queries(data, store):
    head = load_file(stored("adapt", data, store, method="matchingnet").folder / "head.safetensors")
    gates, d = 4 * 32, 32
    assert sum(each.numel() for each in head.values()) == gates * (2 * d + 2 + 3 * d + 2)


@pytest.mark.parametrize(
    ("method", "is_marked"),
    [
        *((method, True) for method in ("maml", "relationnet", "gnn")),
        *((method, False) for method in ("matchingnet", "protonet", "baseline")),
    ],
)
def test_queries_influence_each_other_as_published_and_are_marked(method, is_marked, data, store):
    facts = stored("evaluate", data, store, method=method).manifest.facts
    assert facts.get("transductive", False) == is_marked


@pytest.mark.parametrize("arm", ["none", "ft", "lft"])
def test_no_arm_has_an_auxiliary_loss_that_the_others_lack(arm, data, store):
    settings = {"method": "relationnet", "source": "base+other", "feature_wise": arm}
    curves = stored("adapt", data, store, **settings).manifest.curves
    assert "train_loss" in curves
    assert "auxiliary_loss" not in curves


def test_the_authors_gnn_is_marked_for_using_the_queries_labels(data, tmp_path):
    settings = {"method": ["gnn", "relationnet"], "transductive": [False, True]}
    plan = run_without_ray(data, tmp_path, settings)
    marked = [
        (cell.experiment.method, cell.experiment.transductive)
        for cell in plan.cells
        if Store(tmp_path).get(cell.node.key).manifest.facts.get("query_classes")
    ]
    assert marked == [("gnn", True)]
