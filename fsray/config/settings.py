"""Everything that can change a result. The defaults are the affines paper's protocol.

These models are hashed into stage keys. A field added after the first release must therefore be
declared with `added`, so that it stays out of the key while it means the old behaviour.
"""

import re
from collections.abc import Container
from typing import Annotated, Any, Final, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

T = TypeVar("T")

Value = str | int | float | bool

Pool = Literal["labelled80", "test_classes", "val_classes", "train_classes", "all"]
Precision = Literal["fp32", "bf16"]
Aspect = Literal["squash", "keep"]
Variable = Literal["variable"]

Name = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NormBatch = Annotated[int, Field(ge=2)]  # batch statistics need two images
Share = Annotated[float, Field(gt=0, lt=1)]
BlockTheta = NonNegativeFloat | Literal["same"]

NORMS = ("bn", "bn_gamma", "bn_beta", "fn")
NO_SOURCE = "none"
VARIABLE: Final = "variable"


def added(default: T) -> T:
    """A field that keys leave out while it has this default."""
    field: Any = Field(default=default, exclude_if=lambda value: value == default)
    return field  # type: ignore[no-any-return]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Shape(Settings):
    """The form of a built-in backbone."""

    width: PositiveInt = 64
    stem: Literal["large", "small"] = "large"


class Augment(Settings):
    """The views that training and adaptation see."""

    crop: Literal["resized", "shift"] = "resized"
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    shift: NonNegativeInt = 4
    jitter: Fraction = 0.4
    flip: bool = True


class Train(Settings):
    """Supervised base training."""

    epochs: PositiveInt = 400
    batch_size: NormBatch = 256
    lr: PositiveFloat = 1e-3
    optimiser: Literal["adam", "sgd"] = added("adam")
    weight_decay: NonNegativeFloat = added(0.0)
    decay_every: NonNegativeInt = added(0)
    precision: Precision = added("fp32")
    stream: bool = added(False)


class AdaBN(Settings):
    """Passes over the unlabelled fifth of the target."""

    epochs: PositiveInt = 10
    batch_size: NormBatch = 256


class Startup(Settings):
    """The student's training, on the source and the unlabelled fifth of the target."""

    epochs: PositiveInt = 1000
    batch_size: NormBatch = 256
    lr: PositiveFloat | Literal["probe"] = "probe"
    probe_steps: PositiveInt = 50
    temperature: PositiveFloat = 1.0
    source_holdout: Share = 0.05
    target_holdout: Share = 0.1


class Episodic(Settings):
    """Training on episodes of the source, with Adam."""

    epochs: PositiveInt = 400
    steps: PositiveInt = 100
    ways: Annotated[int, Field(ge=2)] | Literal["same"] = "same"
    queries: PositiveInt = 16
    lr: PositiveFloat = 1e-3
    validation_episodes: NonNegativeInt = 100
    start: Literal["auto", "scratch", "pretrained"] = "auto"


class Maml(Settings):
    """The inner loop, and the episodes behind each outer update."""

    steps: PositiveInt = 5
    lr: PositiveFloat = 0.01
    tasks: PositiveInt = 4
    first_order: bool = False


class Gnn(Settings):
    width: Annotated[int, Field(ge=2)] = 96
    vote: NonNegativeFloat = 0.0


class Ft(Settings):
    """θγ and θβ of the feature-wise transformation: for the whole encoder, or for one block."""

    gamma: NonNegativeFloat = 0.3
    beta: NonNegativeFloat = 0.5
    gamma_1: BlockTheta = "same"
    gamma_2: BlockTheta = "same"
    gamma_3: BlockTheta = "same"
    gamma_4: BlockTheta = "same"
    beta_1: BlockTheta = "same"
    beta_2: BlockTheta = "same"
    beta_3: BlockTheta = "same"
    beta_4: BlockTheta = "same"


class Lft(Settings):
    """Adam for θ, and the plain gradient step that its gradient passes through."""

    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-8
    inner_lr: PositiveFloat = 1e-3


class AdamHead(Settings):
    """Meta-Dataset's classifier: full-batch Adam on features of unit length."""

    steps: PositiveInt = 199
    lr: PositiveFloat = 0.01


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


class Finetune(FineAffine):
    """The same for the whole encoder, whose norm layers are in training mode."""

    statistics: Literal["fixed", "support"] = "support"


class Logistic(Settings):
    """The weight of the loss against the penalty, as scikit-learn's C."""

    c: Annotated[float, Field(gt=0, le=1000)] = 1.0


class Experiment(Settings):
    """The settings of one cell."""

    source: Name = "mini_imagenet"
    target: Name = "eurosat"
    backbone: Name = "resnet10"
    norm: Name = "bn"
    method: Name = "baseline"
    seed: NonNegativeInt = 0
    arm: Name = added("none")
    weights: Literal["fixed", "tuned", "scratch"] = added("fixed")
    feature_wise: Literal["none", "ft", "ft_star", "lft", "searched"] = added("none")
    classifier: Literal["sgd", "adam"] = added("sgd")
    transductive: bool = added(False)
    validation: Name = added("none")
    measure: Literal["none", "activations", "domains"] = added("none")

    ways: Annotated[int, Field(ge=2)] | Variable = 5
    shots: PositiveInt | Variable = 5
    queries: PositiveInt = 15
    episodes: PositiveInt = 600
    pool: Pool = "labelled80"
    min_class_size: NonNegativeInt = 0
    skip_unreadable: bool = added(False)
    index_split: Name = added("none")
    novel_classes: bool = added(False)

    image_size: Annotated[int, Field(ge=8, le=2048)] = 224
    zoom: Annotated[float, Field(ge=1, le=2)] = 1.15
    precision: Precision = "fp32"
    target_size: Annotated[int, Field(ge=8, le=2048)] | Literal["same"] = added("same")
    target_aspect: Aspect = added("squash")

    model: Shape = Shape()
    augment: Augment = Augment()
    train: Train = Train()
    adabn: AdaBN = AdaBN()
    head: Head = Head()
    fine_affine: FineAffine = FineAffine()
    adam_head: AdamHead = added(AdamHead())
    startup: Startup = added(Startup())
    episodic: Episodic = added(Episodic())
    maml: Maml = added(Maml())
    gnn: Gnn = added(Gnn())
    ft: Ft = added(Ft())
    lft: Lft = added(Lft())
    finetune: Finetune = added(Finetune())
    logistic: Logistic = added(Logistic())
    own: tuple[tuple[str, Value], ...] = added(())  # of the user's parts, by their dotted names

    def without_unused_parts(self, axes: Container[str] = ()) -> "Experiment":
        """So that registering a part changes nothing for the cells that do not use it."""
        names = (self.backbone, self.norm, self.method, self.source, self.target, self.validation)
        used = {word for name in names for word in re.split("[+@]", name)}
        own = tuple(each for each in self.own if each[0] in axes or each[0].split(".")[0] in used)
        return self if own == self.own else self.model_copy(update={"own": own})

    @property
    def on_target(self) -> "Experiment":
        """The settings as the stages that read the target's images have them."""
        if self.target_size == "same":
            return self
        return self.model_copy(update={"image_size": self.target_size})
