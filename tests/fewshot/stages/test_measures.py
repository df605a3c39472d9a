import numpy as np
import pytest
import torch
from helpers import CPU, of_kind, plan_for, run_without_ray

from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.sampling import split_20_80
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.models.norms import batch_norms
from fsray.store.store import Store


@pytest.mark.parametrize("backbone", ["resnet10", "conv4"])
def test_activations_match_what_the_layers_see(backbone, data, tmp_path):
    settings, store = {"backbone": backbone}, Store(tmp_path)
    run_without_ray(data, tmp_path, settings)
    plan = run_without_ray(data, tmp_path, settings | {"measure": "activations"})
    assert [node.stage.domain for node in plan.pending.values()] == ["source", "target"]

    for node, indices in zip(
        plan.pending.values(), (np.arange(72), split_20_80(90, None)[1]), strict=True
    ):
        folders = {role: store.get(parent.key).folder for role, parent in node.parents.items()}
        encoder, seen = Encoder.load(node.stage.architecture, folders["encoder"], CPU), []
        last_relu = encoder.network.blocks if backbone == "resnet10" else encoder.network[-3]
        for layer in (*batch_norms(encoder).values(), last_relu):
            layer.register_forward_hook(lambda _, x, y, seen=seen: seen.append((x[0], y.clone())))
        with torch.no_grad():
            encoder(ImageBank.open(folders["images"], CPU).centre_crops(indices, 16))

        facts = store.get(node.key).manifest.facts
        assert facts["nonzero_percent"] == pytest.approx(100 * (seen.pop()[1] > 0).double().mean())
        for layer, pair in zip(facts["layers"], seen, strict=True):
            for side, maps in zip(("input", "output"), pair, strict=True):
                expected = np.quantile(maps.mean((2, 3)), [0, 0.25, 0.5, 0.75, 1])
                np.testing.assert_allclose(layer[side][::25], expected, rtol=1e-3, atol=1e-5)


def test_the_map_of_domains_has_each_seen_domain_and_then_the_target(data, tmp_path):
    settings = {"method": "protonet", "source": "parted+other", "measure": "domains"}
    (node,) = of_kind(run_without_ray(data, tmp_path, settings), "measure")
    embedding = Store(tmp_path).get(node.key).manifest.facts["embedding"]
    assert [np.shape(points) for points in embedding] == [(40, 2), (32, 2), (72, 2)]


def test_novel_classes_are_the_targets_without_the_sources(data, tmp_path):
    plan = plan_for(
        data,
        tmp_path,
        {"source": "parted", "target": "parted", "novel_classes": True, "queries": 2},
    )
    source, target = (node.stage.dataset.classes for node in of_kind(plan, "images"))
    assert source + target == [f"class{label}" for label in range(10)]
    assert len(source) == 4
