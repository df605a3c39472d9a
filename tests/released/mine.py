"""A user's studies, as releases ran them. An edit of a part here would change its digest."""

import numpy as np
import torch
from torch import nn

from fsray import Claim, InputError, Range, Search, Study
from fsray.fewshot import register


@register.backbone
def shallow(width: int = 4):
    layers = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten())


@register.norm("gn")
class Grouped(nn.GroupNorm):
    def __init__(self, channels, groups: int = 2):
        super().__init__(groups, channels)


@register.head
def nearest(support, labels, query, heat: float = 1.0):
    if heat <= 0:
        raise InputError("heat must be positive")
    votes = (-heat * torch.cdist(query, support)).softmax(dim=1)
    return votes @ torch.nn.functional.one_hot(labels).float()


# A user's part may have the name of a built-in one.
@register.head(transductive=True)
def linear(encoder, support, labels, query):
    features = encoder(query)
    return nearest(encoder(support), labels, features - features.mean(dim=0))


@register.head
def mixstyle(support, labels, query, p: int = 1):
    return -torch.cdist(query, support, p=p).unflatten(1, (3, -1)).amin(dim=2)


@register.dataset
def training(classes: int = 4):
    for label in range(classes):
        for number in range(12):
            ramp = np.arange(192).reshape(8, 8, 3) * (label + 1) + 9 * number
            yield ramp.astype(np.uint8), label


SIZE = {
    **{"source": "waves", "target": "stripes", "image_size": 16, "model.width": 2},
    **{"model.stem": "small", "ways": 3, "shots": 2, "queries": 3, "episodes": 4},
    **{"train.epochs": 2, "train.batch_size": 8, "adabn.epochs": 2, "head.epochs": 2},
    **{"startup.epochs": 2, "startup.batch_size": 4, "startup.probe_steps": 1},
    **{"episodic.epochs": 2, "episodic.steps": 2, "episodic.queries": 2},
    **{"episodic.validation_episodes": 2, "maml.steps": 2, "maml.tasks": 2, "gnn.width": 4},
    "index_split": "waves",
}
METHODS = [
    *("baseline", "fine_affine", "adabn", "adabn_fine_affine", "startup", "centroid", "cosine"),
    *("logistic", "finetune", "protonet", "maml", "matchingnet", "relationnet", "gnn"),
]

study = Study(
    "stored",
    search=Search(
        {"ft.gamma": Range(0.1, 1.0)},
        arm={"feature_wise": "searched"},
        first=[{"ft.gamma": 0.3}],
        trials=2,
    ),
    presets={
        "methods": SIZE | {"method": METHODS},
        "noise": SIZE
        | {"method": "protonet", "feature_wise": ["none", "ft", "ft_star", "lft", "searched"]}
        | {"source": "waves+training+bands"},
        "own": SIZE
        | {"method": ["baseline", "nearest", "linear", "mixstyle"], "norm": ["bn", "gn"]}
        | {"backbone": "shallow", "target": "training"},
    },
    baseline={"norm": "bn"},
    claims=[Claim("AdaBN helps", {"method": "adabn"}, {"method": "baseline"})],
)

# b4abf3c could not run this one.
later = Study(
    "later",
    presets={
        "steps": SIZE
        | {"method": ["simclr+centred", "ata+protonet", "pmf", "pt_map", "cosine", "adam_head"]}
        | {"simclr.epochs": 1, "simclr.batch_size": 4, "simclr.probe_steps": 1, "pmf.steps": 1}
        | {"train.optimiser": "sgd", "target_aspect": "keep", "norm": "fn"},
        "measured": SIZE
        | {"method": ["adabn+centroid", "startup+centroid"], "validation": "holdout"}
        | {"measure": "activations", "train.stream": True, "seed": [0, 1]},
        "folds": SIZE | {"method": "logistic", "ways": "all", "shots": [2, "all"]},
        "tuned": SIZE | {"method": "logistic", "search.scored_on": "bands"},
    },
)
