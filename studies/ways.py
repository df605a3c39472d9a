"""Table 5 of "Cross-Domain Few-Shot Classification via Learned Feature-Wise Transformation"
(Tseng et al., 2020): trained on 5 ways, tested on others. The GNN's ways are fixed."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, FT_DEMO, FT_PAPER, FT_SMALL

NONE, FT, LFT = ({"feature_wise": name} for name in ("none", "ft", "lft"))
OTHER_WAYS = {"ways": [2, 10, 20]}

study = Study(
    "ways",
    question="Do the transformations still help with other ways than those of training?",
    axes={
        "method": ["matchingnet", "relationnet"],
        "feature_wise": ["none", "ft", "lft"],
        "ways": [2, 5, 10, 20],
    },
    baseline=NONE,
    claims=[
        Claim("LFT beats none with other ways", LFT, NONE, where=OTHER_WAYS),
        Claim("LFT beats FT with other ways", LFT, FT, where=OTHER_WAYS),
    ],
    published=["feature_wise_table5"],
    presets={
        "demo": {
            **FT_DEMO,
            "source": "glyphs+digits",
            "pool": "all",
            "episodic.ways": 5,
            "seed": [0, 1],
        },
        "small": {
            **FT_SMALL,
            "source": "cifar_fs+cub+dtd+gtsrb",
            "pool": "all",
            "episodic.ways": 5,
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **FT_PAPER,
            **AS_PUBLISHED,
            "source": "mini_imagenet+cars+places+plantae",
            "episodic.ways": 5,
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
