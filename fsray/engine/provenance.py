"""What produced a result: hardware, libraries and commit."""

import json
import platform
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

from fsray.engine.job import Job
from fsray.store.manifest import Provenance

_LIBRARIES = ("fsray", "torch", "numpy", "pillow", "timm")


def provenance(job: Job, commit: str, run: str) -> Provenance:
    return Provenance(
        device=job.device_name,
        threads=job.threads,
        sharing=job.sharing,
        libraries=_library_versions(),
        commit=commit,
        host=platform.node(),
        run=run,
        alone=job.alone,
    )


@cache
def commit() -> str:
    """Of fsray when this process first asks, with `-dirty` if it has uncommitted changes."""
    checkout = Path(__file__).parents[2]
    try:
        if (checkout / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=checkout, capture_output=True, text=True, check=True
            ).stdout.strip()
        installed_from = metadata.distribution("fsray").read_text("direct_url.json") or "{}"
        return str(json.loads(installed_from)["vcs_info"]["commit_id"])
    except (OSError, KeyError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        return "unknown"


@cache
def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        for installed in metadata.distributions(name=library):
            versions.setdefault(library, installed.version)
    return versions
