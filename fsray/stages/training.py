"""The loop over epochs that every training stage shares: curves, selection and checkpoints."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fsray.errors import DivergenceError
from fsray.methods.trainer import Steps, Trainer
from fsray.stages.encoding import require_finite
from fsray.stages.job import Job, Observation
from fsray.streams import seeding_globals, stream

Curves = dict[str, list[float]]
_BEST = "best:"


@dataclass(frozen=True)
class Validation:
    """The weights kept are those with the highest `val_accuracy`, or else the lowest `val_loss`."""

    measure: Callable[[int], dict[str, float]]  # of an epoch
    is_due: Callable[[int], bool] = lambda _: True
    flops: int = 0  # of the whole stage, for a search that stops it partway


def fit(
    job: Job,
    trainer: Trainer,
    epochs: int,
    rate: str,
    validation: Validation | None = None,
    prepare: Callable[[], object] = lambda: None,
) -> Curves:
    """Leaves the kept weights in the trainer's model. `prepare` runs unless a checkpoint did it.

    `rate` is the setting to blame, with its value, if the training diverges.
    """
    curves: Curves = {"train_loss": []}
    best: dict[str, Tensor] = {}
    if resumed := job.resume():
        state, curves = resumed
        best = {name: state.pop(name) for name in list(state) if name.startswith(_BEST)}
        trainer.restore(state)
    else:
        with job.timed(), seeding_globals(stream(trainer.seed, "dropout")):
            prepare()

    for epoch in range(len(curves["train_loss"]), epochs):
        with job.timed(), seeding_globals(stream(trainer.seed, "dropout", epoch)):
            values = _means(trainer.run_epoch(epoch), epoch, rate)
            if validation and validation.is_due(epoch):
                values |= {"val_epoch": epoch + 1, **validation.measure(epoch)}
        if not all(map(math.isfinite, values.values())):
            raise DivergenceError(
                f"Validation diverged after epoch {epoch + 1}. {rate} may be too high."
            )
        for name, value in values.items():
            curves.setdefault(name, []).append(value)
        if kept_epoch(curves) == epoch + 1:
            weights = trainer.model.state_dict()
            best = {_BEST + name: tensor.clone() for name, tensor in weights.items()}
        job.checkpoint(lambda best=best: trainer.state() | best, curves)  # type: ignore[misc]
        job.progress(share := (epoch + 1) / epochs)
        if validation and "val_accuracy" in values:
            curve = list(curves["val_accuracy"])
            job.observe(Observation(curve, share, job.seconds, share * validation.flops))

    if best:
        trainer.model.load_state_dict({name.removeprefix(_BEST): best[name] for name in best})
    require_finite(trainer.model.state_dict().values(), "The trained weights")
    return curves


def kept_epoch(curves: Curves) -> int | None:
    """The first of the best epochs so far, counted from 1; none without validation."""
    if "val_epoch" not in curves:
        return None
    scores = curves.get("val_accuracy") or [-loss for loss in curves["val_loss"]]
    return int(curves["val_epoch"][scores.index(max(scores))])


def _means(steps: Steps, epoch: int, rate: str) -> dict[str, float]:
    for values in steps.values():
        if not values.isfinite().all():
            step = values.isfinite().tolist().index(False)
            raise DivergenceError(
                f"The loss became {values[step].item()} at step {step + 1} of epoch {epoch + 1}. "
                f"{rate} may be too high."
            )
    return {name: values.mean().item() for name, values in steps.items()}
