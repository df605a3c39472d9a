"""Ablation studies for cross-domain few-shot learning.

The public interface is what this module exports, and `fsray.presets`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fsray import register
from fsray.errors import InputError, StageError

if TYPE_CHECKING:
    from fsray.analysis.results import Results
    from fsray.api.check import check_steps
    from fsray.api.evaluate import evaluate
    from fsray.api.export import export_encoder
    from fsray.api.predict import predict
    from fsray.api.study import Study
    from fsray.api.tracked import load_runs
    from fsray.config.ranges import Range
    from fsray.methods.steps.adaptation import Adaptation
    from fsray.methods.steps.head import Head
    from fsray.methods.steps.learner import Learner
    from fsray.methods.steps.training import Training
    from fsray.methods.steps.wrapper import Wrapper
    from fsray.study.claims import Claim
    from fsray.study.search import Search

__all__ = [
    "Adaptation",
    "Claim",
    "Head",
    "InputError",
    "Learner",
    "Range",
    "Results",
    "Search",
    "StageError",
    "Study",
    "Training",
    "Wrapper",
    "check_steps",
    "evaluate",
    "export_encoder",
    "load_runs",
    "predict",
    "register",
]

# Loaded on first use, so that `fsray --help` and a bare GPU machine need none of their imports.
_HOMES = {
    "Adaptation": "methods.steps.adaptation",
    "Claim": "study.claims",
    "Head": "methods.steps.head",
    "Learner": "methods.steps.learner",
    "Range": "config.ranges",
    "Results": "analysis.results",
    "Search": "study.search",
    "Study": "api.study",
    "Training": "methods.steps.training",
    "Wrapper": "methods.steps.wrapper",
    "check_steps": "api.check",
    "evaluate": "api.evaluate",
    "export_encoder": "api.export",
    "load_runs": "api.tracked",
    "predict": "api.predict",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fsray' has no attribute {name!r}")
    return getattr(import_module(f"fsray.{_HOMES[name]}"), name)
