"""Table 2 and Figures 3 and 4 of "Cross-Domain Few-Shot Classification via Learned Feature-Wise
Transformation" (Tseng et al., 2020): each domain in turn is left out of training."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, FT_DEMO, FT_PAPER, FT_SMALL, leave_one_out

NONE, FT, LFT = ({"feature_wise": name} for name in ("none", "ft", "lft"))

study = Study(
    "learned_feature_wise",
    question="Does a learned transformation generalise better than a hand-tuned one?",
    axes={
        "method": {"matchingnet": {}, "relationnet": {"measure": "domains"}, "gnn": {}},
        "feature_wise": ["none", "ft", "lft"],
    },
    baseline=NONE,
    claims=[Claim("FT beats none", FT, NONE), Claim("LFT beats FT", LFT, FT)],
    published=["feature_wise_table2"],
    presets={
        "demo": {
            **FT_DEMO,
            "target": leave_one_out("glyphs+digits", ["glyphs_faded", "glyphs_printed"]),
            "seed": [0, 1],
        },
        "small": {
            **FT_SMALL,
            "target": leave_one_out("cifar_fs", ["cub", "flowers102", "dtd", "gtsrb"]),
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **FT_PAPER,
            **AS_PUBLISHED,
            "target": leave_one_out("mini_imagenet", ["cub", "cars", "places", "plantae"]),
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
