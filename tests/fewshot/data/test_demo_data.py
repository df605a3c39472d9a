import numpy as np
import pytest
from helpers import accuracies, read, run_without_ray
from sklearn.datasets import load_digits

from fsray.fewshot.dotted import flatten
from fsray.fewshot.settings import Experiment
from fsray.presets import DEMO

SHIFTED = ["glyphs_faded", "glyphs_printed"]


def test_digits_are_scikit_learns(tmp_path):
    dataset, digits = read(tmp_path / "digits"), load_digits()
    order = np.argsort(digits.target, kind="stable")
    pixels = np.stack([np.asarray(item.read())[..., 0] for item in dataset.items])
    assert dataset.labels.tolist() == digits.target[order].tolist()
    np.testing.assert_allclose(pixels / 255, digits.images[order] / 16, atol=0.002)


@pytest.mark.parametrize("name", SHIFTED)
def test_glyph_targets_have_no_training_class(name, tmp_path):
    seen = read(tmp_path / "glyphs").split("train").classes
    assert set(read(tmp_path / name).classes).isdisjoint(seen)


@pytest.mark.slow
def test_the_demo_learns_something_for_every_target(tmp_path):
    settings = flatten(Experiment()) | dict(DEMO)
    settings |= {"source": ["glyphs", "none"], "target": ["digits", *SHIFTED]}
    plan = run_without_ray(tmp_path, tmp_path, settings)
    assert plan.warnings == []
    trained, untrained = np.reshape(accuracies(plan, tmp_path), (2, 3))
    assert (trained > untrained + 10).all()
