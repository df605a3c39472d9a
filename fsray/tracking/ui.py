"""Where runs are kept by default, and the MLflow UI on them."""

import os
import sys
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote


def default_uri(out: Path) -> str:
    return f"sqlite:///{quote((out / 'mlflow.db').as_posix(), safe='/:')}"


def serve(uri: str, port: int) -> NoReturn:
    """Become the UI's server. It has no authentication, so it listens on loopback only."""
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # saves 14 processes and 2 GB
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port)]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", "--workers", "1", *options])
