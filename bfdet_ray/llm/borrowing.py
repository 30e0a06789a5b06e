"""A job's use of the service: it borrows one that is running, or deploys its own and deletes it afterwards."""

from __future__ import annotations

import socket
import uuid

import httpx2
import openai
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from bfdet_ray.config import LlmConfig
from bfdet_ray.errors import last_line
from bfdet_ray.llm import gateway, service
from bfdet_ray.llm.arguments import ServiceArguments
from bfdet_ray.llm.endpoints import connect
from bfdet_ray.llm.listening import DEFAULT_PORT, LOOPBACK
from bfdet_ray.runtime.capacity import Capacity
from bfdet_ray.runtime.hub import ModelFiles

JOB_PREFIX = "bfdet-llm-job-"
IDENTITY_SECONDS = 60


class ClusterEndpoint:
    """Requests travel through Ray, so they start from any node, under Ray's authentication, and need no open port."""

    def __init__(self, config: LlmConfig, files: ModelFiles, capacity: Capacity) -> None:
        self.config, self.capacity = config, capacity
        self.wanted = ServiceArguments(model=files.source, revision=files.revision, engine=config.engine)
        self.own_name = f"{JOB_PREFIX}{uuid.uuid4().hex[:8]}"

    def open(self) -> openai.OpenAI:
        name = self._running() or self._deploy()
        http_client = openai.DefaultHttpxClient(transport=_ThroughRay(_handle(name)), trust_env=False)
        return connect(self.config, f"http://{name}/v1", "", http_client)

    def close(self) -> None:
        # Serve itself stays: other jobs may have deployed to it meanwhile.
        if service.controller() and self.own_name in serve.status().applications:
            serve.delete(self.own_name)

    def _running(self) -> str | None:
        """Another job's service is never borrowed, because it ends with that job."""
        applications = serve.status().applications if service.controller() else {}
        for name, status in applications.items():
            if name == self.own_name:
                return name
            lasting = not name.startswith(JOB_PREFIX) and status.status not in ("DELETING", "DEPLOY_FAILED")
            if lasting and gateway.NAME in status.deployments and _identity(name) == self.wanted.identity:
                return name
        return None

    def _deploy(self) -> str:
        arguments = self.wanted.model_copy(update=service.placement(self.wanted.engine, self.capacity))
        if not service.controller():
            _start_serve()
        service.deploy(self.own_name, arguments, owner=ray.get_runtime_context().get_job_id())
        return self.own_name


def _start_serve() -> None:
    """Serve's address cannot be changed later, so a cluster that others can join gets the usual one."""
    if ray._private.worker._global_node.is_head() or not _is_free(DEFAULT_PORT):
        serve.start(proxy_location="Disabled")
    else:
        serve.start(proxy_location="HeadOnly", http_options={"host": LOOPBACK, "port": DEFAULT_PORT})


def _is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def _handle(name: str) -> DeploymentHandle:
    """A handle that is not shared, so that it can be shut down. Its threads must not outlive the cluster."""
    return DeploymentHandle(gateway.NAME, name)


def _identity(name: str) -> str | None:
    handle = _handle(name)
    try:
        return str(handle.identity.remote().result(timeout_s=IDENTITY_SECONDS))
    except (TimeoutError, RayError, RayServeException):
        return None
    finally:
        handle.shutdown()


class _ThroughRay(httpx2.BaseTransport):
    """Gives OpenAI's client its answers from a Serve handle, so that all endpoints share its retries and errors."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self.answer = handle.answer  # This starts the handle, which threads would race to do.

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        response = self.answer.remote(request.read())
        try:
            reply = response.result(timeout_s=request.extensions["timeout"]["read"])
        except TimeoutError as error:
            response.cancel()
            raise httpx2.ReadTimeout("no answer in time") from error
        except (RayError, RayServeException) as error:
            raise httpx2.ReadError(last_line(error)) from error
        return httpx2.Response(reply.status, headers=reply.headers, json=reply.body)

    def close(self) -> None:
        self.answer.shutdown()
