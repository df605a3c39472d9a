"""Tables 1 and 3 and Figure 2 of "Revisiting Learnable Affines for Batch Norm in Few-Shot
Transfer Learning" (Yazdanpanah et al., 2022): a ResNet18 from ImageNet."""

from fsray import Study
from fsray.presets import DEMO, IMAGENET, PAPER, SMALL

SGD = {"validation": "holdout", "train.optimiser": "sgd", "train.weight_decay": 1e-4}

study = Study(
    "imagenet_affines",
    question="Do γ and β trade transfer to distant domains for accuracy on the source?",
    axes={"norm": ["bn", "bn_gamma", "bn_beta", "fn"], "method": ["baseline", "fine_affine"]},
    baseline={"norm": "bn", "method": "baseline"},
    presets={
        "demo": {
            **DEMO,
            **SGD,
            "backbone": "resnet18",
            "train.lr": 0.05,
            "train.epochs": 8,
            "train.decay_every": 6,
            "target": ["digits", "glyphs_faded"],
            "shots": [1, 5],
            "seed": [0, 1],
        },
        "small": {
            **SMALL,
            **SGD,
            "backbone": "resnet18",
            "train.lr": 0.1,
            "train.epochs": 15,
            "train.decay_every": 5,
            "target": ["eurosat", "dtd", "gtsrb", "flowers102"],
            "shots": [1, 5],
            "seed": [0, 1, 2],
        },
        "paper": {
            **PAPER,
            **IMAGENET,
            "backbone": "resnet18",
            "episodes": 2000,
            "target": ["eurosat", "crop_diseases", "isic", "chestx"],
            "shots": [1, 5, 20, 50],
            "seed": [0, 1, 2],
        },
    },
)

if __name__ == "__main__":
    study.main()
