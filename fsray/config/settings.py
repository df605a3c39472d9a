"""Everything that can change a result. The defaults are the affines paper's protocol.

These models are hashed into stage keys. A field added later must therefore be declared with
`Field(exclude_if=...)`, so that it stays out of the key while it means the old behaviour.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

Norm = Literal["bn", "bn_gamma", "bn_beta", "fn"]
Pool = Literal["labelled80", "test_classes", "all"]
Precision = Literal["fp32"]

Name = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NormBatch = Annotated[int, Field(ge=2)]  # batch statistics need two images

NO_SOURCE = "none"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Shape(Settings):
    """The form of a built-in backbone."""

    width: PositiveInt = 64
    stem: Literal["large", "small"] = "large"


class Augment(Settings):
    """The views that base training and AdaBN see."""

    crop: Literal["resized", "shift"] = "resized"
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    shift: NonNegativeInt = 4
    jitter: Fraction = 0.4
    flip: bool = True


class Train(Settings):
    """Supervised base training with Adam."""

    epochs: PositiveInt = 400
    batch_size: NormBatch = 256
    lr: PositiveFloat = 1e-3


class AdaBN(Settings):
    """Passes over the unlabelled fifth of the target."""

    epochs: PositiveInt = 10
    batch_size: NormBatch = 256


class Head(Settings):
    """SGD for the linear classifier of each episode."""

    epochs: PositiveInt = 100
    batch_size: PositiveInt = 4
    lr: PositiveFloat = 0.01
    momentum: Fraction = 0.9
    dampening: Fraction = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 1e-3


class FineAffine(Settings):
    """Plain SGD for γ and β, in step with the head."""

    lr: PositiveFloat = 0.01
    statistics: Literal["fixed", "support"] = "fixed"


class Experiment(Settings):
    """The settings of one cell."""

    source: Name = "mini_imagenet"
    target: Name = "eurosat"
    backbone: Name = "resnet10"
    norm: Norm = "bn"
    method: Name = "baseline"
    seed: NonNegativeInt = 0

    ways: Annotated[int, Field(ge=2)] = 5
    shots: PositiveInt = 5
    queries: PositiveInt = 15
    episodes: PositiveInt = 600
    pool: Pool = "labelled80"
    min_class_size: NonNegativeInt = 0
    skip_unreadable: bool = Field(default=False, exclude_if=lambda skip: not skip)
    index_split: Name = Field(default="none", exclude_if=lambda names: names == "none")

    image_size: Annotated[int, Field(ge=8, le=2048)] = 224
    zoom: Annotated[float, Field(ge=1, le=2)] = 1.15
    precision: Precision = "fp32"

    model: Shape = Shape()
    augment: Augment = Augment()
    train: Train = Train()
    adabn: AdaBN = AdaBN()
    head: Head = Head()
    fine_affine: FineAffine = FineAffine()
