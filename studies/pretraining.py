"""Table 4 of "Cross-Domain Few-Shot Classification via Learned Feature-Wise Transformation"
(Tseng et al., 2020): episodic training with and without a warm start."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, FT_DEMO, FT_PAPER, FT_SMALL, leave_one_out

SCRATCH, PRETRAINED = {"episodic.start": "scratch"}, {"episodic.start": "pretrained"}

study = Study(
    "pretraining",
    question="How much of a metric-based method's accuracy comes from pretraining its encoder?",
    axes={
        "method": ["matchingnet", "relationnet", "gnn"],
        "episodic.start": ["scratch", "pretrained"],
    },
    baseline=SCRATCH,
    claims=[Claim("A pretrained encoder beats one from scratch", PRETRAINED, SCRATCH)],
    published=["feature_wise_table4"],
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
