"""Importing a step's file registers it."""

# ruff: noqa: F401

from fsray.methods.adaptation import adabn, startup
from fsray.methods.episodic import gnn, lft, maml, matchingnet, protonet, relationnet
from fsray.methods.heads import adam_head, centroid, cosine, fine_affine, finetune, linear, logistic
from fsray.methods.training import mixstyle, supervised

DEFAULT_TRAINING, DEFAULT_HEAD = "supervised", "linear"
# Values of `method` that stand for built-in steps.
SHORT_NAMES = {"baseline": (), "adabn_fine_affine": ("adabn", "fine_affine")}
