"""Content addresses."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

KEY = re.compile("[0-9a-f]{64}")
# The values that switch a setting off. No setting may take two of them.
OFF: tuple[object, ...] = (None, False, "none", {})  # 0 equals False


def stage_key(description: Mapping[str, Any]) -> str:
    """The key of a stage's kind, code, parents and the settings that are on.

    Defaults have no part in it, so they are free to change. A new setting leaves every key as it
    was for as long as it is off.
    """
    kind, code, parents = description["kind"], description["code"], description["parents"]
    return key_of([kind, code, switched_on(description["settings"]), parents])


def switched_on(value: Any) -> Any:
    """Settings, nested as in JSON, without those that are off."""
    if isinstance(value, list):
        return list(map(switched_on, value))
    # A user's part stays whole, since its 0 and its "none" may mean different things.
    if not isinstance(value, dict) or ("code" in value and KEY.fullmatch(str(value["code"]))):
        return value
    return {name: on for name, each in value.items() if (on := switched_on(each)) not in OFF}


def key_of(description: object) -> str:
    """The SHA-256 of canonical JSON."""
    text = json.dumps(description, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
