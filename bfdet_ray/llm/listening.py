"""Who may reach the service: this machine alone, or whoever has its key."""

from __future__ import annotations

import hashlib
import ipaddress
import os

from bfdet_ray.errors import BFDetError

KEY_VARIABLE = "BFDET_LLM_API_KEY"
LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8000
SHORTEST_KEY = 16


def api_key(variable: str = KEY_VARIABLE) -> str:
    """A key that was read from a file often ends in a line break, which no header may hold."""
    return os.environ.get(variable, "").strip()


def digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()


def key_digest(host: str, variable: str = KEY_VARIABLE) -> str | None:
    """What a service on `host` checks keys against. The key itself never leaves this process."""
    key = api_key(variable)
    if not _is_loopback(host) and len(key) < SHORTEST_KEY:
        raise BFDetError(f"serving on {host} needs a key of {SHORTEST_KEY} characters or more in {variable}")
    return digest(key) if key else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen_on_node_address_only() -> None:
    """Serve opens each replica's gRPC port on every interface, even in a cluster that is on loopback."""
    import ray
    from ray._common.network_utils import build_address
    from ray.serve._private import replica

    add_port, address = replica.add_port_to_grpc_server, build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
