import hashlib
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import STUDY

from fsray import InputError, Study
from fsray.fewshot.dotted import experiment_from, flatten
from fsray.fewshot.parts.values import default_settings
from fsray.settings import parse_assignments, settings_from
from fsray.streams import stream
from fsray.study.grid import Grid


def test_dotted_names_lead_back_to_the_same_experiment():
    experiment = experiment_from({"train.epochs": 3, "shots": 1})
    assert (experiment.train.epochs, experiment.train.lr) == (3, 1e-3)
    assert experiment_from(flatten(experiment)) == experiment


def test_several_values_make_an_axis_and_one_narrows_it():
    overrides = parse_assignments(["norm=fn", "train.lr=0.1, 1e-2", "augment.flip=false"])
    grid = Grid.of({"norm": ["bn", "fn"], "seed": range(2)}, overrides)
    assert grid.axes == {
        "norm": ["fn"],
        "train.lr": [0.1, 0.01],
        "target": ["eurosat"],
        "shots": [5],
        "seed": [0, 1],
    }
    assert grid.fixed["augment.flip"] is False
    assert len(list(grid.points())) == 4


def test_a_preset_does_not_flatten_an_axis_of_the_study(tmp_path):
    study = Study("rates", axes={"train.lr": [0.1, 0.2]}, presets={"demo": {"train.lr": 0.5}})
    assert study.plan(data=tmp_path, out=tmp_path)["axes"]["train.lr"] == [0.1, 0.2]


def test_a_path_is_one_value():
    assert Grid.of({"target": Path("a/b")}).axes["target"] == ["a/b"]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("nrom=fn", "Did you mean 'norm'"),
        ("train.epoch=3", "Did you mean 'train.epochs'"),
        ("norm=bn_gama", "Did you mean 'bn_gamma'"),
        ("norm=FN", "Did you mean 'fn'"),
        ("shots=0", "greater than 0"),
        ("shots=1.5", "valid integer"),
        ("shots=1,", "valid integer"),
        ("train.epochs=0", "greater than 0"),
        ("train.batch_size=1", "greater than or equal to 2"),
        ("train.lr=nan", "finite"),
        ("seed=0,1,00", "has 0 twice"),
        ("target=", "at least 1 character"),
        ("shots", "Expected KEY=VALUE"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(assignment, message):
    with pytest.raises(InputError, match=message):
        Grid.of(parse_assignments([assignment]))


def test_a_stream_is_numpys_for_the_integer_of_its_digest():
    for position in range(20):
        digest = hashlib.sha256(f'[3, "head", {position}]'.encode()).digest()
        expected = np.random.RandomState(np.random.PCG64(int.from_bytes(digest)))
        assert stream(3, "head", position).rand() == expected.rand()


def test_streams_differ_by_seed_name_and_position():
    names = [(0, "a"), (1, "a"), (0, "b"), (0, "a", 0), (0, "a", 1)]
    assert len({stream(*name).randint(2**31) for name in names}) == len(names)
    assert stream(0, "a").rand() == stream(0, "a").rand()


def test_the_manual_lists_every_setting_with_its_default():
    manual = (STUDY.parents[1] / "docs" / "reference" / "settings.md").read_text()
    listed = dict(re.findall(r"^\| `([a-z0-9_.]+)` \| `([^`]+)` \|", manual, re.MULTILINE))
    assert listed == {key: str(value).lower() for key, value in default_settings().items()}


LINKED = {"backbone": {"resnet18": {"source": "big", "train.epochs": 9}, "conv4": {}}}


def cells_of(grid, *keys):
    return [tuple(grid.settings(point)[key] for key in keys) for point in grid.points()]


def test_an_axis_value_brings_its_settings_until_a_later_layer_sets_them():
    keys, preset = ("backbone", "source", "train.epochs"), {"train.epochs": 2, **LINKED}
    grid = Grid.of(preset)
    assert cells_of(grid, *keys) == [("resnet18", "big", 9), ("conv4", "mini_imagenet", 2)]
    assert grid.values("source") == ["big", "mini_imagenet"]
    assert cells_of(Grid.of(preset, {"backbone": "resnet18"}), *keys) == [("resnet18", "big", 9)]
    assert cells_of(Grid.of(preset, {"train.epochs": 1}), *keys[1:]) == [
        ("big", 1),
        ("mini_imagenet", 1),
    ]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"source": ["a", "b"]}, "source is an axis, so backbone=resnet18 cannot"),
        ({"norm": {"fn": {"train.epochs": 1}}}, "both set train.epochs"),
        ({"norm": {"fn": {"train.epoch": 1}}}, "Did you mean 'train.epochs'"),
    ],
)
def test_a_setting_has_one_owner(more, message):
    with pytest.raises(InputError, match=message):
        Grid.of(LINKED | more)


def test_a_combination_is_left_out_unless_it_is_asked_for():
    preset = {"norm": ["bn", "bn_beta"], "shots": [1, 5]}
    study = Study("holes", presets={"demo": preset}, leave_out=[{"shots": 5, "source": "mini_*"}])
    assert cells_of(study._grid("demo"), "norm", "shots") == [("bn", 1), ("bn_beta", 1)]
    assert len(list(study._grid("demo", {"source": "other"}).points())) == 4
    assert len(list(study._grid("demo", {"source": "mini_imagenet", "shots": 5}).points())) == 2
    with pytest.raises(InputError, match="No cell remains"):
        study._grid("demo", {"shots": 5})


@pytest.mark.parametrize("given", ["shots=1,5", ["shots=1,5"], {"shots": ["1", "5"]}])
def test_overrides_are_a_mapping_a_list_of_texts_or_one_text(given):
    assert settings_from(given) == {"shots": ["1", "5"]}
