"""A user's training that is plain cross-entropy, against the built-in one."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.base_training import ONE_EPOCH
from benchmarks.bench import Bench
from benchmarks.rows import Check, Row, Target
from fsray.fewshot import register

_ROUNDS = 4


def plain_cross_entropy(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels)


def run(bench: Bench) -> Iterator[Row]:
    register.training(plain_cross_entropy)
    own, built_in = (
        bench.base_training(bench.cell(ONE_EPOCH, {"method": name}))
        for name in (plain_cross_entropy.__name__, "baseline")
    )
    seconds: dict[str, list[float]] = {own.key: [], built_in.key: []}
    contents = set()
    for number in range(_ROUNDS):
        for node in (own, built_in)[:: -1 if number % 2 else 1]:  # neither always goes first
            took, artifact = bench.time_stage(node)
            seconds[node.key].append(took)
            contents.add(artifact.content)
    yield Row(
        "An own training that is plain cross-entropy, for an epoch of the `small` preset",
        min(seconds[own.key]),
        Target("overhead", 1.05),
        "the built-in training",
        min(seconds[built_in.key]),
        f"The whole stage. Each side's best of {_ROUNDS}, in turn",
        Check(
            len(contents) == 1, "the weights are equal" if len(contents) == 1 else "other weights"
        ),
    )
