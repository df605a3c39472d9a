"""Which published backbone and which head suit some images. Nothing is trained on a source.

For your own images: --preset small --set target=./my_images
"""

from fsray import Claim, Study
from fsray.presets import DEMO

RESNET, DINOV2 = "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"
LINEAR, LOGISTIC, CENTROID = ({"method": name} for name in ("baseline", "logistic", "centroid"))
CD_FSL = ["eurosat", "crop_diseases", "isic", "chestx"]

study = Study(
    "pretrained_backbones",
    question="Which frozen backbone, and which head on it, does best on these targets?",
    settings={"source": "none"},
    axes={"method": ["baseline", "centroid", "cosine", "logistic"]},
    baseline={"backbone": RESNET, "method": "baseline"},
    claims=[
        Claim("Logistic regression beats the linear head", LOGISTIC, LINEAR),
        Claim("Nearest centroid is as good as the linear head", CENTROID, LINEAR, margin=1),
    ],
    presets={
        "demo": {
            **DEMO,
            "backbone": ["resnet10", "conv4"],  # untrained, since a demo downloads nothing
            "target": ["digits", "glyphs_faded"],
            "shots": [1, 5],
            "seed": [0, 1, 2],
        },
        "small": {
            "backbone": [RESNET, DINOV2],
            "target": ["eurosat", "dtd", "gtsrb", "flowers102"],
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            "backbone": [RESNET, "timm:resnet50.a1_in1k", DINOV2],
            "target": CD_FSL,
            "shots": [1, 5, 20, 50],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
