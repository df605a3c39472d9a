"""Table 3 of "Revisiting Learnable Affines for Batch Norm in Few-Shot Transfer Learning"
(Yazdanpanah et al., 2022). Its cells are among those of `ablation_affines`."""

from fsray import Study
from fsray.presets import AS_PUBLISHED, DEMO, PAPER, SMALL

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
    presets={
        "demo": {**DEMO, "target": "glyphs_faded", "shots": [1, 5], "seed": range(6)},
        "small": {
            **SMALL,
            "target": ["eurosat", "dtd", "gtsrb", "flowers102"],
            "shots": [1, 5],
            "seed": range(5),
        },
        "paper": {
            **PAPER,
            **AS_PUBLISHED,
            "target": ["eurosat", "crop_diseases", "isic", "chestx"],
            "shots": [1, 5, 20, 50],
            "seed": range(5),
        },
    },
)

if __name__ == "__main__":
    study.main()
