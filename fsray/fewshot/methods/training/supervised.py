"""Base training as both papers have it."""

from fsray.fewshot import register
from fsray.fewshot.methods.steps.training import Training


@register.training("supervised")
class Supervised(Training):
    """Cross-entropy over the source's classes."""
