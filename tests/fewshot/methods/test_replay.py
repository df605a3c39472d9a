"""What surrounds a CUDA graph, with stand-ins for its capture."""

import pytest
import torch
from helpers import CPU, run_without_ray

from fsray import StageError
from fsray.fewshot.methods import replay
from fsray.fewshot.methods.heads import linear
from fsray.fewshot.methods.loops import on_episodes
from fsray.store.store import Store


def sound(work, slots):
    """As a graph, it reads only its slots and writes only into its first results."""
    results = work(slots)

    def replayed(inputs):
        for name, slot in slots.items():
            slot.copy_(inputs[name])
        for name, each in work(slots).items():
            results[name].copy_(each)
        return results

    return replayed


def stale(work, slots):
    return lambda _: work(slots)


def refusing(work, slots):
    work(slots)  # as the warm-up does
    raise RuntimeError("operation not permitted when stream is capturing")


def digits_with(capture, monkeypatch):
    state = torch.tensor(7.0)
    monkeypatch.setattr(replay, "_captured", capture)
    step = replay.Replayed(lambda given: {"sum": state.mul_(10).add_(given["digit"]) + 0}, [state])
    return [step({"digit": torch.tensor(each)})["sum"].item() for each in (1.0, 2.0, 3.0, 4.0)]


@pytest.mark.filterwarnings("error")
def test_a_sound_graph_takes_each_input_once(monkeypatch):
    assert digits_with(sound, monkeypatch) == [71, 712, 7123, 71234]


@pytest.mark.parametrize("capture", [refusing, stale])
def test_a_graph_that_fails_or_differs_gives_way_to_the_plain_loop(capture, monkeypatch):
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert digits_with(capture, monkeypatch) == [71, 712, 7123, 71234]


@pytest.mark.filterwarnings("error:Going on without")
@pytest.mark.parametrize(
    "settings",
    [
        {"head.epochs": 501},
        {"method": "maml"},
        {"method": "matchingnet", "source": "base+other", "feature_wise": "lft"}
        | {"episodic.auxiliary": "lft"},
    ],
    ids=str,
)
def test_replayed_stages_give_the_very_same(settings, data, tmp_path, monkeypatch):
    def contents(store):
        plan = run_without_ray(data, store, settings)
        manifests = (Store(store).get(key).manifest for key in plan.nodes)
        return [(each.checksums, each.curves, each.work) for each in manifests]

    plain, captured = contents(tmp_path / "plain"), []
    monkeypatch.setattr(replay, "_captured", lambda *given: captured.append(1) or sound(*given))
    for module in (linear, on_episodes):
        monkeypatch.setattr(module, "uses_graphs", lambda _: True)
    assert contents(tmp_path / "replayed") == plain
    assert captured


def test_graphs_are_off_unless_asked_for_on_a_gpu(monkeypatch):
    gpu = torch.device("cuda")
    assert not replay.uses_graphs(gpu)
    monkeypatch.setenv("FSRAY_CUDA_GRAPHS", "1")
    assert (replay.uses_graphs(gpu), replay.uses_graphs(CPU)) == (True, False)
    monkeypatch.setenv("FSRAY_CUDA_GRAPHS", "yes")
    with pytest.raises(StageError, match="must be 0 or 1"):
        replay.uses_graphs(gpu)
