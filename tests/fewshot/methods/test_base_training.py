"""ImageNet's recipe: SGD with a schedule, streamed images, validation and mixed precision."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    of_kind,
    plan_for,
    random_bank,
    run_without_ray,
    small_encoder,
    stop_halfway,
)
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms
from torchvision.transforms.functional import to_tensor

from fsray import Training
from fsray.engine.execute import Order, execute
from fsray.fewshot.data import packed
from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.methods.loops.on_batches import BatchTrainer
from fsray.fewshot.models.classifiers import CosineClassifier
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.settings import Augment, Train
from fsray.fewshot.stages import job
from fsray.fewshot.stages.pretrain import CLASSIFIER_FILE
from fsray.store.store import Store
from fsray.streams import stream

AUGMENT = Augmenter(Augment(), 16)


def trainer_for(**settings):
    return BatchTrainer(
        Training(), small_encoder(), random_bank(), AUGMENT, Train(**settings), "bn", 0
    )


def bank_of(node, root):
    return ImageBank.open(execute(Order.of(node), Store(root), CPU).folder, CPU)


@pytest.fixture
def photos(tmp_path):
    """Oblong JPEGs, of more pixels than they are stored with."""
    random = np.random.RandomState(0)
    for number in range(24):
        path = tmp_path / "photos" / f"kind{number // 8}" / f"{number:02}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.randint(256, size=(9, 9, 3), dtype=np.uint8))
        coarse.resize((72, 54) if number % 2 else (36, 90)).save(path)
    return tmp_path / "photos"


def test_sgd_follows_torchs_own_schedule():
    trainer = trainer_for(optimiser="sgd", lr=0.1, weight_decay=0.01, decay_every=2)
    model, bank = copy.deepcopy(trainer.model).train(), trainer.bank
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.1)
    for epoch in range(5):
        trainer.run_epoch(epoch)
        batch = stream(0, "data order", epoch).permutation(40)
        logits = model(AUGMENT(bank, batch, stream(0, "augmentation", epoch)))
        optimiser.zero_grad()
        F.cross_entropy(logits, torch.from_numpy(bank.labels[batch])).backward()
        optimiser.step()
        schedule.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def test_mixed_precision_rounds_the_pass_and_keeps_the_weights_whole():
    mixed, full = trainer_for(), trainer_for()
    mixed.given.encoder.precision = "bf16"
    losses = [each.run_epoch(0)["train_loss"].item() for each in (mixed, full)]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert {each.dtype for each in mixed.model.parameters()} == {torch.float32}


def test_the_cosine_classifier_worked_out_on_paper():
    classifier = CosineClassifier(torch.tensor([[0.0, 2], [3, 4]]))
    logits = classifier(torch.tensor([[6.0, 8]]))
    assert logits[0].tolist() == pytest.approx([10 * 2 * 0.8, 10 * 5 * 1])


@pytest.mark.parametrize("source", ["photos", "digits"])
def test_streamed_images_are_the_decoded_ones(source, photos, data, tmp_path):
    settings = {"source": photos if source == "photos" else source, "train.stream": [False, True]}
    decoded, streamed = (
        bank_of(node.parents["images"], tmp_path)
        for node in of_kind(plan_for(data, tmp_path, settings), "pretrain")
    )
    indices = np.array([23, 0, 7, 7])
    assert torch.equal(streamed.take(indices), decoded.take(indices))
    np.testing.assert_equal(streamed.labels, decoded.labels)


def test_streamed_crops_are_cut_from_the_full_size_files(photos, data, tmp_path):
    plan = plan_for(data, tmp_path, {"source": photos, "train.stream": True})
    bank, indices = bank_of(of_kind(plan, "images")[0], tmp_path), np.arange(24)
    augment = Augmenter(Augment(jitter=0), 16)
    views = augment(bank, indices, stream(0, "test"))
    draws = augment.draw(bank.native_sizes, 18, stream(0, "test"))
    for view, file, box, flip in zip(
        views, sorted(photos.glob("*/*")), draws.boxes, draws.flips, strict=True
    ):
        image = Image.open(file)
        left, top, width, height = box * np.tile(image.size, 2) // 18
        crop = transforms.functional.resized_crop(image, top, left, height, width, [16, 16])
        assert (view - to_tensor(crop).flip([2] * int(flip))).abs().mean() < 0.01


def test_streaming_holds_a_batch_in_memory_and_not_the_data(data, tmp_path):
    settings = {"source": "digits", "train.stream": True, "image_size": 224}
    folder = execute(
        Order.of(of_kind(plan_for(data, tmp_path, settings), "images")[0]), Store(tmp_path), CPU
    ).folder
    tracemalloc.start()
    ImageBank.open(folder, CPU).take(np.arange(4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    on_disk = sum(file.stat().st_size for file in folder.iterdir())
    assert max(peak, on_disk) < 1797 * 257**2 * 3 / 50


def test_interrupted_packing_goes_on_to_the_same_file(photos, data, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(packed, "_IMAGES_IN_A_BLOCK", 6)
    node = of_kind(plan_for(data, tmp_path, {"source": photos, "train.stream": True}), "images")[0]
    store, shares = Store(tmp_path), []

    with pytest.raises(KeyboardInterrupt):
        execute(Order.of(node), store, CPU, progress=stop_halfway)
    folder = execute(Order.of(node), store, CPU, progress=shares.append).folder
    assert shares == [0, 0.75, 1]
    files = b"".join(file.read_bytes() for file in sorted(photos.glob("*/*")))
    assert (folder / packed.PACKED_FILE).read_bytes() == files
    assert packed.PackedImages.open(folder).offsets[-1] == len(files)


def test_a_target_at_its_own_size_and_aspect_is_torchvisions_and_shares_the_training(
    photos, data, tmp_path
):
    settings = {
        "target": photos,
        "pool": "all",
        "target_size": ["same", 24],
        "target_aspect": "keep",
    }
    plan = plan_for(data, tmp_path, settings)
    assert plan.counts()["pretrain"]["total"] == 1
    features = plan.cells[1].node.parents["features"]
    crops = bank_of(features.parents["images"], tmp_path).centre_crops(np.arange(24), 24)
    steps = transforms.Compose(
        [transforms.Resize(27), transforms.CenterCrop(27), transforms.CenterCrop(24), to_tensor]
    )
    assert features.stage.image_size == 24
    torch.testing.assert_close(
        crops, torch.stack([steps(Image.open(file)) for file in sorted(photos.glob("*/*"))])
    )


def test_the_best_epoch_on_held_out_images_is_stored_with_its_classifier(data, tmp_path):
    settings = {"source": "novel", "target": "base", "queries": 2, "validation": "holdout"}
    plan = run_without_ray(data, tmp_path, settings | {"train.epochs": 6, "train.lr": 0.05})
    (node,), store = of_kind(plan, "pretrain"), Store(tmp_path)
    train, held_out = (
        set(node.parents[role].stage.dataset.items) for role in ("images", "validation")
    )
    assert (len(train), len(held_out), train & held_out) == (72, 18, set())

    stored, bank = store.get(node.key), bank_of(node.parents["validation"], tmp_path)
    features = Encoder.load(node.stage.architecture, stored.folder, CPU)(
        bank.centre_crops(np.arange(18), 16)
    )
    logits = F.linear(features, **load_file(stored.folder / CLASSIFIER_FILE))
    curve = stored.manifest.curves["val_accuracy"]
    assert len(curve) == 6
    assert 100 * (logits.argmax(1).numpy() == bank.labels).mean() == pytest.approx(max(curve))
