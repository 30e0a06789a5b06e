"""Ray Serve's one HTTP address, and the lasting applications behind it."""

from __future__ import annotations

from bfdet_ray.config import ClusterConfig
from bfdet_ray.errors import BFDetError, last_line
from bfdet_ray.runtime.cluster import connect


def listen(host: str, port: int, replacing: str) -> None:
    """A cluster's Serve has one address, which can be changed only by starting it again."""
    from ray import serve
    from ray.exceptions import RayError

    from bfdet_ray.llm import service

    if client := service.controller():
        now = client.http_config
        listening = bool(client.get_serve_details()["proxies"])
        if listening and (now.host, now.port) == (host, port):
            return
        if others := sorted(set(serve.status().applications) - {replacing}):
            where = f"listens on {now.host}, port {now.port}" if listening else "has no HTTP port"
            raise BFDetError(f"Ray Serve {where}, and that cannot change while it runs {', '.join(others)}")
        serve.shutdown()
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
    except (RayError, RuntimeError, TimeoutError) as error:
        raise BFDetError(f"cannot listen on {host}, port {port}: {last_line(error)}") from error


def stop(name: str, address: str | None) -> bool:
    """Delete an application from a running cluster. Says whether it was there."""
    with connect(ClusterConfig(address=address)):
        from ray import serve

        from bfdet_ray.llm import service

        running = bool(service.controller()) and name in serve.status().applications
        if running:
            serve.delete(name)
        return running
