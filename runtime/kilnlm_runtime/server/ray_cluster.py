"""Joins a Ray cluster, or starts one that neither listens nor calls beyond this machine."""

import logging
import os
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from kilnlm_runtime.errors import DeviceError


@contextmanager
def joined(address: str | None) -> Iterator[None]:
    """Ray reads its environment when it is imported, so import it only inside this."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with tempfile.TemporaryDirectory(prefix="kilnlm-") as home:
        if address is None:
            _keep_local(home)
        else:
            _check_reachable(address)
        import ray

        local = {} if address else {"include_dashboard": False, "object_store_memory": 100 << 20}
        try:
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local)
        except Exception as error:  # Ray raises no narrower type
            remedy = "Check --ray-address." if address else "Its logs are in the temporary folder, under ray."
            raise DeviceError(f"Ray did not start: {error} {remedy}") from None
        try:
            yield
        finally:
            ray.shutdown()


def keep_replica_local() -> None:
    """Serve gives each replica a port on every interface, and has no setting for that.

    The function is private, so the extra `ray` pins the release.
    """
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def _check_reachable(address: str) -> None:
    """Ray would go on trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port:
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise DeviceError(f"Cannot reach Ray at {address}: {error}. Check --ray-address.") from None


def _keep_local(home: str) -> None:
    # Despite its name, this binds Ray to loopback on Linux too, and spares it asking for a route outside.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Even with its reports off, Ray asks cloud providers' metadata addresses where it runs, unless it
    # finds this file in the home folder.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}", "utf-8")
    os.environ.update(HOME=home, USERPROFILE=home, PYTHONUSERBASE=site.getuserbase())
