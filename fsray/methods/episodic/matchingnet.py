"""Matching networks with full context embeddings (Vinyals et al., 2016).

The LSTM steps are written out, since torch's fused ones have no second derivative, which LFT
needs. That also lets the products that do not change from step to step be taken once.
"""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray import register
from fsray.methods.steps.learner import PublishedLearner
from fsray.models.backbones import ResNet
from fsray.models.classifiers import unit_length
from fsray.models.encoder import Encoder

_SCALE = 100
_ATTENTION_FLOOR = 1e-6


class Matching(nn.Module):
    def __init__(self, d: int, shared: bool) -> None:
        super().__init__()
        self.forwards = nn.LSTMCell(d, d)
        self.backwards = None if shared else nn.LSTMCell(d, d)
        self.reader = nn.LSTMCell(2 * d, d)

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """The logarithm of the attention that each class gets."""
        features = support.flatten(0, 1)
        if self.backwards is None:
            # It visits images 0, n − 1, ..., 1, and its outputs are added in the order they come.
            backwards = _sweep(self.forwards, features.flip(0).roll(1, dims=0))
        else:
            backwards = _sweep(self.backwards, features.flip(0)).flip(0)
        memory = features + _sweep(self.forwards, features) + backwards
        cosines = unit_length(self._read(query, memory)) @ unit_length(memory).T
        attention = (_SCALE * cosines.relu()).softmax(dim=1)
        return (attention.view(len(query), len(support), -1).sum(dim=2) + _ATTENTION_FLOOR).log()

    def _read(self, query: Tensor, memory: Tensor) -> Tensor:
        """As many steps as there are support images, each on the query and what it attends to."""
        reader = self.reader
        of_query, of_memory = reader.weight_ih.chunk(2, dim=1)
        fixed = F.linear(query, of_query, reader.bias_ih + reader.bias_hh)
        memory_gates = F.linear(memory, of_memory)
        hidden, cell = query, torch.zeros_like(query)
        for _ in memory:
            gates = fixed.addmm((hidden @ memory.T).softmax(dim=1), memory_gates)
            output, cell = _step(gates.addmm(hidden, reader.weight_hh.T), cell)
            hidden = output + query
        return hidden


def _sweep(lstm: nn.LSTMCell, sequence: Tensor) -> Tensor:
    hidden = cell = sequence.new_zeros(1, lstm.hidden_size)
    outputs = []
    for gates in F.linear(sequence, lstm.weight_ih, lstm.bias_ih + lstm.bias_hh).split(1):
        hidden, cell = _step(gates.addmm(hidden, lstm.weight_hh.T), cell)
        outputs.append(hidden)
    return torch.cat(outputs)


def _step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    enter, keep, candidate, show = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


@register.training("matchingnet")
class MatchingNet(PublishedLearner):
    """Attention over the support set, with LSTM embeddings."""

    version = 0
    added_settings = ("lstm", "last_block")
    cosine_start = True

    # The second value of each is how the code of Tseng et al. (2020) has it.
    lstm: Literal["bidirectional", "shared"] = "bidirectional"
    last_block: Literal["pretrained", "untrained"] = "pretrained"

    def head(self, shape: torch.Size) -> nn.Module:
        return Matching(shape[0], shared=self.lstm == "shared")

    def before_training(self, encoder: Encoder, untrained: Callable[[], Encoder]) -> None:
        # The authors' Conv4 starts whole, and published weights are not theirs to discard.
        if self.last_block == "untrained" and isinstance(encoder.network, ResNet):
            last = f"blocks.{len(encoder.network.blocks) - 1}"
            fresh = untrained().network.get_submodule(last)
            encoder.network.get_submodule(last).load_state_dict(fresh.state_dict())
