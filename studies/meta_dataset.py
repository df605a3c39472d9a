"""Table 4 of "Revisiting Learnable Affines for Batch Norm in Few-Shot Transfer Learning"
(Yazdanpanah et al., 2022): Meta-Dataset's episodes, whose ways and shots vary."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, DEMO, IMAGENET, PAPER, SMALL

EPISODES = {"ways": "variable", "shots": "variable", "queries": 10, "method": "adam_head"}

study = Study(
    "meta_dataset",
    question="Does dropping γ and β still help when episodes vary in ways and shots?",
    axes={"norm": ["bn", "fn"]},
    baseline={"norm": "bn"},
    claims=[Claim("FN beats BN on episodes of any size", {"norm": "fn"}, {"norm": "bn"})],
    published=["affines_table4"],
    presets={
        "demo": {
            **DEMO,
            **EPISODES,
            "pool": "all",
            "target": ["digits", "glyphs_faded", "glyphs_printed"],
            "seed": [0, 1],
        },
        "small": {
            **SMALL,
            **EPISODES,
            "pool": "all",
            "target": ["omniglot", "cub", "dtd", "flowers102", "gtsrb"],
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **PAPER,
            **AS_PUBLISHED,
            **IMAGENET,
            **EPISODES,
            "backbone": "resnet18",
            "pool": "test_classes",
            "target_size": 84,
            "target_aspect": "keep",
            "target": [
                *("omniglot", "aircraft", "birds", "dtd", "quickdraw"),
                *("fungi", "flowers102", "gtsrb", "mscoco"),
            ],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
