"""vLLM on a GPU, through Ray Serve LLM. It imports only in an environment that has `ray[llm]`."""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator
from typing import Any

from pydantic import ValidationError
from ray import serve
from ray.llm._internal.serve.constants import ENV_VARS_TO_PROPAGATE
from ray.llm._internal.serve.core.configs.openai_api_models import ChatCompletionRequest, ErrorResponse
from ray.llm._internal.serve.utils.server_utils import get_response_for_error
from ray.serve.llm import LLMConfig, build_llm_deployment
from ray.serve.llm.deployment import LLMServer

from bfdet_ray.errors import describe
from bfdet_ray.llm import api
from bfdet_ray.llm.arguments import ServiceArguments, on_hub
from bfdet_ray.llm.listening import listen_on_node_address_only

ENGINE_KWARGS = {
    "default_chat_template_kwargs": {"enable_thinking": False},
    # vLLM refuses to start unless one request of this length fits beside the weights. Qwen3's own is 40,960.
    "max_model_len": 8192,
    # vLLM would add the model's own sampling settings to a request's, such as Qwen3's top_k of 20.
    "generation_config": "vllm",
    "enable_prefix_caching": True,  # Worked examples are most of every prompt.
}


def bind(arguments: ServiceArguments) -> serve.Application:
    revision = {"revision": arguments.revision} if on_hub(arguments.model) else {}
    config = LLMConfig(
        model_loading_config={"model_id": arguments.model, "model_source": arguments.model},
        engine_kwargs=ENGINE_KWARGS | revision | arguments.engine_kwargs,
        placement_group_config={"bundle_per_worker": {"GPU": 1, **arguments.resources}},
        deployment_config=arguments.deployment_options,
        runtime_env={"env_vars": arguments.environment | {"VLLM_NO_USAGE_STATS": "1"}},
        log_engine_metrics=True,
    )
    return build_llm_deployment(config, deployment_cls=VllmReplica)


class VllmReplica(LLMServer):
    @classmethod
    def get_deployment_options(cls, llm_config: LLMConfig) -> dict[str, Any]:
        """Ray would copy a Hugging Face token into the runtime_env, and log that."""
        options = super().get_deployment_options(llm_config)
        for name in ENV_VARS_TO_PROPAGATE:
            options["ray_actor_options"]["runtime_env"]["env_vars"].pop(name, None)
        return options

    async def start(self) -> None:
        listen_on_node_address_only()
        await super().start()

    async def respond(self, body: bytes) -> AsyncIterator[api.Reply | str]:
        """One whole reply, or the events of a stream."""
        request_id = uuid.uuid4().hex  # vLLM tells requests apart by it, so no client may choose it.
        try:
            request = ChatCompletionRequest.model_validate_json(body)
            request.request_id = request_id
            async for output in await self.chat(request):
                for part in output if isinstance(output, list) else [output]:
                    yield _plain(part)
        except ValidationError as error:
            yield api.error(400, describe(error))
        except Exception as error:  # Ray knows which of vLLM's errors are the client's.
            yield _plain(get_response_for_error(error, request_id))


def _plain(part: Any) -> api.Reply | str:
    """vLLM's own types cannot be unpickled in the jobs' environment."""
    if isinstance(part, ErrorResponse):
        return api.error(part.error.code, part.error.message)
    return part if isinstance(part, str) else api.Reply(part.model_dump(mode="json"))
