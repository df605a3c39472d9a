"""One stage as a Tune trial: the worker's side.

Heavy imports wait for the first trial. Tune cancels a worker that is still starting when
another falls free, so with slow starts and short trials only one worker would ever come up.
"""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import cloudpickle, tune

from fsray.engine.resources import Resources
from fsray.errors import HeldError, OutOfMemoryError, RunError, StageError, Stopped
from fsray.host.loaded_torch import is_device_lost, release_gpu_memory
from fsray.host.secrets import redact

# Takes a device name, a function to report the share done to, and one for observations.
# Returns true if the store had the stage already.
Work = Callable[[str, Callable[[float], None], Callable[[Any], None]], object]

_REPORT_INTERVAL_SECONDS = 2.0


@dataclass(frozen=True)
class TrialPayload:
    """Work that stays packed until the trial runs, and that Tune does not look into."""

    resources: Resources
    packed: bytes = field(repr=False)

    @classmethod
    def of(cls, work: Work, resources: Resources) -> "TrialPayload":
        return cls(resources, cloudpickle.dumps(work))


def run_trial(config: dict[str, Any]) -> dict[str, Any]:
    """An error comes back as a result, so the worker lives on for the next trial."""
    payload: TrialPayload = config["payload"]
    last_report = -_REPORT_INTERVAL_SECONDS

    def report(share: float) -> None:
        nonlocal last_report
        if time.monotonic() - last_report >= _REPORT_INTERVAL_SECONDS:
            last_report = time.monotonic()
            _report({"share": share})

    def observe(observation: Any) -> None:
        _report({type(observation).__name__: vars(observation)})

    outcome = _attempt(payload, report, observe)
    release_gpu_memory()
    if outcome is None:
        raise SystemExit
    return outcome


def _report(result: dict[str, Any]) -> None:
    try:
        tune.report(result)
    except SystemExit:  # how Tune ends a stopped trial; a step's own exit is a failure
        raise Stopped from None


def _attempt(
    payload: TrialPayload, report: Callable[[float], None], observe: Callable[[Any], None]
) -> dict[str, Any] | None:
    """None if Tune stopped the trial. Once this returns, no traceback holds the stage's tensors."""
    try:
        work: Work = cloudpickle.loads(payload.packed)
        is_adopted = work("cuda" if ray.get_gpu_ids() else "cpu", report, observe)
    except Stopped:
        return None
    except HeldError as holder:
        return {"error": "", "holder": str(holder)}
    except StageError as error:
        is_crowded = isinstance(error, OutOfMemoryError) and payload.resources.sharing > 1
        has_diverged = isinstance(error, RunError)
        return {"error": redact(str(error)), "diverged": has_diverged, "crowded": is_crowded}
    except Exception as error:
        if is_device_lost(error):
            raise
        where = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{type(error).__name__}: {error} ({where.filename}:{where.lineno})"
        return {"error": redact(text)}  # here, since this machine has credentials of its own
    return {"error": "", "adopted": bool(is_adopted)}
