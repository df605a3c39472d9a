"""Table 2 of "Revisiting Learnable Affines for Batch Norm in Few-Shot Transfer Learning"
(Yazdanpanah et al., 2022), with all four norms of its Table 3."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, DEMO, PAPER, SMALL

FN, BN = {"norm": "fn"}, {"norm": "bn"}
BASELINE, ADABN, STARTUP = {"method": "baseline"}, {"method": "adabn"}, {"method": "startup"}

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
        {"method": "startup", "backbone": "*:*", "weights": "fixed"},
    ],
    claims=[
        Claim("FN beats BN on distant targets", FN, BN, where=BASELINE),
        Claim("FN beats BN with Fine-Affine", FN, BN, where={"method": "fine_affine"}),
        Claim("FN beats BN with AdaBN", FN, BN, where=ADABN),
        Claim("FN beats BN with STARTUP", FN, BN, where=STARTUP),
        Claim("AdaBN beats the baseline", ADABN, BASELINE, where={"norm": ["bn", "fn"]}),
        Claim("STARTUP beats the baseline", STARTUP, BASELINE, where={"norm": ["bn", "fn"]}),
        Claim("FN alone is as good as STARTUP with BN", FN | BASELINE, BN | STARTUP, margin=1),
    ],
    published=["affines_table2"],
    presets={
        "demo": {
            **DEMO,
            "target": "glyphs_faded",
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4, 5],
        },
        "small": {
            **SMALL,
            "target": ["eurosat", "dtd", "gtsrb", "flowers102"],
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **PAPER,
            **AS_PUBLISHED,
            "target": ["eurosat", "crop_diseases", "isic", "chestx"],
            "shots": [1, 5, 20, 50],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
