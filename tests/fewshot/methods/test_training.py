import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, adapter_for, random_bank, scramble_norms, small_encoder

from fsray import Training
from fsray.fewshot.data.augment import Augmenter
from fsray.fewshot.methods.adaptation.adabn import AdaBN
from fsray.fewshot.methods.features import extract_features
from fsray.fewshot.methods.loops.on_batches import BatchTrainer
from fsray.fewshot.models.norms import batch_norms
from fsray.fewshot.settings import Augment, Train
from fsray.streams import stream

AUGMENT = Augmenter(Augment(), 16)


def trainer_for(norm):
    return BatchTrainer(
        Training(), small_encoder(), random_bank(), AUGMENT, Train(batch_size=16), norm, 0
    )


@pytest.mark.parametrize(
    ("norm", "learns_gamma", "learns_beta"),
    [("bn", True, True), ("bn_gamma", True, False), ("bn_beta", False, True), ("fn", False, False)],
)
def test_norms_start_alike_and_learn_only_their_own_affines(norm, learns_gamma, learns_beta):
    trainer = trainer_for(norm)
    starts = trainer.model.state_dict(), trainer_for("bn").model.state_dict()
    torch.testing.assert_close(*starts, rtol=0, atol=0)
    trainer.run_epoch(0)
    for layer in batch_norms(trainer.model).values():
        assert (layer.weight != 1).any() == learns_gamma
        assert (layer.bias != 0).any() == learns_beta
        assert (layer.running_mean != 0).any()


def test_base_training_follows_a_plain_loop():
    trainer, bank = trainer_for("bn"), random_bank()
    model = copy.deepcopy(trainer.model).train()
    optimiser = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        trainer.run_epoch(epoch)
        order = stream(0, "data order", epoch).permutation(40)
        views = stream(0, "augmentation", epoch)
        for batch in (order[:16], order[16:32]):
            optimiser.zero_grad()
            labels = torch.from_numpy(bank.labels[batch])
            F.cross_entropy(model(AUGMENT(bank, batch, views)), labels).backward()
            optimiser.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def test_training_goes_on_from_the_checkpoint_of_an_unfused_adam():
    earlier, resumed = trainer_for("bn"), trainer_for("bn")
    earlier.optimiser = torch.optim.Adam(earlier.model.parameters(), foreach=True)
    earlier.run_epoch(0)
    resumed.restore({name: each.clone().contiguous() for name, each in earlier.state().items()})
    earlier.run_epoch(1)
    resumed.run_epoch(1)
    torch.testing.assert_close(resumed.state(), earlier.state())


def test_adabn_follows_a_plain_loop_and_changes_statistics_only():
    encoder, bank, unlabelled = scramble_norms(small_encoder()), random_bank(), np.arange(5, 15)
    before, reference = copy.deepcopy(encoder), copy.deepcopy(encoder).train()
    adapter = adapter_for(AdaBN(batch_size=4), encoder, bank, unlabelled, AUGMENT)
    for epoch in range(2):
        adapter.run_epoch(epoch)
        order = stream(0, "adabn order", epoch).permutation(unlabelled)
        views = stream(0, "adabn augmentation", epoch)
        for batch in (order[:4], order[:4], order[4:8], order[4:8]):
            reference(AUGMENT(bank, batch, views))

    assert adapter.meter.images["plain"] == 2 * 16
    torch.testing.assert_close(encoder.state_dict(), reference.state_dict())
    assert all(map(torch.equal, encoder.parameters(), before.parameters()))
    for name, layer in batch_norms(encoder).items():
        assert not torch.equal(layer.running_var, before.get_submodule(name).running_var)


def test_features_match_one_image_at_a_time():
    encoder, bank = scramble_norms(small_encoder()).on(CPU).train(), random_bank(side=128)
    indices = np.arange(3, 40)
    features = extract_features(encoder, bank, indices, 128)
    one_by_one = [encoder.eval()(bank.centre_crops(index[None], 128))[0] for index in indices]
    torch.testing.assert_close(features, torch.stack(one_by_one))
