"""The ProtoNet and MAML rows and the two cost columns of Table 2 of "Revisiting Learnable Affines
for Batch Norm in Few-Shot Transfer Learning" (Yazdanpanah et al., 2022)."""

from fsray import Claim, Study
from fsray.presets import AS_PUBLISHED, DEMO, PAPER, SMALL

METHODS = ["baseline", "fine_affine", "adabn", "adabn_fine_affine", "startup", "protonet", "maml"]
BASELINE, ADABN, STARTUP = {"method": "baseline"}, {"method": "adabn"}, {"method": "startup"}
PROTONET, MAML = {"method": "protonet"}, {"method": "maml"}
TRAINING, ADAPTATION = "train_overhead", "adaptation_overhead"

study = Study(
    "overhead",
    question="What does each method's accuracy cost, in base training and in adaptation?",
    axes={"method": METHODS},
    baseline={"method": "baseline"},
    timed_alone=True,
    leave_out=[{"method": "maml", "shots": 50}],  # as the paper does
    claims=[
        Claim("The baseline is more accurate than ProtoNet", BASELINE, PROTONET),
        Claim("The baseline is more accurate than MAML", BASELINE, MAML),
        Claim("ProtoNet trains slower than the baseline", PROTONET, BASELINE, metric=TRAINING),
        Claim("MAML trains slower than the baseline", MAML, BASELINE, metric=TRAINING),
        Claim("The baseline adapts slower than ProtoNet", BASELINE, PROTONET, metric=ADAPTATION),
        Claim("The baseline adapts slower than MAML", BASELINE, MAML, metric=ADAPTATION),
        Claim("AdaBN adapts slower than the baseline", ADABN, BASELINE, metric=ADAPTATION),
        Claim("STARTUP adapts slower than AdaBN", STARTUP, ADABN, metric=ADAPTATION),
    ],
    published=["affines_table2", "affines_table2_costs"],
    presets={
        "demo": {
            **DEMO,
            "method": {"maml": {"maml.tasks": 2, "maml.steps": 2, "maml.lr": 0.05}},
            "target": ["digits", "glyphs_faded"],
            "seed": [0, 1],
        },
        "small": {
            **SMALL,
            "target": ["eurosat", "dtd", "gtsrb", "flowers102"],
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **PAPER,
            **AS_PUBLISHED,
            "method": {"protonet": {"episodic.validation_episodes": 0}},  # keeps its last epoch
            "target": ["eurosat", "crop_diseases", "isic", "chestx"],
            "shots": [5, 20, 50],
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
