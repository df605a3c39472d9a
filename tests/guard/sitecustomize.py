"""Blocks and records any attempt by Python code to reach beyond loopback.

The tests put this folder on PYTHONPATH, so it loads in Ray's workers and agents too.
"""

import ipaddress
import os
import socket
import sys


def _is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost", socket.gethostname())


def _audit(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_local(host):
        with open(os.environ["NETWORK_GUARD_LOG"], "a") as log:  # noqa: PTH123
            log.write(f"{event} {host} by {sys.argv[0]}\n")
        raise PermissionError(f"the tests allow no contact with {host}")


sys.addaudithook(_audit)
