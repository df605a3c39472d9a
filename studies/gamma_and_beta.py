"""Table 3 of "Revisiting Learnable Affines for Batch Norm in Few-Shot Transfer Learning"
(Yazdanpanah et al., 2022), as an ablation. Its cells are among those of `imagenet_affines`."""

from fsray import Study
from fsray.presets import AS_PUBLISHED, DEMO, IMAGENET, PAPER, SMALL

SGD = {"validation": "holdout", "train.optimiser": "sgd", "train.weight_decay": 1e-4}

study = Study(
    "gamma_and_beta",
    question="What do batch norm's scale γ and shift β each do to transfer?",
    settings={"norm": "bn"},
    components={
        "γ": {"norm": "bn_beta"},
        "β": {"norm": "bn_gamma"},
        ("γ", "β"): {"norm": "fn"},
    },
    design="factorial",
    published=["affines_table3"],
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
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **PAPER,
            **AS_PUBLISHED,
            **IMAGENET,
            "backbone": "resnet18",
            "episodes": 2000,
            "target": ["eurosat", "crop_diseases", "isic", "chestx"],
            "shots": [1, 5, 20, 50],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
