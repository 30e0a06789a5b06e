"""The real model on Ray Serve, through OpenAI's own client."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from bfdet_ray.config import LlmConfig
from bfdet_ray.llm.service import application, deployed
from bfdet_ray.runtime.hub import pin

MODEL = LlmConfig().model


@pytest.fixture(scope="module")
def client(cluster):
    with deployed(LlmConfig(), pin(MODEL), cluster) as url:
        yield openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))


def ask(client, question, **options):
    options = {"model": MODEL, "max_tokens": 12, **options}
    reply = client.chat.completions.create(messages=[{"role": "user", "content": question}], **options)
    return [choice.message.content for choice in reply.choices]


def test_it_answers(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    assert "Paris" in ask(client, "What is the capital of France?", temperature=0)[0]


def test_a_seeded_answer_is_the_same_alone_and_in_a_batch(client):
    questions = ["Name a fruit.", "Invent a name for a boat that sails at night.", "Say something.", "Name a tool."]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda question: ask(client, question, seed=1, n=2, top_p=0.9), questions))
    assert ask(client, questions[1], seed=1, n=2, top_p=0.9) == together[1]
    assert ask(client, questions[1], seed=2, n=2, top_p=0.9) != together[1]


@pytest.mark.parametrize(
    ("options", "status"), [({"model": "other"}, 404), ({"n": 0}, 400), ({"max_tokens": 10**6}, 400)]
)
def test_a_bad_request_gets_the_apis_error(client, options, status):
    with pytest.raises(openai.APIStatusError) as raised:
        ask(client, "Hello", **options)
    assert (raised.value.status_code, raised.value.type) == (status, "invalid_request_error")


def test_the_serve_file_is_valid():
    text = (Path(__file__).parents[2] / "cluster/serve_llm.yaml").read_text()
    [app] = ServeDeploySchema(**yaml.safe_load(text)).applications
    assert app.import_path == f"{application.__module__}:{application.__name__}"
    assert application(app.args)._bound_deployment.name == app.deployments[0].name
