"""The query, key and value projections of a transformer, whichever library it is from."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PROJECTION = re.compile(
    r"(?P<layer>(?:.+\.)?)(?:(?P<three>in_proj_weight|(?:to_)?qkv(?:_proj)?\.weight)"
    r"|(?P<two>(?:to_)?kv\.weight)|(?:(?:to_)?[qkv](?:_proj)?|query|key|value)[._]weight)"
)

Addition = Callable[[Tensor], Tensor]  # from a projection's input to what is added to its output


@dataclass(frozen=True)
class Projection:
    layer: str  # the attention layer that it belongs to
    weight: Tensor
    parts: int  # of query, key and value, how many it gives side by side


def projections(network: nn.Module) -> list[Projection]:
    return [
        Projection(found["layer"], weight, 3 if found["three"] else 2 if found["two"] else 1)
        for name, weight in network.named_parameters()
        if weight.ndim == 2 and (found := _PROJECTION.fullmatch(name))
    ]


@torch.no_grad()
def projections_in_use(network: nn.Module, run: Callable[[], object]) -> list[list[Projection]]:
    """Those that `run` passes through, by attention layer and in its order."""
    layers: dict[str, dict[Tensor, Projection]] = {}

    def noting(projection: Projection) -> Addition:
        def note(inputs: Tensor) -> Tensor:
            layers.setdefault(projection.layer, {})[projection.weight] = projection
            return inputs.new_zeros(())

        return note

    with AddedToProjections({each.weight: noting(each) for each in projections(network)}):
        run()
    return [list(each.values()) for each in layers.values()]


class AddedToProjections(TorchFunctionMode):
    """Within it, the linear maps with these weights get their additions.

    Hooks would not do: many attention layers take their projection's weight and never call it.
    """

    def __init__(self, additions: Mapping[Tensor, Addition]) -> None:
        super().__init__()
        self._additions = additions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward and self._is_self_attention(*args[:6]):
            inputs, _, _, width, heads, weight, bias, *rest = args
            projected = F.linear(inputs, weight, bias) + self._additions[weight](inputs)
            # torch would project again, so it is given the identity to do that with.
            identity = torch.eye(width, dtype=weight.dtype, device=weight.device).repeat(3, 1)
            args = *projected.chunk(3, dim=-1), width, heads, identity, None, *rest
        result = func(*args, **kwargs)
        if func is F.linear:
            given = dict(zip(("input", "weight"), args, strict=False)) | kwargs
            if addition := self._additions.get(given["weight"]):
                return result + addition(given["input"])
        return result

    def _is_self_attention(self, query: Tensor, key: Tensor, value: Tensor, *more: Any) -> bool:
        return query is key is value and more[2] in self._additions
