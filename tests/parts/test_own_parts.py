"""A user's own backbones, norms, methods and data sets."""

import runpy
import textwrap
from typing import Annotated, Literal

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    accuracies,
    encoder_of,
    of_kind,
    plan_for,
    run_without_ray,
    stop_halfway,
)
from pydantic import Field
from torch import nn

from fsray import InputError, StageError
from fsray.engine.execute import Order, execute
from fsray.fewshot import register
from fsray.fewshot.models.encoder import initial_encoder
from fsray.fewshot.models.norms import batch_norms
from fsray.fewshot.stages import job
from fsray.parts import guards
from fsray.store.store import Store


def test_settings_are_typed_and_make_axes(data, tmp_path):
    @register.head
    def fixed(support, labels, query, way: Annotated[int, Field(ge=0)] = 0, by: Literal[1, 2] = 1):
        return F.one_hot(torch.full([len(query)], way), 3) * by

    plan = run_without_ray(
        data, tmp_path, {"method": "fixed", "fixed.way": ["0", "2"], "fixed.by": "2"}
    )
    assert [dict(cell.node.stage.step.settings) for cell in plan.cells] == [
        {"by": 2, "way": 0},
        {"by": 2, "way": 2},
    ]
    for settings, message in [
        ({"fixed.way": -1}, "fixed.way=-1: Input should be greater"),
        ({"fixed.wy": 1}, "Did you mean 'fixed.way'"),
        ({"fixed.by": 3}, "Choose from: 1, 2"),
        ({"method": "fixd"}, "Did you mean 'fixed'"),
    ]:
        with pytest.raises(InputError, match=message):
            plan_for(data, tmp_path, settings)


def test_own_methods_meet_the_same_episodes_and_cannot_read_the_querys_order(data, tmp_path):
    def means(support, labels, query):
        centroids = torch.stack([support[labels == way].mean(0) for way in labels.unique()])
        support.zero_()  # its own copy
        return -torch.cdist(query, centroids)

    register.head(means)

    @register.head
    def from_images(encoder, support, labels, query):
        logits = means(encoder(support), labels, encoder(query))
        nn.init.zeros_(next(encoder.parameters()))
        return logits.detach().numpy()

    @register.head(transductive=True)
    def by_place(support, labels, query):
        return F.one_hot(torch.arange(len(query)) * 3 // len(query))

    methods = ["centroid", "means", "from_images", "by_place"]
    plan = run_without_ray(data, tmp_path, {"method": methods, "episodes": 20})
    built_in, on_features, on_images, guessed = accuracies(plan, tmp_path)
    assert built_in == on_features == on_images
    assert 20 < guessed < 47
    marks = [
        Store(tmp_path).get(cell.node.key).manifest.facts.get("transductive") for cell in plan.cells
    ]
    assert marks == [None, None, None, True]


def test_a_method_that_is_transductive_on_real_features_alone_fails_its_cell(data, tmp_path):
    @register.head
    def shy(support, labels, query):
        return query[:, :3] - (query.mean(dim=0)[:3] if len(query) > 6 else 0)

    plan_for(data, tmp_path, {"method": "shy"})
    with pytest.raises(StageError, match="'shy', a query's logits depend on the other queries"):
        run_without_ray(data, tmp_path, {"method": "shy"})


class Aliased(nn.Module):
    """As the papers write theirs: each layer under two names, and `view` to flatten."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, stride=4), nn.BatchNorm2d(4)
        self.trunk = nn.Sequential(self.conv, self.norm, nn.ReLU(), nn.Dropout(0.3))

    def forward(self, images):
        return self.trunk(images).view(len(images), -1)


def test_every_kind_of_method_runs_on_an_own_backbone_and_an_own_norm(data, tmp_path):
    register.backbone("aliased")(Aliased)
    register.norm("layer")(lambda channels: nn.GroupNorm(1, channels))
    methods = ["fine_affine", "finetune", "startup", "maml", "matchingnet"]
    settings = {"backbone": "aliased", "norm": ["fn", "layer"], "method": methods, "episodes": 2}
    plan = run_without_ray(data, tmp_path, settings)
    assert len(accuracies(plan, tmp_path)) == 10
    settings |= {"norm": "layer", "method": "protonet", "feature_wise": "ft"}
    assert not batch_norms(encoder_of(run_without_ray(data, tmp_path, settings), tmp_path, "adapt"))
    with pytest.raises(InputError, match="statistics, and aliased with norm=layer has none"):
        plan_for(data, tmp_path, {"backbone": "aliased", "norm": "layer", "method": "adabn"})


@pytest.mark.parametrize("backbone", ["resnet10", "aliased"])
def test_an_own_norm_starts_from_the_same_convolutions(backbone, data, tmp_path):
    register.backbone("aliased")(Aliased)
    register.norm("mixing")(lambda channels: nn.Conv2d(channels, channels, 1))
    plan = plan_for(data, tmp_path, {"backbone": backbone, "norm": ["bn", "mixing"]})
    plain, own = (
        initial_encoder(node.stage.architecture, 7).state_dict()
        for node in of_kind(plan, "pretrain")
    )
    assert all(torch.equal(own[name], each) for name, each in plain.items() if each.ndim == 4)


def test_dropout_is_seeded_and_a_resumed_training_is_the_same(data, tmp_path, monkeypatch):
    register.backbone("aliased")(Aliased)
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    whole = run_without_ray(data, tmp_path / "a", {"backbone": "aliased"})
    (node,), store = of_kind(whole, "pretrain"), Store(tmp_path / "b")
    execute(Order.of(node.parents["images"]), store, CPU)
    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(node), store, CPU, progress=stop_halfway)
    torch.manual_seed(1)
    resumed = execute(Order.of(node), store, CPU).manifest
    assert resumed.checksums == Store(tmp_path / "a").get(node.key).manifest.checksums


def test_a_data_set_of_paths_equals_its_folder(data, tmp_path):
    @register.dataset
    def listed(data):
        return [(path, path.parent.name) for path in sorted(data.glob("novel/*/*"))]

    @register.dataset
    def patients(data):
        return [(path, label, int(path.stem) // 2) for path, label in listed(data)]

    folder, same, grouped = plan_for(
        data, tmp_path, {"target": ["novel", "listed", "patients"]}
    ).cells
    assert folder.node.key == same.node.key != grouped.node.key
    assert grouped.datasets.target.dataset.groups.max() == 7


FAULTS = [
    ("backbone", "def part(width): ...", r"backbone 'part' takes \(width\).* needs a default"),
    ("backbone", "def part(): return 3", "backbone 'part': It must give a torch.nn.Module"),
    (
        "backbone",
        "def part(): return nn.Conv2d(3, 4, 3)",
        r"\[batch, features\], and is \[3, 4, 14, 14\]",
    ),
    (
        "backbone",
        "def part(): return nn.Linear(5, 5)",
        "backbone 'part' fails at image_size=16: RuntimeError",
    ),
    (
        "backbone",
        "def part(): return nn.Sequential(nn.BatchNorm2d(3, 1e-5, 0.1, True, False), nn.Flatten())",
        "depend on chance or on the other images",
    ),
    (
        "backbone",
        """
        class part(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = [nn.Linear(16, 2)]
            def forward(self, images):
                return self.layers[0](images).flatten(1)
        """,
        r"state_dict\(\) does not restore it",
    ),
    ("backbone", "def part(widths=(1, 2)): ...", r"default of widths is \(1, 2\)"),
    ("backbone", "def part(width: int = 'wide'): ...", "default of part.width"),
    ("norm", "def part(): ...", r"a norm takes \(channels\)"),
    ("norm", "def part(c): return nn.MaxPool2d(2)", "norm 'part': Its output must have the shape"),
    (
        "norm",
        "def part(c): return nn.GroupNorm(3, c)",
        r"norm 'part' fails in resnet10: .*faulty.py, line 4",
    ),
    ("head", "def part(support, query): ...", r"a head takes \(support, labels, query\) or"),
    (
        "head",
        "def part(s, y, q): return q[:, 0]",
        r"head 'part' must give .*\[6, 3\], and gives \[6\]",
    ),
    ("head", "def part(s, y, q): return q[:, :3] / 0", "not finite"),
    ("head", "def part(s, y, q): return q[:, :3] - q.mean()", r"transductive=True"),
    ("head", "def part(s, y, q): return eval('q')", "uses eval, which hides"),
    ("head", "def part(s, y, q): rand()\nfrom numpy.random import rand", "could not seed it"),
    ("head", "def head(s, y, q): ...", "name of one of fsray's settings"),
    ("head", "def part(s, y, q):\n    import helpers", "Import it at the top"),
    (
        "head",
        "def part(s, y, q): return LOCK\nLOCK = __import__('threading').Lock()",
        "for the workers",
    ),
    ("dataset", "def part(): return []", "dataset 'part': It gives no images"),
    (
        "dataset",
        "def part(): return [(torch.ones(3, 8, 8), 0)]",
        "Image 0 is a Tensor of torch.float32",
    ),
    ("dataset", "def part(): return [('a.png', 0.5)]", "0.5 where a text or a whole number"),
    ("dataset", "def part(): return [('gone.png', 0)]", "gone.png"),
    ("dataset", "def part(): yield 1 / 0", "dataset 'part' fails: ZeroDivisionError"),
]


@pytest.mark.parametrize(("kind", "source", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_faulty_part_is_refused_at_planning_by_name(kind, source, message, data, tmp_path):
    head = f"import torch\nfrom torch import nn; from fsray import register\n@register.{kind}\n"
    (tmp_path / "faulty.py").write_text(head + textwrap.dedent(source).strip())
    runpy.run_path(str(tmp_path / "faulty.py"), run_name="faulty")
    with pytest.raises(InputError, match=message):
        plan_for(data, tmp_path, {"target" if kind == "dataset" else kind: "part"})


def test_two_parts_cannot_share_a_name():
    register.backbone("twice")(Aliased)
    register.backbone("twice")(Aliased)
    with pytest.raises(InputError, match="Two parts are named 'twice'"):
        register.norm("twice")(lambda channels: nn.Identity())


def test_logits_that_are_not_finite_are_blamed_on_a_rate_only_if_the_head_has_one(data, tmp_path):
    @register.head
    def closed(support, labels, query):
        return query[:, :3] / (len(query) < 12)  # sound on the few queries of planning

    @register.head
    def stepped(support, labels, query, inner_lr: float = 0.1):
        return closed(support, labels, query)

    with pytest.raises(StageError, match=r"head 'closed' are not finite. .* division by zero"):
        run_without_ray(data, tmp_path, {"method": "closed"})
    with pytest.raises(StageError, match=r"not finite. stepped.inner_lr may be too high"):
        run_without_ray(data, tmp_path, {"method": "stepped"})


def as_kept(network, maps):
    network.kept = {"maps": [maps]}
    return maps.mean((2, 3))


@pytest.mark.parametrize(
    ("ending", "method"),
    [
        (as_kept, "centroid"),
        (as_kept, "dynamic_distillation"),
        (lambda _, maps: maps.mean((2, 3), keepdim=True).squeeze(), "fine_affine"),
        (lambda _, maps: maps.mean((2, 3)).half(), "centroid"),
    ],
    ids=["keeps maps", "keeps maps as a teacher", "squeezes", "gives float16"],
)
def test_a_backbone_in_a_usual_form_scores_as_a_plain_one(ending, method, data, tmp_path):
    @register.backbone
    class Mine(nn.Sequential):
        def __init__(self, is_plain: bool = True):
            super().__init__(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU())
            self.is_plain = is_plain

        def forward(self, images):
            maps = super().forward(images)
            return maps.mean((2, 3)) if self.is_plain else ending(self, maps)

    # Nine support images in batches of four leave one by itself.
    settings = {"backbone": "Mine", "Mine.is_plain": [True, False], "method": method, "shots": 3}
    plain, other = accuracies(run_without_ray(data, tmp_path, settings), tmp_path)
    assert other == pytest.approx(plain, abs=1.5)


def test_none_stands_for_the_word(data, tmp_path):
    assert plan_for(data, tmp_path, {"dirichlet": [None, 2]}).grid.axes["dirichlet"] == ["none", 2]


@pytest.mark.parametrize("kind", ["head", "backbone"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os._exit(0)", r"'part' fails .* calls os._exit\(0\) \(mine.py, line 5\)"),
        ("_exit(3)", "_exit, which would end the command"),
        ("time.sleep(60)", r"'part' has not ended its trial after . s \(mine.py, line 5\)"),
    ],
)
def test_a_part_that_exits_or_hangs_is_refused(kind, fault, message, data, tmp_path, monkeypatch):
    if "sleep" in fault:
        monkeypatch.setattr(guards, "_LEAST_SECONDS", 0)
        monkeypatch.setenv("FSRAY_SILENCE_SECONDS", "0.5")
    heading = "import os, time, fsray\nfrom os import _exit\n"
    inputs = "s, y, q" if kind == "head" else ""
    text = f"{heading}@fsray.register.{kind}\ndef part({inputs}):\n    {fault}\n"
    (tmp_path / "mine.py").write_text(text)
    runpy.run_path(str(tmp_path / "mine.py"), run_name="mine")
    with pytest.raises(InputError, match=message):
        plan_for(data, tmp_path, {"method" if kind == "head" else kind: "part"})
