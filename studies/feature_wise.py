"""Tables 1, 6 and 7 of "Cross-Domain Few-Shot Classification via Learned Feature-Wise
Transformation" (Tseng et al., 2020): hand-tuned transformations, with one seen domain."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, FT_DEMO, FT_PAPER, FT_SMALL

NONE, FT, FT_STAR = ({"feature_wise": name} for name in ("none", "ft", "ft_star"))
UNSEEN = ["cub", "cars", "places", "plantae"]
SMALL_UNSEEN, DEMO_UNSEEN = (
    ["cub", "flowers102", "dtd", "gtsrb"],
    ["glyphs_faded", "glyphs_printed"],
)

study = Study(
    "feature_wise",
    question="Does noise on the features in training help on unseen domains, and how much noise?",
    axes={
        "method": ["matchingnet", "relationnet", "gnn"],
        "feature_wise": ["none", "ft", "ft_star"],
    },
    baseline=NONE,
    claims=[
        Claim(
            "FT beats none on unseen domains",
            FT,
            NONE,
            where={"target": UNSEEN + SMALL_UNSEEN[1:] + DEMO_UNSEEN},
        ),
        Claim(
            "FT beats none on the seen domain",
            FT,
            NONE,
            where={"target": ["mini_imagenet", "cifar_fs", "glyphs"]},
        ),
        Claim("FT beats FT*", FT, FT_STAR),
    ],
    published=["feature_wise_table1", "feature_wise_table6"],
    presets={
        "demo": {**FT_DEMO, "target": ["glyphs", *DEMO_UNSEEN], "seed": [0, 1]},
        "small": {
            **FT_SMALL,
            "target": ["cifar_fs", *SMALL_UNSEEN],
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **FT_PAPER,
            **AS_PUBLISHED,
            "target": ["mini_imagenet", *UNSEEN],
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
