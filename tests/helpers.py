from pathlib import Path

import numpy as np
import torch
from PIL import Image
from typer.testing import CliRunner

from fsray.cli.app import app
from fsray.engine.in_process import run_here
from fsray.engine.schedule import Schedule
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.data.catalog import open_dataset
from fsray.fewshot.data.sampling import EpisodePool, EpisodeSampler
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.methods.loops.batches import Batches
from fsray.fewshot.methods.loops.on_target import TargetScene
from fsray.fewshot.methods.method import distinct_methods
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.encoder import Encoder, initial_encoder
from fsray.fewshot.models.norms import batch_norms
from fsray.fewshot.planning.planner import FewShotPlanner
from fsray.fewshot.results.accuracies import read_accuracies
from fsray.fewshot.settings import Shape
from fsray.store.store import Store
from fsray.study.grid import Grid
from fsray.study.plan import make_plan

STUDY = Path(__file__).parents[1] / "studies" / "ablation_affines.py"
CPU = torch.device("cpu")
METHODS = distinct_methods()
FITTED = ["baseline", "fine_affine", "adabn", "adabn_fine_affine"]
S3_LOGIN = {"AWS_ACCESS_KEY_ID": "an-access-key", "AWS_SECRET_ACCESS_KEY": "a-secret-key"}

TINY = {
    "source": "base",
    "target": "novel",
    "image_size": 16,
    "model.width": 4,
    "model.stem": "small",
    "train.epochs": 2,
    "train.batch_size": 16,
    "adabn.epochs": 2,
    "head.epochs": 3,
    "ways": 3,
    "shots": 2,
    "queries": 4,
    "episodes": 6,
}
# `TINY` is pinned with the stored study, so the later methods' settings stand apart.
BRIEF = {
    "startup.epochs": 2,
    "startup.batch_size": 8,
    "startup.probe_steps": 1,
    "episodic.epochs": 2,
    "episodic.steps": 2,
    "episodic.queries": 2,
    "episodic.validation_episodes": 0,
    "maml.steps": 2,
    "maml.tasks": 2,
    "gnn.width": 4,
    "adam_head.steps": 5,
    "ata.steps": 1,
    "ata.step_size": 1.0,
    "styleadv.blocks": 1,
    "simclr.epochs": 2,
    "simclr.batch_size": 8,
    "simclr.probe_steps": 1,
    "dynamic_distillation.epochs": 2,
    "tim.steps": 5,
    "alpha_tim.steps": 5,
    "pt_map.steps": 3,
    "tsa.steps": 3,
    "pmf.steps": 3,
    "lora.steps_per_shot": 2,
}


def write_classes(root, classes, images, seed=0, side=20):
    """Each class is a pattern of its own under heavy noise."""
    random = np.random.RandomState(seed)
    for label in range(classes):
        folder = root / f"class{label}"
        folder.mkdir(parents=True)
        pattern = random.rand(2, 2, 3).repeat(side // 2, axis=0).repeat(side // 2, axis=1)
        for number in range(images):
            pixels = 0.4 * pattern + 0.6 * random.rand(side, side, 3)
            Image.fromarray((255 * pixels).astype(np.uint8)).save(folder / f"{number:02}.png")
    return root


def read(path, **options):
    """Open the data set at `path`, as a folder under --data."""
    return open_dataset(path.name, path.parent, Workspace(path.parent / ".cache"), **options)


def write_image(path, colour="grey", size=(8, 8), format=None):
    """One colour, but for a last pixel that keeps it from counting as blank."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", size, colour)
    image.putpixel((size[0] - 1, size[1] - 1), (1, 200, 3))
    image.save(path, format or "PNG")
    return path


def random_bank(count=40, side=18, classes=4, device=CPU):
    pixels = np.random.RandomState(0).randint(256, size=(count, side, side, 3), dtype=np.uint8)
    return ImageBank(pixels, np.arange(count) % classes, np.full((count, 2), side), device)


def small_encoder(backbone="resnet10", seed=0):
    shape = Shape(width=4, stem="small")
    return initial_encoder(Architecture(backbone=backbone, shape=shape), seed)


@torch.no_grad()
def scramble_norms(encoder):
    """Fresh norm layers are the identity, which would hide a mistake in applying them."""
    generator = torch.Generator().manual_seed(0)
    for layer in batch_norms(encoder).values():
        for tensor in (layer.weight, layer.running_var):
            tensor.uniform_(0.5, 1.5, generator=generator)
        for tensor in (layer.bias, layer.running_mean):
            tensor.uniform_(-0.2, 0.2, generator=generator)
    return encoder


def draw_episodes(labels, groups=None, **settings):
    defaults = {"ways": 3, "shots": 2, "queries": 4, "episodes": 5, "min_class_size": 0, "seed": 0}
    return EpisodeSampler(**defaults | settings).draw(EpisodePool.of(labels, groups, "all"))


def adapter_for(step, encoder, bank, unlabelled, augment):
    batches = Batches(bank, unlabelled, augment, step.batch_size, 0)
    return step.trainer(TargetScene(encoder, batches, None, None, 0))


def plan_for(data, store, settings=(), baseline=(), timed_alone=False):
    grid = Grid.of(TINY, BRIEF, dict(settings))
    inputs = FewShotPlanner(data, Workspace(store / "cache"), download=False)
    return make_plan(grid, dict(baseline), inputs, Store(store), timed_alone)


def run_without_ray(data, store, settings=(), baseline=()):
    plan = plan_for(data, store, settings, baseline)
    plan.prepare(Store(store))
    run_here(Schedule(plan.pending), Store(store), "cpu", lambda: None)
    return plan


def accuracies(plan, store):
    return [read_accuracies(Store(store).get(cell.node.key).folder).mean() for cell in plan.cells]


def fsray_command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def as_options(settings):
    def text(value):
        return ",".join(map(str, value)) if isinstance(value, list) else value

    return [word for key, value in settings.items() for word in ("--set", f"{key}={text(value)}")]


def along_a_direction(parameters, loss, step=1e-8):
    """The slope that the parameters' `grad` gives, and that of central differences of `loss()`."""
    generator = torch.Generator().manual_seed(0)
    moves = [torch.randn(each.shape, generator=generator).double() for each in parameters]
    exact = sum((each.grad * move).sum() for each, move in zip(parameters, moves, strict=True))
    losses = []
    for distance in (step, -2 * step):
        for each, move in zip(parameters, moves, strict=True):
            each.data += distance * move
        losses.append(loss().item())
    return exact.item(), (losses[0] - losses[1]) / (2 * step)


def of_kind(plan, kind):
    return [node for node in plan.nodes.values() if node.stage.kind == kind]


def stop_halfway(share):
    if share == 0.5:
        raise KeyboardInterrupt


def encoder_of(plan, store, kind):
    (node,) = of_kind(plan, kind)
    return Encoder.load(node.stage.architecture, Store(store).get(node.key).folder, CPU)


def hub_folder(cache, name):
    """Where a cache of the Hugging Face hub keeps that repository's files."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return folder
