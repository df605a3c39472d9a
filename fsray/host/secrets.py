"""Keeps credentials out of what is shown or stored."""

import os
import re

_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
    *("HF_TOKEN", "PGPASSWORD", "RAY_AUTH_TOKEN"),
)
_SHORTEST = 8  # masking a shorter value would garble words that happen to contain it


def redact(text: str) -> str:
    """Masks logins in addresses, and the values of the variables that hold credentials."""
    text = re.sub(r"://\S*@", "://***@", text)
    text = re.sub(r"(?i)\b(\w*(?:password|token|secret|signature))=[^\s&'\"]+", r"\1=***", text)
    return _without_variables(text)


def redact_code(text: str) -> str:
    """As `redact`, but code stays valid: only what stands within quotes is masked."""
    text = re.sub(r"://[^\s/'\"]*:[^\s'\"]*@", "://***@", text)
    named = (
        r"""(?i)(\b(?:\w*_)?(?:password|secret|access_key|(?:hf|auth|api)_token)\b\W*?[=:]\s*)"""
    )
    return _without_variables(re.sub(named + r"""(['"])[^'"\n]+\2""", r"\1\2***\2", text))


def _without_variables(text: str) -> str:
    for name in _VARIABLES:
        if len(value := os.environ.get(name, "")) >= _SHORTEST:
            text = text.replace(value, "***")
    return text
