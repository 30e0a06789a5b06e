"""Checks the vLLM application against the real `ray[llm]` and vllm, as far as that goes without a GPU.

    python -m venv /tmp/vllm && /tmp/vllm/bin/pip install "ray[llm]==2.61.0" && /tmp/vllm/bin/pip install --no-deps -e .
    BFDET_VLLM_PYTHON=/tmp/vllm/bin/python python benchmarks/vllm_build.py

Both environments need the same Python. It downloads no model, and no engine starts.
"""

import json
import os
import threading
import time
from pathlib import Path

import yaml

import bfdet_ray
from bfdet_ray.llm.arguments import ServiceArguments

TOKEN = "not-a-real-token"
SERVE_FILE = Path(__file__).parents[1] / "cluster/serve_llm_gpu.yaml"
ARGUMENTS = yaml.safe_load(SERVE_FILE.read_text())["applications"][0]["args"] | {"revision": "main"}


def build():
    """Runs in vLLM's environment."""
    import vllm
    from ray.serve._private.build_app import build_app

    from bfdet_ray.llm.service import application
    from bfdet_ray.llm.vllm_replica import ChatCompletionRequest, _plain, get_response_for_error

    os.environ["HF_TOKEN"] = TOKEN
    replica, gateway = build_app(application(ARGUMENTS), name="check").deployments
    del os.environ["HF_TOKEN"]
    engine = replica.init_kwargs["llm_config"].get_engine_config()  # It refuses an argument that vLLM does not have.
    assert engine.frontend_kwargs["default_chat_template_kwargs"] == {"enable_thinking": False}
    assert engine.engine_kwargs["generation_config"] == "vllm"
    assert engine.placement_bundles == [{"GPU": 1, "bfdet_llm": 1}], engine.placement_bundles
    assert TOKEN not in json.dumps([replica.ray_actor_options, gateway.ray_actor_options], default=str)
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object"}}}
    options = {"n": 3, "seed": 1, "response_format": schema, "chat_template_kwargs": {"enable_thinking": False}}
    body = json.dumps({"model": ARGUMENTS["model"], "messages": [{"role": "user", "content": "Hello"}], **options})
    assert not ChatCompletionRequest.model_validate_json(body).model_extra
    assert _plain(get_response_for_error(RuntimeError("a check of the error's shape"), "check")).status == 500
    return f"built {replica.name} and {gateway.name} with vllm {vllm.__version__}"


def deploy():
    """As a job does. The gateway starts in vLLM's environment, and the replica waits for its GPU."""
    import ray
    from ray import serve
    from ray.serve.handle import DeploymentHandle

    from bfdet_ray.llm import gateway, service

    serve.start(proxy_location="Disabled")
    arguments, owner = ServiceArguments(**ARGUMENTS), ray.get_runtime_context().get_job_id()
    deploying = threading.Thread(target=service.deploy, args=("check", arguments, owner), daemon=True)
    deploying.start()
    while "check" not in serve.status().applications:
        assert deploying.is_alive()
        time.sleep(1)
    handle = DeploymentHandle(gateway.NAME, "check")
    assert handle.identity.remote().result(timeout_s=300) == arguments.identity
    handle.shutdown()
    deployments = service.controller().get_serve_details()["applications"]["check"]["deployments"]
    for deployment in deployments.values():
        environment = deployment["deployment_config"]["ray_actor_options"]["runtime_env"]
        assert environment["py_executable"] == os.environ[service.VLLM_PYTHON]
    [group] = ray.util.placement_group_table().values()
    return f"the gateway answers, and the replica's bundles are {group['state']}: {group['bundles']}"


def main():
    with bfdet_ray.connect(bfdet_ray.ClusterConfig(address="local")):
        import ray

        in_vllm = ray.remote(runtime_env={"py_executable": os.environ["BFDET_VLLM_PYTHON"]})
        print(ray.get(in_vllm(build).remote()), flush=True)
        print(deploy(), flush=True)


if __name__ == "__main__":
    main()
