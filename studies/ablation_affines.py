"""Table 2 of "Revisiting Learnable Affines for Batch Norm in Few-Shot Transfer Learning"
(Yazdanpanah et al., 2022), with all four norms of its Table 3."""

from fsray import Study
from fsray.presets import DEMO, PAPER, SMALL

study = Study(
    "ablation_affines",
    question="Do batch norm's learnable γ and β help or hurt transfer to distant domains?",
    axes={
        "norm": ["bn", "bn_gamma", "bn_beta", "fn"],
        "method": ["baseline", "fine_affine", "adabn", "adabn_fine_affine", "startup"],
    },
    baseline={"norm": "bn", "method": "baseline"},
    leave_out=[  # there is no teacher without base training
        {"method": "startup", "source": "none"},
        {"method": "startup", "backbone": "timm:*"},
    ],
    presets={
        "demo": {
            **DEMO,
            "target": ["digits", "glyphs_faded", "glyphs_printed"],
            "shots": [1, 5],
            "seed": [0, 1],
        },
        "small": {
            **SMALL,
            "target": ["eurosat", "dtd", "gtsrb", "flowers102"],
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **PAPER,
            "target": ["eurosat", "crop_diseases", "isic", "chestx"],
            "shots": [1, 5, 20, 50],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
