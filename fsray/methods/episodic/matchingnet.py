"""Matching networks with full context embeddings (Vinyals et al., 2016).

The LSTM steps are written out, since torch's fused ones have no second derivative, which LFT
needs. That also lets the products that do not change from step to step be taken once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsray import register
from fsray.methods.steps.learner import PublishedLearner
from fsray.models.classifiers import unit_length

_SCALE = 100
_ATTENTION_FLOOR = 1e-6


class Matching(nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.forwards, self.backwards = nn.LSTMCell(d, d), nn.LSTMCell(d, d)
        self.reader = nn.LSTMCell(2 * d, d)

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """The logarithm of the attention that each class gets."""
        features = support.flatten(0, 1)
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
    cosine_start = True

    def head(self, shape: torch.Size) -> nn.Module:
        return Matching(shape[0])
