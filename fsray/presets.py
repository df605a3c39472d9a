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
    }
)

# Every setting's default is the published protocol.
PAPER = MappingProxyType({"source": "mini_imagenet", "target": "eurosat"})
