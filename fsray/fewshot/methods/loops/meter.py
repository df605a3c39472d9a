"""The work of a loop that is the step's own.

Counting FLOPs slows the work down. So the real run counts only the images through the encoder, and
a short second run finds what an image costs, with gradients and without.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from fsray.fewshot.methods.flops import Flops, first_layer
from fsray.fewshot.models.encoder import Encoder
from fsray.store.manifest import Work

_SAMPLED_PASSES = 12  # whole updates, whether one has 1, 2, 3, 4 or 6 passes


class SampleEnd(BaseException):
    """Ends a step that is only being tried out. Its own `except Exception` must not catch this."""


class Meter:
    """It also counts the passes of copies of the encoder that are made later, such as a teacher."""

    def __init__(self, encoder: Encoder) -> None:
        # Passed without a gradient, passed with one being recorded, and gone back through.
        self.images = {"plain": 0, "recorded": 0, "backward": 0}
        self.before_pass: Callable[[str, int], None] = lambda _, __: None

        # Functions, since a copy of the encoder would take a method's object along.
        def before(_: nn.Module, inputs: tuple[Tensor]) -> None:
            sort = "recorded" if torch.is_grad_enabled() else "plain"
            self.before_pass(sort, len(inputs[0]))
            self.images[sort] += len(inputs[0])

        def after(_: nn.Module, __: object, maps: Tensor) -> None:
            if maps.requires_grad:
                maps.register_hook(went_back)

        def went_back(gradient: Tensor) -> None:
            self.images["backward"] += len(gradient)

        first_layer(encoder).register_forward_pre_hook(before)
        first_layer(encoder).register_forward_hook(after)

    def limit(self, passes: int) -> None:
        """Any pass after so many raises `SampleEnd`."""
        left = iter(range(passes))

        def end_in_time(_: str, __: int) -> None:
            if next(left, None) is None:
                raise SampleEnd

        self.before_pass = end_in_time

    def work(self, spare: "Meter", spares_epoch: Callable[[], object], epochs: int) -> Work:
        """What follows a pass, up to the next one, is charged to that pass."""
        sorts = [sort for sort in ("plain", "recorded") if self.images[sort]]
        flops, images, passes = Counter[str](), Counter[str](), Counter[str]()
        last = sorts[0] if sorts else ""

        def charge() -> None:
            flops[last] += counted.total - flops.total()

        def note(sort: str, count: int) -> None:
            nonlocal last
            charge()
            if all(passes[each] >= _SAMPLED_PASSES for each in sorts):
                raise SampleEnd
            last = sort
            images[sort] += count
            passes[sort] += 1

        spare.before_pass = note
        with Flops() as counted, suppress(SampleEnd):  # type: ignore[no-untyped-call]
            spares_epoch()
        charge()
        total = epochs * flops.total()
        if images:  # a sort that the first epoch lacks goes at the rate of the other
            rated = {sort: sort if images[sort] else next(iter(images)) for sort in sorts}
            total = sum(self.images[sort] * flops[by] // images[by] for sort, by in rated.items())
        forward = sum(self.images[sort] for sort in sorts)
        return Work(images_forward=forward, images_backward=self.images["backward"], flops=total)
