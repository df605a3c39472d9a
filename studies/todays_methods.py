"""Today's methods beside the baseline, AdaBN and STARTUP, under one protocol: the same episodes,
and nothing chosen on a target's labels. The small and paper presets need the extra `clip`."""

from fsray import Claim, Study
from fsray.presets import DEMO, EUROSAT_WORDING, PAPER, SMALL

CLIP = "clip:timm/vit_base_patch32_clip_224.openai"

PLAIN = ["baseline", "centred"]
TRANSDUCTIVE = ["tim", "alpha_tim", "laplacianshot", "pt_map"]
TRAINED = ["mixstyle", "protonet", "ata+protonet", "styleadv+protonet"]
ADAPTED = ["adabn", "startup", "simclr", "dynamic_distillation"]
TUNED = ["tsa", "pmf"]
ON_RESNET = [*PLAIN, *TRAINED, *ADAPTED, *TRANSDUCTIVE, *TUNED]
WITH_NAMES = ["zero_shot", "tip_adapter", "lora"]
GRAPHS = ["gnn", "ata+gnn", "styleadv+gnn"]  # as ATA and StyleAdv were published
COSTLY = [*TRAINED, *GRAPHS, *ADAPTED, *TUNED]

EVEN = {"backbone": "resnet10", "norm": "bn", "dirichlet": "none"}


def beats(method: str, other: str = "baseline", **where: str) -> Claim:
    sides = {"method": method}, {"method": other}
    return Claim(f"{method} beats {other}", *sides, where=EVEN | where)


study = Study(
    "todays_methods",
    question="Which of today's methods gain under one clean protocol, and at what cost?",
    axes={"norm": ["bn", "fn", "flor"], "dirichlet": ["none", 2]},
    baseline={"norm": "bn", "method": "baseline"},
    leave_out=[
        {"norm": "flor", "method": [*COSTLY, *TRANSDUCTIVE]},
        {"dirichlet": 2, "method": [*COSTLY, *WITH_NAMES]},
        {"dirichlet": 2, "norm": "flor"},
        {"backbone": "resnet10", "method": WITH_NAMES},
        {"backbone": "clip:*", "method": [*COSTLY, *TRANSDUCTIVE]},
        {"backbone": "clip:*", "norm": ["fn", "flor"]},
        {"backbone": "clip:*", "dirichlet": 2},
    ],
    claims=[
        Claim(
            "FLoR beats batch norm",
            {"norm": "flor"},
            {"norm": "bn"},
            where={"backbone": "resnet10", "dirichlet": "none", "method": PLAIN},
        ),
        Claim(
            "FN beats batch norm across the methods",
            {"norm": "fn"},
            {"norm": "bn"},
            where={"backbone": "resnet10", "dirichlet": "none"},
        ),
        beats("ata+protonet", "protonet"),
        beats("styleadv+protonet", "protonet"),
        beats("dynamic_distillation", "startup"),
        beats("tim"),
        beats("tsa"),
        Claim(
            "Uneven queries cost the transductive heads",
            {"dirichlet": "none"},
            {"dirichlet": 2},
            where={"norm": "bn", "method": TRANSDUCTIVE},
        ),
    ],
    published=["styleadv_table1", "dynamic_distillation_poster"],
    presets={
        "demo": {
            **DEMO,
            "method": ON_RESNET,
            "target": ["digits", "glyphs_faded"],
            "image_size": 20,  # FLoR needs two positions in the last maps
            "model.width": 8,
            "train.epochs": 6,
            "episodic.start": "pretrained",
            "episodic.epochs": 2,
            "episodes": 20,
            "ata.steps": 2,
            "tsa.steps": 10,
            "pmf.steps": 10,
            "seed": [0, 1, 2],
        },
        "small": {
            **SMALL,
            "backbone": {"resnet10": {"image_size": 32}, CLIP: {"image_size": 224}},
            "method": {name: {} for name in (*ON_RESNET, *WITH_NAMES)}
            | {name: {"episodes": 40} for name in TUNED}
            | {"lora": {"episodes": 5}},
            "target": {"eurosat": EUROSAT_WORDING, "crop_diseases": {}},
            "shots": [1, 5],
            "episodic.start": "pretrained",
            "episodic.epochs": 2,
            "episodic.lr": 3e-4,
            "tip_adapter.views": 0,
            "lora.steps_per_shot": 10,
            "lora.lr": 2e-3,
            "lora.first_block": 11,
            "lora.augment": False,
            "lora.towers": "image",
            "seed": [0, 1, 2, 3, 4],
        },
        "paper": {
            **PAPER,
            "backbone": ["resnet10", CLIP],
            "method": [*ON_RESNET, *GRAPHS, *WITH_NAMES],
            "target": {
                "eurosat": EUROSAT_WORDING,
                "crop_diseases": {},
                "isic": {"class_names": "isic2018"},
                "chestx": {},
            },
            "shots": [1, 5],
            "episodic.start": "pretrained",
            "seed": [0, 1, 2, 3, 4],
        },
    },
)

if __name__ == "__main__":
    study.main()
