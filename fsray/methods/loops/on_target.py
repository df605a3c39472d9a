"""The loop of an adaptation."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from fsray.errors import StageError
from fsray.methods.flops import WorkCounter
from fsray.methods.loops.batches import Batches, SampleEnd, SourceBatches, Tally
from fsray.methods.loops.own_state import OwnState
from fsray.methods.loops.trainer import (
    Adapter,
    Curves,
    Steps,
    Validation,
    one_number,
    reported,
    stack_steps,
)
from fsray.models.encoder import Encoder
from fsray.models.norms import freeze_disabled_affines
from fsray.store.manifest import Work
from fsray.streams import seeding_globals, stream

if TYPE_CHECKING:
    from fsray.methods.steps.adaptation import Adaptation

_SAMPLED_PASSES = 16


@dataclass(frozen=True)
class TargetScene:
    """All that an adaptation is given. The target's bank has no labels."""

    encoder: Encoder
    batches: Batches
    source: SourceBatches | None
    norm: str | None  # None for a step that learns no weights
    seed: int


class TargetTrainer(Adapter):
    def __init__(self, step: "Adaptation", scene: TargetScene) -> None:
        self.step, self.scene, self.seed, self.model = step, scene, scene.seed, scene.encoder
        self._passes = [scene.batches, *([] if scene.source is None else [scene.source])]
        freeze_disabled_affines(scene.encoder, scene.norm or "bn")
        with seeding_globals(stream(self.seed, "step setup")):
            step.setup(scene.encoder.eval(), *self._passes)
        for tally in self._tallies:
            tally.images = 0
        self.own_state = OwnState(
            step,
            scene.encoder,
            scene.batches.bank.device,
            tallies=[vars(each) for each in self._tallies],
            classifier=None if scene.source is None else scene.source.learned,
        )
        self.own_state.to_device()
        self.validation = Validation(self._validate)

    @property
    def _tallies(self) -> list[Tally]:
        return [each.tally for each in self._passes]

    def run_epoch(self, epoch: int) -> Steps:
        step, encoder = self.step, self.scene.encoder
        step.epoch, step.progress = epoch, epoch / step.epochs
        result = step.run_on(encoder.eval(), *self._passes)
        steps = []
        for each in result if isinstance(result, Iterator | list) else [result]:
            if isinstance(each, nn.Module) and each is not encoder:
                raise StageError(
                    "It must change the encoder that it is given, and returns another."
                )
            if each is not None and each is not encoder:
                steps.append({name: value.detach() for name, value in reported(each).items()})
        encoder.eval()
        return stack_steps(steps)

    def try_out(self, epoch: int) -> bool:
        """An epoch of few passes with a batch each. Says whether it came to its end."""
        for tally in self._tallies:
            tally.batches_per_pass, tally.most_passes = 1, tally.passes + _SAMPLED_PASSES
        with suppress(SampleEnd):
            self.seeded_epoch(epoch, self.validation)
            return True
        return False

    def work(self, curves: Curves, spare: Callable[[], Adapter]) -> Work:
        """Counting slows the work down, so a sample is counted and scaled by the images drawn."""
        sample = spare()
        assert isinstance(sample, TargetTrainer)
        counter = WorkCounter(sample.scene.encoder)
        with counter.times(1):
            sample.try_out(0)
        drawn, sampled = (sum(e.images for e in each._tallies) for each in (self, sample))
        times, per = (drawn, sampled) if sampled else (self.step.epochs, 1)
        return Work(**{name: count * times // per for name, count in counter.work})

    def facts(self) -> dict[str, Any]:
        return {"batch_size": self.scene.batches.batch_size}

    def _validate(self, _: int) -> dict[str, float]:
        values = self.step.validate(self.scene.encoder, *self._passes)
        self.scene.encoder.eval()
        are_named = all(name.startswith("val_") and name.isidentifier() for name in values)
        if values and not (are_named and values.keys() & {"val_accuracy", "val_loss"}):
            raise StageError(
                "validate() must give val_accuracy or val_loss, and no name without val_."
            )
        return {name: one_number(value, name).item() for name, value in values.items()}
