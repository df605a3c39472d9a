"""Table 5 of "Revisiting Learnable Affines for Batch Norm in Few-Shot Transfer Learning"
(Yazdanpanah et al., 2022): new classes from the source's own domain."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, DEMO, PAPER, SMALL

FN, BN = {"norm": "fn"}, {"norm": "bn"}
BASELINE, ADABN = {"method": "baseline"}, {"method": "adabn"}

study = Study(
    "near_domain",
    question="Do FN and AdaBN help when the target is close to the source?",
    axes={"norm": ["bn", "fn"], "method": ["baseline", "adabn"]},
    baseline={"norm": "bn", "method": "baseline"},
    claims=[
        Claim("FN makes no difference on a near target", FN, BN, where=BASELINE, margin=1),
        Claim("FN makes no difference with AdaBN", FN, BN, where=ADABN, margin=1),
        Claim("AdaBN makes no difference on a near target", ADABN, BASELINE, margin=1),
    ],
    published=["affines_table5"],
    presets={
        "demo": {
            **DEMO,
            "target": "glyphs",
            "novel_classes": True,
            "shots": [1, 5],
            "seed": [0, 1],
        },
        "small": {
            **SMALL,
            "target": "cifar_fs",
            "novel_classes": True,
            "shots": [1, 5, 20],
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **PAPER,
            **AS_PUBLISHED,
            "target": "imagenet_val",
            "novel_classes": True,
            "min_class_size": 35,  # the 20/80 split leaves a class 40 of its 50 images, on average
            "shots": [1, 5, 20],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
