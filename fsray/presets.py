"""The three sizes that studies come in. Extend one with `|`; a list of values is an axis."""

from types import MappingProxyType

DEMO = MappingProxyType(
    {
        "source": "glyphs",
        "target": "digits",
        "image_size": 16,
        "zoom": 1.0,
        "model.width": 16,
        "model.stem": "small",
        "augment.crop": "shift",
        "augment.shift": 1,
        "augment.flip": False,  # a mirrored letter is another letter
        "train.epochs": 10,
        "train.batch_size": 64,
        "train.lr": 0.003,
        "adabn.epochs": 5,
        "adabn.batch_size": 64,
        "head.epochs": 8,
        "head.lr": 0.05,
        "episodes": 30,
        "startup.epochs": 12,
        "startup.batch_size": 64,
        "startup.probe_steps": 1,
        "episodic.epochs": 4,
        "episodic.steps": 15,
        "episodic.queries": 5,
        "episodic.validation_episodes": 0,  # `glyphs` has no validation classes
        "gnn.width": 8,
    }
)

SMALL = MappingProxyType(
    {
        "source": "cifar_fs",
        "target": "eurosat",
        "image_size": 32,
        "zoom": 1.0,
        "model.width": 32,
        "model.stem": "small",
        "augment.crop": "shift",
        "augment.jitter": 0.0,
        "train.epochs": 10,
        "train.batch_size": 128,
        "adabn.batch_size": 128,
        "startup.epochs": 60,
        "startup.batch_size": 128,
        "startup.probe_steps": 8,
        "episodic.epochs": 10,
        "episodic.queries": 8,
        "episodic.validation_episodes": 50,
        "gnn.width": 32,
    }
)

# Every setting's default is the published protocol.
PAPER = MappingProxyType({"source": "mini_imagenet", "target": "eurosat"})

# Base training as the affines paper has it for ImageNet, to lay over `PAPER`.
IMAGENET = MappingProxyType(
    {
        "source": "imagenet",
        "validation": "imagenet_val",
        "augment.jitter": 0.0,
        "train.optimiser": "sgd",
        "train.lr": 0.1,
        "train.weight_decay": 1e-4,
        "train.decay_every": 30,
        "train.epochs": 90,
        "train.precision": "bf16",
        "train.stream": True,
    }
)
