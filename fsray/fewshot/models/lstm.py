"""An LSTM whose second derivative takes few operations. torch's fused ones have none at all.

A gradient goes back through the steps by a linear recurrence. Its factors are computed for all
steps at once, so that only a few operations are left for each step.
"""

from typing import Any

import torch
from torch import Tensor


def run_lstm(
    inputs: Tensor,
    recurrent: Tensor,
    start: Tensor | None = None,
    memory: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The outputs [steps, lstms, batch, d] of several LSTMs side by side.

    `inputs` [steps, lstms, batch, 4d] are the gates before the part of the hidden state, whose
    weights are `recurrent` [lstms, 4d, d]. With `start` [lstms, batch, d], the hidden state is that
    plus the last output. With `memory`, the hidden state also attends to keys [lstms, items, d],
    and adds that mix of values [lstms, items, 4d] to the gates.
    """
    outputs: Tensor = _Lstm.apply(inputs, recurrent, start, *memory or (None, None))[0]
    return outputs


class _Lstm(torch.autograd.Function):
    """All that its gradient reads is among its results, so a second derivative reaches it."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, recurrent: Tensor, *more: Any) -> Any:
        start, keys, values = more
        steps, d = len(inputs), recurrent.shape[2]
        gates = inputs.clone(memory_format=torch.contiguous_format)
        outputs, cells = (inputs.new_zeros(steps + 1, *inputs.shape[1:3], d) for _ in range(2))
        attention = inputs.new_empty(*inputs.shape[:3], 0 if keys is None else keys.shape[1])
        for step, own in enumerate(gates):
            hidden = outputs[step] if start is None else outputs[step] + start
            own.baddbmm_(hidden, recurrent.mT)
            if keys is not None:
                own.baddbmm_(torch.softmax(hidden @ keys.mT, 2, out=attention[step]), values)
            enter, keep, _, show = own.sigmoid().chunk(4, dim=2)
            candidate = own[..., 2 * d : 3 * d].tanh()
            cell = torch.addcmul(keep * cells[step], enter, candidate, out=cells[step + 1])
            torch.mul(show, cell.tanh(), out=outputs[step + 1])
        results = outputs[1:].clone(), cells[1:].clone(), gates, attention
        context.save_for_backward(recurrent, *more, *results)
        context.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        recurrent, start, keys, values, outputs, cells, gates, attention = context.saved_tensors
        enter, keep, _, show = gates.sigmoid().chunk(4, dim=3)
        candidate, shown = gates.chunk(4, dim=3)[2].tanh(), cells.tanh()
        # How a step's cell moves with its first three gates, and its output with the last.
        moved = candidate * enter * (1 - enter), _before(cells) * keep * (1 - keep)
        by_gates = torch.cat([*moved, enter * (1 - candidate**2), shown * show * (1 - show)], 3)
        factors = by_gates.unbind(), (show * (1 - shown**2)).unbind(), keep.unbind()
        extra = [None if each is None else each.unbind() for each in given]
        weights = attention.unbind()

        def plus(slope: Tensor, result: int, step: int) -> Tensor:
            return slope if (more := extra[result]) is None else slope + more[step]

        of_hidden = of_cell = torch.zeros_like(cells[0])
        found = []
        for step, (by_gate, by_cell, kept) in reversed(list(enumerate(zip(*factors, strict=True)))):
            of_output = plus(of_hidden, 0, step)
            of_cell = plus(of_cell + of_output * by_cell, 1, step)
            of_gates = plus(by_gate * torch.cat([of_cell] * 3 + [of_output], 2), 2, step)
            of_cell, of_hidden, of_scores = of_cell * kept, of_gates.bmm(recurrent), of_gates
            if keys is not None:
                weighted = plus(of_gates.bmm(values.mT), 3, step) * weights[step]
                of_scores = weighted - weights[step] * weighted.sum(dim=2, keepdim=True)
                of_hidden = of_hidden + of_scores.bmm(keys)
            found.append((of_gates, of_hidden, of_scores))

        all_gates, all_hidden, all_scores = zip(*reversed(found), strict=True)
        of_inputs, wanted = torch.stack(all_gates), context.needs_input_grad
        hidden = _before(outputs) if start is None else _before(outputs) + start
        return (
            of_inputs,
            _summed_products(of_inputs, hidden) if wanted[1] else None,
            torch.stack(all_hidden).sum(dim=0) if wanted[2] else None,
            _summed_products(torch.stack(all_scores), hidden) if wanted[3] else None,
            _summed_products(attention, of_inputs) if wanted[4] else None,
        )


def _before(states: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(states[:1]), states[:-1]])


def _summed_products(left: Tensor, right: Tensor) -> Tensor:
    return torch.einsum("tlbi,tlbj->lij", left, right)
