import numpy as np
import pytest
import torch
from helpers import CPU, random_bank, read, write_classes
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.data.bank import PIXELS_FILE, ImageBank, write_index
from fsray.fewshot.data.decode import decode, stored_side
from fsray.fewshot.settings import Augment


def test_a_batch_matches_torchvision_an_image_at_a_time():
    bank, augment = random_bank(), Augmenter(Augment(), 16)
    images = bank.take(np.arange(len(bank)))
    draws = augment.draw(bank.native_sizes, 18, np.random.RandomState(0))
    views = augment.apply(images, draws)
    for index, image in enumerate(images):
        left, top, width, height = draws.boxes[index].tolist()
        brightness, contrast, saturation = draws.jitter[index].tolist()
        view = functional.resized_crop(image, top, left, height, width, [16, 16], antialias=False)
        view = functional.adjust_contrast(functional.adjust_brightness(view, brightness), contrast)
        view = functional.adjust_saturation(view, saturation)
        view = functional.hflip(view) if draws.flips[index] else view
        torch.testing.assert_close(views[index], view, atol=1e-4, rtol=0)


def test_shifts_move_whole_pixels_and_repeat_the_edge():
    bank, augment = random_bank(200, 16), Augmenter(Augment(crop="shift", shift=2, jitter=0), 16)
    images = bank.take(np.arange(len(bank)))
    draws = augment.draw(bank.native_sizes, 16, np.random.RandomState(0))
    assert len(np.unique(draws.boxes, axis=0)) == 25
    for index, view in enumerate(augment.apply(images, draws)):
        left, top = draws.boxes[index, :2] + 2
        padded = functional.pad(images[index], 2, padding_mode="edge")
        expected = padded[:, top : top + 16, left : left + 16]
        torch.testing.assert_close(view, expected.flip(2) if draws.flips[index] else expected)


@pytest.mark.parametrize("native", [(500, 375), (300, 600), (4000, 200)])
def test_crops_are_distributed_as_torchvisions_on_the_native_image(native):
    count, side, (width, height) = 2000, 1000, native
    sizes = np.tile(native, (count, 1))
    boxes = Augmenter(Augment(), 224).draw(sizes, side, np.random.RandomState(0)).boxes
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= side).all()

    torch.manual_seed(0)
    image, draw = torch.empty(1, height, width), transforms.RandomResizedCrop.get_params
    reference = np.array([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)])
    reference = reference[:, [1, 0, 3, 2]] / [width, height, width, height]
    quantiles = [np.quantile(each, [0.1, 0.5, 0.9], axis=0) for each in (boxes / side, reference)]
    np.testing.assert_allclose(*quantiles, atol=0.04)


def test_each_image_has_its_own_draws():
    draws = Augmenter(Augment(), 16).draw(np.full((1000, 2), 18), 18, np.random.RandomState(0))
    assert draws.flips.mean() == pytest.approx(0.5, abs=0.05)
    assert (draws.jitter.min(), draws.jitter.max()) == pytest.approx((0.6, 1.4), abs=0.01)
    assert len(np.unique(draws.jitter)) == 3000


@pytest.mark.parametrize(("size", "side"), [(224, 257), (84, 96), (20, 23)])
def test_the_evaluation_view_is_the_papers_transform(tmp_path, size, side):
    write_classes(tmp_path / "pets", classes=2, images=1, side=64)
    dataset = read(tmp_path / "pets")
    findings = next(decode(dataset.items, stored_side(size, 1.15), tmp_path / PIXELS_FILE))
    write_index(dataset, np.array([finding.size for finding in findings]), tmp_path)
    steps = [transforms.Resize([side, side]), transforms.CenterCrop(size), transforms.ToTensor()]
    expected = [transforms.Compose(steps)(Image.open(item.name)) for item in dataset.items]
    views = ImageBank.open(tmp_path, CPU).centre_crops(np.arange(2), size)
    torch.testing.assert_close(views, torch.stack(expected), rtol=0, atol=0)
