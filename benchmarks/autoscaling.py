"""Ray's autoscaler, with the node types of cluster/aws.yaml, adds workers for a job and removes them after it.

    python benchmarks/autoscaling.py

The nodes are processes on this machine, from Ray's fake provider, and their GPUs are only numbers. The job is
submitted as on a real cluster, and makes each kind of request that a run makes.
"""

from __future__ import annotations

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from bfdet_ray.runtime.capacity import LLM_RESOURCE, NOT_LLM
from bfdet_ray.runtime.cluster import PRIVATE, _home_that_stops_cloud_probes

ROOT = Path(__file__).parents[1]
IDLE_SECONDS, PATIENCE_SECONDS = 15, 600


def job(folder: str) -> None:
    """Two shards through the GPU actors and through the CPU tasks, then the LLM's request and training's."""
    import ray.train
    from PIL import Image
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from bfdet_ray import load_config
    from bfdet_ray.runtime import console
    from bfdet_ray.runtime.run import Run
    from bfdet_ray.runtime.shards import map_photos, map_shards
    from bfdet_ray.stages import Stages

    def node_type(*_: object) -> str:
        return os.environ["RAY_NODE_TYPE_NAME"]

    Path(folder, "photos").mkdir()
    for number in range(33):
        Image.new("RGB", (64, 64)).save(f"{folder}/photos/{number}.jpg")
    with Run(load_config(None, [f"data.images={folder}/photos", f"output={folder}/run"])) as run:
        index, capacity = Stages(run).index, run.cluster
        console.say(str(capacity))
        found, _ = map_photos(run, "on GPUs", index, lambda: lambda *_: {"on": node_type()}, f"{folder}/receipts")
        used = {"photos": {row["on"] for row in found}}
        used["tables"] = set(map_shards(run, "on CPUs", index, node_type, None))
        used["llm"] = {ray.get(ray.remote(num_gpus=1, resources={LLM_RESOURCE: 1})(node_type).remote())}
        # More workers than one node holds, while the LLM's GPU is idle. They run no torch, which would need real GPUs.
        scaling = ray.train.ScalingConfig(
            num_workers=(5, 6),
            use_gpu=True,
            resources_per_worker={"CPU": capacity.threads_each(6)},
            label_selector=NOT_LLM,
        )
        Path(folder, "trained").mkdir()
        DataParallelTrainer(
            lambda: Path(folder, "trained", node_type()).touch(),
            scaling_config=scaling,
            run_config=ray.train.RunConfig(storage_path=folder),
        ).fit()
        used["training"] = {file.name for file in Path(folder, "trained").iterdir()}
        console.say(f"ran on: {used}")
        assert used["photos"] == used["training"] == {"gpu"} and used["llm"] == {"llm"}


def fake_settings(port: int) -> dict[str, Any]:
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_TYPE
    from ray.autoscaler._private.util import prepare_config

    settings = prepare_config(yaml.safe_load((ROOT / "cluster/aws.yaml").read_text()))
    types = settings["available_node_types"]
    types[FAKE_HEAD_NODE_TYPE] = types.pop(settings["head_node_type"])
    for kind in types.values():
        kind["resources"]["object_store_memory"] = 2**28
    # `external`, because Ray's wheel lacks the defaults file that the type `fake_multinode` reads.
    provider = {"type": "external", "module": "ray.autoscaler._private.fake_multi_node.node_provider"}
    provider["module"] += ".FakeMultiNodeProvider"
    flags = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    return settings | {
        "provider": provider | dict.fromkeys(flags, True) | {"gcs_address": f"127.0.0.1:{port}"},
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "idle_timeout_minutes": IDLE_SECONDS / 60,
        "docker": {},
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def fake_cluster(scratch: str) -> Iterator[tuple[str, str]]:
    """The addresses of its GCS and of its dashboard. Ray's own helper is not used: it ends every Ray process."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    port, dashboard, log = free_port(), free_port(), Path(scratch, "head.log")
    with _home_that_stops_cloud_probes() as home, log.open("w") as output:
        settings = Path(home, "ray_bootstrap_config.yaml")
        settings.write_text(json.dumps(fake_settings(port)))
        fake = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
        fake |= dict.fromkeys(("RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2"), "1")
        # A node would start one idle process for each CPU that it claims to have.
        fake |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0", "HOME": home}
        start = f"ray start --head --block --num-cpus=0 --port={port} --dashboard-port={dashboard}".split()
        start += [f"--temp-dir={scratch}", f"--autoscaling-config={settings}", f"--object-store-memory={2**28}"]
        start += [f"--dashboard-agent-listen-port={free_port()}"]
        head = psutil.Popen(start, cwd=ROOT, env=os.environ | fake, stdout=output, stderr=output)
        try:
            while "Ray runtime started" not in log.read_text():
                if head.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.5)
            yield f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        finally:
            for process in [*head.children(recursive=True), head]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


def workers(address: str) -> Counter[str]:
    from ray.autoscaler.v2.sdk import get_cluster_status

    status = get_cluster_status(address)
    types = (node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes))
    return Counter(name for name in types if name in ("gpu", "cpu", "llm"))


def main() -> None:
    os.environ.update(PRIVATE, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch, fake_cluster(scratch) as (address, dashboard):
        # No --working-dir: as in the image, the job is found in the folder that the head was started from.
        submit = ["ray", "job", "submit", f"--address={dashboard}", "--", "python", "benchmarks/autoscaling.py"]
        start, seen = time.monotonic(), [workers(address)]
        with subprocess.Popen([*submit, scratch], cwd=scratch) as submitted:
            while submitted.poll() is None or (seen[-1] and not submitted.returncode):
                if (seconds := time.monotonic() - start) > PATIENCE_SECONDS:
                    submitted.kill()
                    raise SystemExit(f"after {seconds:.0f} s the workers are {dict(seen[-1])}")
                if (now := workers(address)) != seen[-1]:
                    seen.append(now)
                    print(
                        f"{seconds:4.0f} s, job {'running' if submitted.returncode is None else 'ended'}: {dict(now)}"
                    )
                time.sleep(1)
    if submitted.returncode or seen[0] or not any(seen):
        raise SystemExit("the job failed, or the cluster did not grow from zero")
    print("The autoscaler added workers for the job, and removed them after it.")


if __name__ == "__main__":
    job(sys.argv[1]) if sys.argv[1:] else main()
