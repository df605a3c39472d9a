"""Finds the stored stages that a user's global values may have carried over into.

Format 1 ran every stage of a worker on one copy of those values. That did harm only to a part that
changes them, which a trial run shows.
"""

from collections.abc import Callable
from functools import cache, partial

import torch

from fsray.host.output import silenced
from fsray.methods.choice import Choice
from fsray.methods.steps.head import Head
from fsray.models.architecture import Architecture
from fsray.models.encoder import initial_encoder
from fsray.parts.code import Code, bundle_of
from fsray.parts.copies import changed_values, copies_of
from fsray.stages.encoding import EncoderStage
from fsray.stages.evaluate import Evaluation
from fsray.stages.stage import Stage, Task
from fsray.streams import seeding_globals, stream
from fsray.study.own_checks import made_up
from fsray.study.step_checks import Size, try_head


def changes_global_values(stage: Stage, end: Task) -> bool:
    """`end` is the last task of a chain that the stage is in."""
    stages = [each.stage for each in end.lineage.values()]
    last = next(each for each in reversed(stages) if isinstance(each, EncoderStage))
    architecture, side = last.architecture, last.image_size
    if hasattr(stage, "architecture") and _in_network(architecture, side):
        return True
    if not (isinstance(stage, Evaluation) and stage.step.is_own):
        return False
    episode = stage.sampler.model_dump(include={"ways", "shots"})
    return _in_head(stage.step, Size(architecture, side, **episode))


@cache
def _in_network(architecture: Architecture, side: int) -> bool:
    return _leaves_changes(architecture.own_code, partial(_update_once, architecture, side))


@cache
def _in_head(head: Choice[Head], size: Size) -> bool:
    codes = *size.architecture.own_code * head.step.sees_images, *head.own_code
    return _leaves_changes(codes, partial(try_head, head, size))


def _leaves_changes(codes: tuple[Code, ...], work: Callable[[], None]) -> bool:
    if not codes:
        return False
    with copies_of(bundle_of(*codes)), silenced(), seeding_globals(stream(0, "check")):
        try:
            work()
        except (Exception, SystemExit):  # the checks at planning say what is wrong with it
            return True
        return bool(changed_values())


def _update_once(architecture: Architecture, side: int) -> None:
    encoder, images = initial_encoder(architecture, seed=0), made_up(3, 3, side, side)
    encoder.train()(images)
    with torch.no_grad():
        for parameter in encoder.parameters():
            parameter.add_(parameter.requires_grad)
        encoder.eval()(images)
