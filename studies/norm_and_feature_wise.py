"""What neither paper asks. FN (Yazdanpanah et al., 2022) takes the learned scales and shifts out
of the norm layers, and FT (Tseng et al., 2020) puts random ones after them."""

from fsray import Claim, Study
from fsray.presets import FT_DEMO, FT_PAPER, FT_SMALL, leave_one_out

BN, FN = {"norm": "bn"}, {"norm": "fn"}
NONE, FT, LFT = ({"feature_wise": name} for name in ("none", "ft", "lft"))

study = Study(
    "norm_and_feature_wise",
    question="Do the gains of FN and of the feature-wise transformation add up?",
    axes={"norm": ["bn", "fn"], "feature_wise": ["none", "ft", "lft"], "method": ["relationnet"]},
    baseline=BN | NONE,
    claims=[
        Claim("FN beats BN without a transformation", FN, BN, where=NONE),
        Claim("FN still beats BN with one", FN, BN, where={"feature_wise": ["ft", "lft"]}),
        Claim("FT still beats none with FN", FT, NONE, where=FN),
        Claim("LFT still beats none with FN", LFT, NONE, where=FN),
    ],
    published=["feature_wise_table2"],  # its rows are those with bn
    presets={
        "demo": {
            **FT_DEMO,
            "target": leave_one_out("glyphs+digits", ["glyphs_faded", "glyphs_printed"]),
            "seed": [0, 1],
        },
        "small": {
            **FT_SMALL,
            "target": leave_one_out("cifar_fs", ["cub", "flowers102", "dtd", "gtsrb"]),
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **FT_PAPER,
            "target": leave_one_out("mini_imagenet", ["cub", "cars", "places", "plantae"]),
            "shots": [1, 5],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
