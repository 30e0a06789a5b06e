import json

import pytest
from ray.autoscaler._private.kuberay import node_provider
from ray.autoscaler.v2.schema import Stats
from ray.autoscaler.v2.utils import ClusterStatusParser
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from bfdet_ray.config import ClusterConfig
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import capacity
from bfdet_ray.runtime.capacity import Capacity, NodeGroup, capacity_of, describe_wait, worker_groups
from bfdet_ray.runtime.cluster import connect
from tests.cluster.files import ray_cluster

HEAD = NodeGroup.of("head", 1, {})
GPU = NodeGroup.of("gpu", 2, {"CPU": 48, "GPU": 4})
CPU = NodeGroup.of("cpu", 4, {"CPU": 16})
LLM = NodeGroup.of("llm", 2, {"CPU": 8, "GPU": 1, "bfdet_llm": 1})


def test_nodes_that_are_not_running_yet_count_and_the_llms_are_kept_apart():
    assert capacity_of([HEAD], [GPU, CPU, LLM], None) == Capacity(64, 8, 16, cpus_per_gpu=12, llm_gpus=2)
    assert capacity_of([HEAD], [GPU, CPU, LLM], 3).gpus == 3
    assert capacity_of([HEAD], [GPU, CPU, LLM], 0) == Capacity(64, 0, 16, cpus_per_gpu=12, llm_gpus=0)


def test_gpu_nodes_lend_their_cpus_when_they_are_running_or_there_are_no_others():
    assert capacity_of([HEAD], [GPU, LLM], None).cpus == 96
    assert capacity_of([HEAD, GPU, CPU], [], None).cpus == 160


def test_training_threads_fit_the_gpu_nodes_however_large_the_others_are():
    assert capacity_of([CPU, NodeGroup.of("gpu", 1, {"CPU": 16, "GPU": 8})], [], None).threads_each(8) == 2
    starved = capacity_of([NodeGroup.of("gpu", 1, {"CPU": 2, "GPU": 4})], [], None)
    assert (starved.gpus, starved.threads_each(2)) == (2, 1)


def test_a_request_that_can_never_be_met_is_refused_with_the_sums():
    with pytest.raises(
        BFDetError, match=r"asks for 9 GPUs, and the cluster can offer 8: .*2 x gpu \(48 CPUs, 4 GPUs\)"
    ):
        capacity_of([HEAD], [GPU, LLM], 9)
    with pytest.raises(BFDetError, match=r"needs 1 CPU, .* 0 .*2 x llm \(8 CPUs, 0 GPUs, 1 more for the LLM\)"):
        capacity_of([HEAD], [LLM], None)


def test_a_joined_cluster_without_an_autoscaler_offers_what_is_running(cluster):
    with connect(ClusterConfig()) as again:
        assert again == cluster
    with pytest.raises(BFDetError, match="asks for 999 GPUs"), connect(ClusterConfig(gpus=999)):
        pass


def test_the_clusters_own_limit_bounds_the_node_types():
    types = {
        "head": {"resources": {"CPU": 4}},
        "small": {"resources": {"CPU": 4, "GPU": 1}, "max_workers": 9},
        "large": {"resources": {"CPU": 48, "GPU": 4}, "max_workers": 2},
        "cpu": {"resources": {"CPU": 16}},
        "unknown": {"resources": {}, "max_workers": 2},
    }
    groups = worker_groups({"max_workers": 3, "head_node_type": "head", "available_node_types": types})
    assert {group.name: group.count for group in groups} == {"large": 2, "small": 1, "cpu": 3}


def test_the_head_reads_what_ray_up_left(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_CLUSTER_NAME", raising=False)
    assert capacity.autoscaler_settings() == {}
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps({"max_workers": 3}))
    assert capacity.autoscaler_settings() == {"max_workers": 3}


def test_the_head_reads_its_own_raycluster_on_kuberay(monkeypatch):
    stored = {("team", "rayclusters/mine"): ray_cluster("rayjob.yaml")}

    def get(client, path):
        if (client._namespace, path) not in stored:
            raise OSError("403 Forbidden")
        return stored[client._namespace, path]

    monkeypatch.setattr(node_provider.KubernetesHttpApiClient, "get", get)
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "team")
    monkeypatch.setenv("RAY_CLUSTER_NAME", "mine")
    assert [group.name for group in worker_groups(capacity.autoscaler_settings())] == ["gpu", "cpu", "llm"]
    stored["team", "rayclusters/mine"]["spec"]["enableInTreeAutoscaling"] = False
    assert capacity.autoscaler_settings() == {}
    stored.clear()
    assert capacity.autoscaler_settings() == "403 Forbidden"


def wait(requests=(), cpus=0, size=(), **autoscaler):
    state = {
        "node_states": [{"status": "RUNNING", "total_resources": {"CPU": cpus}}],
        "pending_resource_requests": [{"request": {"resources_bundle": each}, "count": 2} for each in requests],
        "cluster_resource_constraints": [
            {"resource_requests": [{"request": {"resources_bundle": each}, "count": 2}]} for each in size
        ],
    }
    reply = GetClusterStatusReply(cluster_resource_state=state, autoscaling_state=autoscaler)
    return describe_wait(ClusterStatusParser.from_get_cluster_status_reply(reply, Stats(0)))


def test_a_wait_is_described_with_its_cause():
    gpus, starting = [{"GPU": 1, "CPU": 4}], [{"ray_node_type_name": "gpu", "count": 2}]
    failed = [{"ray_node_type_name": "gpu", "reason": "InsufficientInstanceCapacity"}]
    assert wait(gpus, pending_instance_requests=starting) == (
        "waiting for 2 GPUs and 8 CPUs: the autoscaler is starting 2 x gpu"
    )
    assert wait(gpus, failed_instance_requests=failed).endswith("could not start gpu: InsufficientInstanceCapacity")
    assert wait(size=gpus, cpus=6).startswith("waiting for 2 GPUs and 2 CPUs")
    assert wait([{"CPU": 0.5}]).startswith("waiting for 1 CPU, from the autoscaler")


def test_tasks_that_queue_for_their_turn_are_no_wait():
    assert wait([{"CPU": 1}], cpus=2) == wait() == ""
