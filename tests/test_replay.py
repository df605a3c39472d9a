"""What surrounds a CUDA graph, with stand-ins for its capture."""

import pytest
import torch

from fsray.methods import replay as module

INPUTS = torch.tensor([1.0, 2, 3, 4])


def replayed_with(capture, monkeypatch):
    def captured(step, slot):
        step(slot)  # as the warm-up does
        return capture(step, slot)

    state = torch.tensor(7.0)
    monkeypatch.setattr(module, "_captured", captured)
    module.replay(lambda digit: state.mul_(10).add_(digit), state, INPUTS)
    return state.item()


def refusing(step, slot):
    raise RuntimeError("operation not permitted when stream is capturing")


def test_a_sound_graph_takes_each_input_once(monkeypatch):
    replays = []

    def capture(step, slot):
        return lambda values: replays.append(step(slot.copy_(values)))

    assert replayed_with(capture, monkeypatch) == 71234
    assert len(replays) == 1 + len(INPUTS)  # the first is its check


@pytest.mark.parametrize(
    "capture", [refusing, lambda step, slot: lambda _: step(slot)], ids=["refused", "stale"]
)
def test_a_graph_that_fails_or_differs_gives_way_to_the_plain_loop(capture, monkeypatch):
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert replayed_with(capture, monkeypatch) == 71234
