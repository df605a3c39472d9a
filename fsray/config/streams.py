"""Named random streams. No result depends on a global generator or on the order of work."""

import hashlib
import json

import numpy as np


def stream(seed: int, name: str, *position: int) -> np.random.RandomState:
    """The generator for one purpose, and optionally for one epoch or episode of it.

    NumPy freezes the algorithms of `RandomState` but not those of `Generator`, and a stored
    cell must stay paired with one computed after an upgrade.
    """
    digest = hashlib.sha256(json.dumps([seed, name, *position]).encode()).digest()
    # The words that NumPy would take a third of this function's time to make of the integer.
    words = np.frombuffer(digest[::-1], "<u4") if any(digest[:4]) else int.from_bytes(digest)
    return np.random.RandomState(np.random.PCG64(words))
