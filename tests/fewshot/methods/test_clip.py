"""A small untrained CLIP, from a cache that the tests fill: its heads, names and preprocessing."""

import json
import shutil
from contextlib import nullcontext

import huggingface_hub.constants
import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    draw_episodes,
    fsray_command,
    hub_folder,
    of_kind,
    plan_for,
    run_without_ray,
)
from PIL import Image
from safetensors.torch import save_file

from fsray import InputError
from fsray.fewshot import register
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.class_names import class_names
from fsray.fewshot.methods.heads.tip_adapter import TipAdapter
from fsray.fewshot.methods.loops.predicting import FeatureScene
from fsray.fewshot.methods.prompts import ClassNames, Wording
from fsray.fewshot.models import hubs
from fsray.fewshot.stages.job import TorchJob
from fsray.store.store import Store

MODEL = {
    "embed_dim": 8,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 16, "layers": 2, "width": 64, "patch_size": 8},
    "text_cfg": {"context_length": 12, "width": 8, "heads": 2, "layers": 2},
}
PIXELS = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4], "interpolation": "bicubic"}
LABELS = ["AnnualCrop", "forest", "sea_lake"]
NAMES = ("annual crop", "forest", "sea lake")
CLIP = {"backbone": "clip:some/model", "target": "land", "pool": "all", "method": "zero_shot"}


@pytest.fixture
def published(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    folder = hub_folder(tmp_path / "hub", "some/model")
    design = {"model_cfg": MODEL, "preprocess_cfg": PIXELS}
    (folder / "open_clip_config.json").write_text(json.dumps(design))
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**MODEL).state_dict(), folder / "open_clip_model.safetensors")
    return folder


@pytest.fixture
def land(tmp_path):
    """Images of several sizes, none of them square."""
    random = np.random.RandomState(0)
    for label in LABELS:
        (folder := tmp_path / "data" / "land" / label).mkdir(parents=True)
        for number in range(7):
            shape = random.permutation([20 + number, 33 + 2 * number])
            pixels = random.randint(256, size=(*shape, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    return tmp_path / "data"


def predictor_of(cell, store):
    parents = {role: store.get(parent.key) for role, parent in cell.node.parents.items()}
    return cell.node.stage.predictor(
        TorchJob(cell.node.key, store, parents, store.root, "cpu", print)
    )


def test_zero_shot_is_open_clips_own_from_the_files(published, land, tmp_path):
    settings = CLIP | {"prompts": "a {}|the {} here|a {}|the {} here", "shots": [1, 2]}
    plan = run_without_ray(land, tmp_path / "store", settings)
    assert len({cell.node.parents["texts"].key for cell in plan.cells}) == 1
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{published}")
    files = sorted(land.glob("land/*/*.png"))
    images = model.eval().encode_image(torch.stack([transform(Image.open(e)) for e in files]))
    texts = [open_clip.tokenize([f"a {name}", f"the {name} here"], 12) for name in NAMES]
    classes = torch.stack([model.encode_text(each, normalize=True).mean(0) for each in texts])
    expected = 100 * F.normalize(images) @ F.normalize(classes).T
    for cell in plan.cells:
        predictor = predictor_of(cell, Store(tmp_path / "store"))
        episodes = predictor.episodes
        for support, query, logits in zip(
            episodes.support, episodes.query, predictor.logits(episodes), strict=True
        ):
            ways = list(dict.fromkeys(support // 7))
            torch.testing.assert_close(logits, expected[query][:, ways], atol=1e-3, rtol=0)


def test_every_head_runs_on_it_and_says_what_it_saw(published, land, tmp_path):
    methods = ["cosine", "zero_shot", "tip_adapter", "lora", "tim"]
    settings = CLIP | {"method": methods, "tip_adapter.views": 2, "episodes": 2}
    plan, store = run_without_ray(land, tmp_path, settings), Store(tmp_path)
    saw = [set(store.get(e.node.key).manifest.facts) - {"episodes_digest"} for e in plan.cells]
    assert saw == [set(), *[{"class_names"}] * 3, {"transductive", "count_prior"}]
    assert len(of_kind(plan, "features")) == 3  # the images, their views and the texts
    assert any("'annual crop', 'forest', 'sea lake'" in note for note in plan.notes)


def test_names_and_prompts_reach_the_keys_of_the_heads_that_read_them(published, land, tmp_path):
    def keys(**settings):
        plan = plan_for(land, tmp_path, CLIP | {"method": ["cosine", "zero_shot"]} | settings)
        return [cell.node.key for cell in plan.cells]

    (file := tmp_path / "names.csv").write_text(
        "AnnualCrop,annual crop\nforest,forest\nsea_lake,sea lake"
    )
    assert keys(class_names=file) == keys()
    file.write_text(file.read_text() + "s")
    (land / "land" / "forest").rename(land / "land" / "grove")
    renamed = keys()
    (land / "land" / "grove").rename(land / "land" / "forest")
    for changed in (keys(class_names=file), keys(prompts="{}"), renamed):
        assert [a == b for a, b in zip(changed, keys(), strict=True)] == [True, False]


def test_what_cannot_be_read_is_refused_with_the_remedy(
    published, land, data, tmp_path, monkeypatch
):
    for folder, settings, reason in [
        (data, {"target": "novel"}, r"only numbers \(class0.*class_names=FILE"),
        (land, {"prompts": "a photo"}, r"needs \{\}"),
        (land, {"backbone": "resnet10", "source": "none"}, "text tower, as a clip:NAME"),
        (land, {"backbone": "clip:ViT-B-32"}, "names no repository"),
        (land, {"weights": "scratch", "source": "none"}, "text tower is random"),
        (land, {"image_size": 32}, "cannot run at image_size=32"),
    ]:
        with pytest.raises(InputError, match=reason):
            plan_for(folder, tmp_path, CLIP | settings)
    options = "--backbone", CLIP["backbone"], "--method", "zero_shot", "--image-size", 16
    options += "--ways", 3, "--shots", 1, "--queries", 2, "--out", tmp_path
    long = fsray_command(
        "evaluate", land / "land", *options, "--set", "prompts=" + "very " * 12 + "{}"
    )
    assert (long.exit_code, "Shorten the prompt" in long.output) == (1, True)

    design = {"model_cfg": MODEL | {"text_cfg": {"hf_tokenizer_name": "another"}}}
    (published / "open_clip_config.json").write_text(json.dumps(design))
    with pytest.raises(InputError, match="has hf_tokenizer_name"):
        plan_for(land, tmp_path, CLIP)
    shutil.rmtree(tmp_path / "hub")
    for weights in ("fixed", "scratch"):
        settings = CLIP | {"image_size": 224, "weights": weights, "source": "none"}
        settings |= {"method": "cosine"} if weights == "scratch" else {}
        assert "yet to download" in plan_for(land, tmp_path, settings).problems[0]
    monkeypatch.setattr(hubs, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install open_clip_torch"):
        plan_for(land, tmp_path, CLIP)


def test_planning_tries_a_users_head_on_texts_that_differ(published, land, tmp_path):
    @register.head
    def by_text(support, labels, query, text):
        texts = text.features(text.tested)
        assert len(texts.unique(dim=0)) == len(texts)
        return query @ texts.T

    assert not plan_for(land, tmp_path, CLIP | {"method": "by_text"}).problems


def test_a_users_head_gets_the_names_of_its_episodes_classes(land, tmp_path):
    @register.head
    def by_name(support, labels, query, names):
        return torch.tensor([float(len(each)) for each in names]).expand(len(query), -1)

    settings = {"target": "land", "pool": "all", "source": "none", "method": "by_name"}
    (cell,) = run_without_ray(land, tmp_path, settings).cells
    predictor = predictor_of(cell, Store(tmp_path))
    lengths = np.array([11, 6, 8])[predictor.episodes.support[:, ::2] // 7]
    assert predictor.logits(predictor.episodes)[:, 0].tolist() == lengths.tolist()


@pytest.mark.parametrize(("alpha", "beta", "epochs"), [(1, 5.5, 0), (0, 5.5, 0), (2, 1, 5)])
def test_tip_adapter_follows_its_equations(alpha, beta, epochs):
    generator, labels = torch.Generator().manual_seed(0), np.arange(40) % 4
    features, views, texts = (
        torch.randn(*shape, 6, generator=generator).double() for shape in ([40], [40, 3], [4])
    )
    episodes, texts = draw_episodes(labels), F.normalize(texts)
    names = ClassNames(Wording(names=(), prompts=()), labels, texts)
    scene = FeatureScene(
        "", episodes, 0, CPU, 1, nullcontext, None, features, None, views, names=names
    )
    head = TipAdapter(alpha=alpha, beta=beta, epochs=epochs, lr=0.05)
    own_labels = torch.from_numpy(episodes.support_labels)

    def plain(f, keys, classes):
        cache = (-beta * (1 - F.normalize(f) @ keys.T)).exp() @ F.one_hot(own_labels).double()
        return 100 * F.normalize(f) @ classes.T + alpha * cache

    ours = head.on_features(scene).logits(episodes)
    for support, query, logits in zip(episodes.support, episodes.query, ours, strict=True):
        keys, classes = F.normalize(views[support].mean(1)), texts[labels[support[::2]]]
        optimiser = torch.optim.AdamW([keys.requires_grad_()], 0.05, eps=1e-4, weight_decay=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
        for epoch in range(epochs):
            optimiser.zero_grad()
            F.cross_entropy(plain(views[support, epoch % 3], keys, classes), own_labels).backward()
            optimiser.step()
            schedule.step()
        torch.testing.assert_close(logits, plain(features[query], keys, classes))


def test_published_weights_get_timms_preprocessing_to_the_pixel(land, tmp_path):
    name, file = "test_resnet.r160_in1k", tmp_path / "weights.pth"
    torch.save(timm.create_model(name).state_dict(), file)
    settings = {"backbone": f"timm:{name}@{file}", "source": "none"}
    settings |= {"target": "land", "pool": "all", "image_size": 32, "method": "cosine"}
    own = run_without_ray(land, tmp_path, settings).cells[0].materials.target
    scratch, protocol = (
        plan_for(land, tmp_path, settings | other).cells[0].materials.target
        for other in ({"weights": "scratch"}, {"preprocessing": "protocol"})
    )
    assert scratch.key == protocol.key != own.key
    config = timm.models.get_pretrained_cfg(name)
    transform = timm.data.create_transform(
        32, interpolation=config.interpolation, crop_pct=config.crop_pct, mean=[0], std=[1]
    )
    expected = [transform(Image.open(each)) for each in sorted(land.glob("land/*/*.png"))]
    bank = ImageBank.open(Store(tmp_path).get(own.key).folder, CPU)
    torch.testing.assert_close(bank.centre_crops(np.arange(21), 32), torch.stack(expected))


def test_labels_read_as_words():
    labels = ["AnnualCrop", "sea_lake", "001.Black_footed_Albatross", "Tomato___Leaf_Mold"]
    labels += ["MRIScan", "n", "Boeing 737-200", "Forêt"]
    assert class_names(labels, "labels", "mine") == (
        *("annual crop", "sea lake", "black footed albatross", "tomato leaf mold"),
        *("mri scan", "n", "boeing 737-200", "forêt"),
    )
    for labels in (["cat", "07"], ["n01532829"], ["class_3"]):
        with pytest.raises(InputError, match="only numbers"):
            class_names(labels, "labels", "mine")
    with pytest.raises(InputError, match="all be called 'annual crop'"):
        class_names(["AnnualCrop", "annual_crop"], "labels", "mine")
    assert class_names(["SeaLake"], "openai_eurosat", "mine") == ("lake or sea",)


@pytest.mark.parametrize(
    "text",
    [
        '007,"moles, benign"\nSeaLake,lake\n',
        "My classes\n\nLabel;Name\nsea lake; lake ;\n;;\n7;moles, benign\n8;another\n",
        "SEALAKE\tlake\r\n007\tmoles,  benign\r\nSEALAKE\tlake",
    ],
)
def test_a_file_of_names_is_read_as_people_save_it(text, tmp_path):
    (file := tmp_path / "names.csv").write_text(text, encoding="utf-8-sig", newline="")
    assert class_names(["007", "SeaLake"], str(file), "mine") == ("moles, benign", "lake")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a,one\n", "no name for these classes of mine: 'b'"),
        ("a,one\nb,two, or three\n", "line 2, has more than a label"),
        ("a,one\nb,two\nA,three\n", "line 3, gives 'A' a second name"),
        ("one\ntwo\n", "no line that starts with a label such as 'a'"),
    ],
)
def test_an_ambiguous_file_of_names_is_refused(text, reason, tmp_path):
    (file := tmp_path / "names.csv").write_text(text)
    with pytest.raises(InputError, match=reason):
        class_names(["a", "b"], str(file), "mine")
