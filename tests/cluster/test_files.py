"""cluster/ against the schemas that installed packages hold, and against what jobs ask for."""

import re
from types import SimpleNamespace

import botocore.session
import pytest
import ray
import yaml
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import validate_config
from ray.serve.schema import ServeDeploySchema

from bfdet_ray import load_config
from bfdet_ray.llm.arguments import ServiceArguments
from bfdet_ray.runtime import ray_data
from bfdet_ray.runtime.capacity import LLM_RESOURCE, NOT_LLM, NodeGroup, capacity_of, worker_groups
from bfdet_ray.runtime.shard_work import PhotoWork
from tests.cluster.files import ROOT, autoscaler_settings, load, ray_cluster

FOR_JOBS, ON_KUBERAY = ("aws.yaml", "rayjob.yaml"), ("rayjob.yaml", "rayservice.yaml")
DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text()


def offered(name):
    settings = autoscaler_settings(name)
    head = NodeGroup.of("head", 1, settings["available_node_types"][settings["head_node_type"]]["resources"])
    groups = worker_groups(settings)
    return capacity_of([head], groups, None), {group.name: group for group in groups}


def containers(name):
    spec = ray_cluster(name)["spec"]
    return [group["template"]["spec"]["containers"][0] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


@pytest.mark.parametrize("name", sorted({*FOR_JOBS, *ON_KUBERAY}))
def test_the_autoscaler_accepts_the_file_and_llm_nodes_are_marked(name):
    validate_config(settings := autoscaler_settings(name))
    ((label, other_than),) = NOT_LLM.items()
    for group, kind in settings["available_node_types"].items():
        assert kind["resources"].get(LLM_RESOURCE) == (kind["resources"]["GPU"] if group == "llm" else None)
        assert (kind.get("labels", {}).get(label) == other_than.removeprefix("!")) == (group == "llm")


def test_ec2_accepts_each_machine():
    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for kind in load("aws.yaml")["available_node_types"].values():
        machine = kind["node_config"]
        validate_parameters(machine | {"MinCount": 1, "MaxCount": 1}, request)
        assert machine["InstanceType"] in request.members["InstanceType"].enum
        assert machine["IamInstanceProfile"] and machine["MetadataOptions"]["HttpTokens"] == "required"


def test_serve_accepts_the_rayservice_and_its_replicas_fit():
    (application,) = ServeDeploySchema(**yaml.safe_load(load("rayservice.yaml")["spec"]["serveConfigV2"])).applications
    arguments = ServiceArguments(**application.args)
    assert arguments.resources == {LLM_RESOURCE: 1} and arguments.max_replicas <= offered("rayservice.yaml")[0].llm_gpus
    assert f"BFDET_VLLM_PYTHON={application.runtime_env['py_executable']} " in DOCKERFILE


@pytest.mark.parametrize("name", FOR_JOBS)
def test_the_shipped_jobs_get_all_their_training_workers(name):
    capacity, groups = offered(name)
    gpu = groups["gpu"]
    assert capacity.gpus == gpu.count * gpu.gpus and capacity.llm_gpus
    assert gpu.gpus * capacity.threads_each(capacity.gpus) <= gpu.cpus
    for file in ("configs/ov_coco/base.yaml", "configs/ov_lvis/base.yaml"):
        config = load_config(ROOT / file)
        assert max(config.base.workers, config.train.workers) <= capacity.gpus, file


@pytest.mark.parametrize("name", FOR_JOBS)
def test_what_the_stages_ask_of_ray_data_fits(name, monkeypatch):
    (capacity, groups), asked = offered(name), []

    def record(_, compute, num_cpus, num_gpus=0, **__):
        asked.append((getattr(compute, "max_size", None) or compute.size, num_cpus, num_gpus))
        return dataset

    dataset = SimpleNamespace(map=record, iter_rows=list)
    monkeypatch.setattr(ray_data, "_numbers", lambda _: dataset)
    monkeypatch.setattr(ray, "put", lambda value: value)
    index = SimpleNamespace(summary={"shard_sizes": [32] * 5000})
    for work in (PhotoWork(index, list), int):
        list(ray_data.spread(capacity, "work", index, work, None, list(range(5000))))

    (decoders, decoder_cpus, _), (actors, actor_cpus, actor_gpus), (tasks, task_cpus, _) = asked
    gpu, cpu = groups["gpu"], groups["cpu"]
    assert (actors, actor_gpus) == (capacity.gpus, 1)
    assert decoders * decoder_cpus + actors * actor_cpus <= gpu.count * gpu.cpus
    assert 0 < tasks <= cpu.count * (cpu.cpus // task_cpus)


def test_aws_is_closed_and_keeps_its_data_in_the_bucket():
    settings = autoscaler_settings("aws.yaml")
    assert settings["auth_mode"] == "token"
    assert not {"security_group", "aws_credentials"} & settings["provider"].keys()
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in settings["available_node_types"].values())
    assert "--dashboard-host=127.0.0.1" in settings["head_start_ray_commands"][-1]
    assert not settings["head_setup_commands"] and not settings["worker_setup_commands"]
    assert "--env BFDET_HOME=s3://BUCKET" in settings["docker"]["run_options"]


@pytest.mark.parametrize("name", ON_KUBERAY)
def test_kuberay_is_closed_and_runs_this_ray(name):
    spec = ray_cluster(name)["spec"]
    assert spec["authOptions"] == {"mode": "token"} and spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f"ray=={spec['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert not re.search("LoadBalancer|NodePort|[iI]ngress|hostPort|hostNetwork|AWS_.*KEY", yaml.safe_dump(load(name)))
    needed = "BFDET_HOME" if name == "rayjob.yaml" else "BFDET_LLM_API_KEY"
    for container in containers(name):
        assert container["image"] == load("aws.yaml")["docker"]["image"]
        assert needed in {variable["name"] for variable in container["env"]}


def test_the_rayjob_runs_a_shipped_job_on_the_bucket(monkeypatch):
    _, script, *overrides = load("rayjob.yaml")["spec"]["entrypoint"].split()
    monkeypatch.setenv("BFDET_HOME", containers("rayjob.yaml")[0]["env"][0]["value"])
    config = load_config(ROOT / "configs/ov_lvis/base.yaml", overrides)
    assert (ROOT / script).is_file() and config.llm.engine == "vllm"
    assert config.output.startswith("s3://BUCKET/") and config.data.images.startswith("s3://BUCKET/")


def test_the_image_gets_the_jobs_and_every_file_that_it_copies():
    included = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    copied = {file for files in re.findall(r"^COPY (\w.*) \./$", DOCKERFILE, re.MULTILINE) for file in files.split()}
    assert copied and {"bfdet_ray", "configs", "jobs", *copied} <= included
    assert all((ROOT / name).exists() for name in included)
