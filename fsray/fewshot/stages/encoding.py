"""What the stages that put images through an encoder have in common."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from fsray.engine.stage import Node
from fsray.errors import DivergenceError, StageError
from fsray.fewshot.data.bank import ImageBank
from fsray.fewshot.models.architecture import Architecture
from fsray.fewshot.models.encoder import Encoder
from fsray.fewshot.models.norms import has_learned_disabled_affines
from fsray.fewshot.settings import Precision
from fsray.fewshot.stages.job import TorchJob
from fsray.fewshot.stages.stage import TorchStage

_OF_THE_ENCODER = (
    "The encoder overflows or divides by zero on these images. If it was trained here, a lower "
    "rate may help."
)


class EncoderStage(TorchStage):
    architecture: Architecture
    image_size: int
    precision: Precision

    @property
    def number_format(self) -> Precision:
        return self.precision

    def effort(self, node: Node) -> float:
        """In forward passes of a 16 px image."""
        return super().effort(node) * (self.image_size / 16) ** 2

    def open_images(self, job: TorchJob, role: str = "images") -> ImageBank:
        bank = ImageBank.open(job.inputs[role].folder, job.device)
        bank = replace(bank, sharing=job.sharing, feed=job.feed)
        return bank if job.is_short_of_memory else bank.resident_if_it_fits()

    def load_encoder(self, job: TorchJob) -> Encoder:
        encoder = Encoder.load(self.architecture, job.inputs["encoder"].folder, job.device)
        encoder.precision = self.precision
        return encoder


def require_disabled_affines(encoder: Encoder, norm: str) -> None:
    if has_learned_disabled_affines(encoder, norm):
        raise StageError(
            f"It changed a γ or β that norm={norm} disables. Leave alone the parameters that "
            "come with requires_grad off."
        )


def require_finite(tensors: Iterable[Tensor], what: str, advice: str = _OF_THE_ENCODER) -> None:
    """An argmax over NaN still names a class, so NaN would pass for an accuracy."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise DivergenceError(f"{what} are not finite. {advice}")
