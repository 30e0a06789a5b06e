"""Joining a Ray cluster, or starting a private one that talks to nobody and leaves nothing behind."""

from __future__ import annotations

import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from bfdet_ray.config import ClusterConfig
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime.capacity import Capacity, cluster_capacity, telling_of_waits

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # Otherwise Ray reports that reporting is off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this gives the node a loopback address.
    "RAY_worker_niceness": "0",  # Beside a busy process, nice workers take minutes to start.
    "GLOO_SOCKET_IFNAME": next((name for name in ("lo", "lo0") if name in psutil.net_if_addrs()), ""),
    "NCCL_SOCKET_IFNAME": "lo",  # NCCL would choose any other interface first.
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Freed tensors go back to the allocator, not to the kernel, which would have to clear them again for the next layer.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}

# Threads that spin for long while they wait are several times slower beside any other busy process.
# PyPI's torch has GNU's OpenMP, and conda-forge's has LLVM's.
SHORT_WAITS = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}
# No cloud drains this node, and asking its workers how they are costs no network.
ONE_MACHINE = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}
# Starting a private cluster takes longer than it saves on fewer photos.
MOST_WITHOUT_RAY = 200


def is_shared(address: str | None) -> bool:
    """Whether it names a running cluster, which outlives the command and may span machines."""
    return _address(address) != "local"


def is_private(config: ClusterConfig) -> bool:
    """Whether `connect` would start a cluster of its own."""
    ray = sys.modules.get("ray")
    return not (is_shared(config.address) or (ray and ray.is_initialized()))


def _address(given: str | None) -> str:
    return given or os.environ.get("RAY_ADDRESS", "local")


@contextmanager
def connect(config: ClusterConfig, min_cpus: int = 1) -> Iterator[Capacity]:
    """A cluster for the length of the block. One that the caller has already joined is used and left running."""
    address, private = _address(config.address), is_private(config)
    with _environment(PRIVATE | KEEP_MEMORY | SHORT_WAITS | ONE_MACHINE if address == "local" else {}):
        import ray

        with ExitStack() as joined:
            if not ray.is_initialized():
                with own_signal_handlers():
                    joined.enter_context(_private_cluster(min_cpus) if private else _remote_cluster(address))
            if not private:
                joined.enter_context(telling_of_waits())
            yield cluster_capacity(config.gpus, private)


@contextmanager
def own_signal_handlers() -> Iterator[None]:
    """Put back the handlers that Ray replaces for good."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextmanager
def _remote_cluster(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address)
    except ConnectionError as error:
        raise BFDetError(f"cannot reach the Ray cluster at {address}: {one_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_cluster(min_cpus: int) -> Iterator[None]:
    import ray
    from ray._private import ray_constants, utils

    ray_constants.ENABLE_RAY_CLUSTER = False  # Read on import, which the caller may have done already.
    cpus = max(int(utils.get_num_cpus()), min_cpus)
    with _home_that_stops_cloud_probes() as home, _new_token(), ExitStack() as ending:
        earlier = set(psutil.Process().children())
        try:
            with _environment({"HOME": home}):
                ray.init(address="local", num_cpus=cpus, include_dashboard=False)
        finally:  # What this process starts later is not Ray's, such as multiprocessing's resource tracker.
            ending.callback(_shut_down, set(psutil.Process().children()) - earlier)
        yield


def _shut_down(node: set[psutil.Process]) -> None:
    import ray

    started = list(node)
    for process in node:  # Listed first: a worker cannot be traced once its parent has ended.
        with suppress(psutil.NoSuchProcess):
            started += process.children(recursive=True)
    try:
        ray.shutdown()
    finally:  # A second Ctrl-C must leave none behind.
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=1)


@contextmanager
def _new_token() -> Iterator[None]:
    """Ray would write its token once for each process, to a home that the next cluster does not have."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    forget = AuthenticationTokenLoader.instance().reset_cache
    with _environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        forget()
        try:
            yield
        finally:
            forget()


@contextmanager
def _home_that_stops_cloud_probes() -> Iterator[str]:
    """Ray asks cloud metadata addresses where it runs, unless ~/ray_bootstrap_config.yaml exists.

    Its processes get a home with that file, and with links to the real one's model cache and credentials.
    """
    with tempfile.TemporaryDirectory(prefix="bfdet-home-") as home:
        for entry in Path.home().glob(".*"):
            Path(home, entry.name).symlink_to(entry)
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield home


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
