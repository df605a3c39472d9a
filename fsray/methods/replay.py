"""Loops of tiny steps as CUDA graphs: on a GPU, launching such a step costs more than doing it."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

# Changes a state in place, given an input. It reads no value back, and keeps no count of its own.
Step = Callable[[Tensor], None]


def replay(step: Step, state: Tensor, inputs: Tensor) -> None:
    """`step` on each of two or more inputs, through a graph if that does what `step` does."""
    before = state.clone()
    step(inputs[1])
    expected = state.clone()
    try:
        # Captured on one input and checked on another, so that a stale input would show.
        replayed = _captured(step, inputs[0].clone())
        state.copy_(before)
        replayed(inputs[1])
        if not torch.allclose(state, expected, equal_nan=True):
            raise RuntimeError("its result differs")
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        warnings.warn(f"Going on without a CUDA graph: {error}", stacklevel=2)
        replayed = step
    state.copy_(before)
    for each in inputs:
        replayed(each)


def _captured(step: Step, slot: Tensor) -> Step:
    graph, side = torch.cuda.CUDAGraph(), _side_stream(slot.device)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # libraries set a stream up on first use, which no graph may hold
        step(slot)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        step(slot)

    def replayed(values: Tensor) -> None:
        slot.copy_(values)
        graph.replay()

    return replayed


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
