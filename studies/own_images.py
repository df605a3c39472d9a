"""Which backbone and head to use for all of your classes, how many labels they need, and what gets
confused: --preset small --set target=./my_images"""

from fsray import Study
from fsray.presets import DEMO

RESNET, DINOV2 = "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"

study = Study(
    "own_images",
    question="Which backbone and head label these images best, and from how many labels?",
    settings={"source": "none", "pool": "all", "ways": "all"},
    # Logistic regression tunes its penalty within each episode's labelled images.
    axes={"method": {"centroid": {}, "cosine": {}, "logistic": {"nested": 5}}},
    presets={
        "demo": {
            **DEMO,
            "backbone": ["resnet10", "conv4"],  # untrained, since a demo downloads nothing
            "shots": [1, 5, "all"],
            "episodes": 10,
            "seed": [0, 1, 2],
        },
        "small": {
            "backbone": [RESNET, DINOV2],
            "shots": [1, 2, 5, 10, 20, "all"],
            "episodes": 20,
            "seed": [0, 1, 2],
        },
        "paper": {
            "backbone": [RESNET, "timm:resnet50.a1_in1k", DINOV2],
            "shots": [1, 2, 5, 10, 20, 50, 100, "all"],
            "episodes": 100,
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
