"""A private Ray that listens on loopback only and contacts nothing."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from fsray.config.errors import InputError
from fsray.engine.resources import Resources

_ENVIRONMENT = {
    # Binds every listener to 127.0.0.1, and skips the socket towards a public resolver.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other load starves the trials
}
_OBJECT_STORE_BYTES = 2**27  # artifacts travel through fsray's store, not Ray's


@contextmanager
def ray_for(resources: Resources) -> Iterator[None]:
    """Start Ray and stop it afterwards, unless this process has connected to one itself."""
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        import ray

        if ray.is_initialized():
            _require_room(resources, ray.cluster_resources())
            yield
            return

        with (
            _own_token(),
            # In case Ray was imported before the environment was set.
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # The dashboard process asks cloud metadata addresses where it is, even when the
            # dashboard and usage statistics are off. No setting prevents that.
            mock.patch("ray._private.node.Node.start_api_server"),
            # Its own folder keeps this Ray from being found by others. Socket paths must be short.
            tempfile.TemporaryDirectory(
                prefix="fsray-", dir="/tmp", ignore_cleanup_errors=True
            ) as folder,
        ):
            try:
                ray.init(
                    address="local",
                    num_cpus=resources.workers * resources.cpus_per_trial,
                    num_gpus=resources.gpus,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                    _temp_dir=folder,
                )
                yield
            finally:
                ray.shutdown()


@contextmanager
def _own_token() -> Iterator[None]:
    """Other users of the machine can reach loopback too. Ray's own token would go into ~/.ray."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    with mock.patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)):
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            yield
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


def _require_room(resources: Resources, offered: dict[str, float]) -> None:
    """Tune would wait for ever."""
    for kind, asked in (("CPU", resources.cpus_per_trial), ("GPU", resources.gpus_per_trial)):
        if offered.get(kind, 0) < asked:
            raise InputError(
                f"A trial needs {asked:g} {kind}, and the Ray that this process is connected to "
                f"has {offered.get(kind, 0):g}."
            )
