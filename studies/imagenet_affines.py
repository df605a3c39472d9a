"""Tables 1 and 3 and Figure 2 of "Revisiting Learnable Affines for Batch Norm in Few-Shot
Transfer Learning" (Yazdanpanah et al., 2022): a ResNet18 from ImageNet."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, DEMO, IMAGENET, PAPER, SMALL

SGD = {"validation": "holdout", "train.optimiser": "sgd", "train.weight_decay": 1e-4}
FN, BN, GAMMA, BETA = ({"norm": norm} for norm in ("fn", "bn", "bn_gamma", "bn_beta"))
HEAD, FINE_AFFINE = {"method": "baseline"}, {"method": "fine_affine"}

study = Study(
    "imagenet_affines",
    question="Do γ and β trade transfer to distant domains for accuracy on the source?",
    axes={"norm": ["bn", "bn_gamma", "bn_beta", "fn"], "method": ["baseline", "fine_affine"]},
    baseline={"norm": "bn", "method": "baseline"},
    claims=[
        Claim("FN beats BN on distant targets", FN, BN, where=HEAD),
        Claim("γ alone beats BN", GAMMA, BN, where=HEAD),
        Claim("β alone beats BN", BETA, BN, where=HEAD),
        Claim("β alone beats γ alone", BETA, GAMMA, where=HEAD),
        Claim("Fine-Affine beats the linear head", FINE_AFFINE, HEAD, where={"norm": ["bn", "fn"]}),
        Claim("FN beats BN with Fine-Affine", FN, BN, where=FINE_AFFINE),
        Claim("BN beats FN on the source", BN, FN, where=HEAD, metric="source_accuracy"),
    ],
    published=["affines_table1", "affines_table3"],
    leave_out=[{"norm": "bn_gamma", **FINE_AFFINE}, {"norm": "bn_beta", **FINE_AFFINE}],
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
