"""The public name of the decorators that add a part to few-shot learning."""

from fsray.fewshot.register import adaptation, backbone, dataset, head, metric, norm, training

__all__ = ["adaptation", "backbone", "dataset", "head", "metric", "norm", "training"]
