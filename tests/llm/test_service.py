"""The real model on Ray Serve: through OpenAI's own client, and as jobs use it. The tests share one service."""

import json
import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import openai
import psutil
import pydantic
import pytest
import ray
import requests
from ray import serve

from bfdet_ray import LlmConfig, ask_llm, serve_llm, stop_llm
from bfdet_ray.llm import service
from bfdet_ray.llm.borrowing import ClusterEndpoint
from bfdet_ray.llm.client import NameClient
from bfdet_ray.llm.listening import KEY_VARIABLE
from bfdet_ray.llm.serving import NAME
from bfdet_ray.method.prompts import scene_chat
from bfdet_ray.runtime.hub import pin
from tests.fake_llm import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "not-a-real-key-but-a-long-one"
CLIENTS = 64


@pytest.fixture(scope="module")
def client(cluster):
    with (
        patch.dict(os.environ, {KEY_VARIABLE: KEY}),
        serve_llm(MODEL, port=free_port(), max_requests=CLIENTS) as url,
    ):
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=direct)
    assert stop_llm() and not stop_llm()


def create(client, question, **options):
    options = {"model": MODEL, "max_tokens": 8, **options}
    return client.chat.completions.create(messages=[{"role": "user", "content": question}], **options)


def ask(client, question, **options):
    return [choice.message.content for choice in create(client, question, **options).choices]


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def eventually(check):
    for _ in range(600):
        if found := check():
            return found
        time.sleep(0.2)
    pytest.fail("it never happened")


def replicas(application):
    details = service.controller().get_serve_details()["applications"][application]
    return [psutil.Process(each["pid"]) for each in details["deployments"]["TransformersReplica"]["replicas"]]


def metric(name):
    with requests.Session() as session:
        session.trust_env = False
        session.headers["Authorization"] = f"Bearer {os.environ['RAY_AUTH_TOKEN']}"
        page = session.get(f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics")
    page.raise_for_status()
    return [float(line.split()[-1]) for line in page.text.splitlines() if line.startswith(name + "{")]


def test_it_answers(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    assert "Paris" in ask(client, "What is the capital of France?", temperature=0)[0]
    parts = [{"type": "text", "text": "What is the capital of France?"}]
    assert ask(client, parts, temperature=0, stop=" France", seed=None, presence_penalty=0) == ["The capital of"]


def test_a_stream_spells_the_whole_answers(client):
    whole = create(client, "Name a boat.", seed=1, n=2)
    *chunks, last = create(client, "Name a boat.", seed=1, n=2, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content and len(own) > 3
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert last.usage == whole.usage


def test_the_client_parses_an_answer_into_its_own_class(client):
    class Sky(pydantic.BaseModel):
        colour: Literal["blue", "green"]

    question = [{"role": "user", "content": "What colour is the sky?"}]
    reply = client.chat.completions.parse(model=MODEL, messages=question, response_format=Sky)
    assert isinstance(reply.choices[0].message.parsed, Sky)


@pytest.mark.parametrize(
    ("options", "status", "code"),
    [
        ({"model": "other"}, 404, "model_not_found"),
        ({"n": 0}, 400, None),
        ({"response_format": fitting({"type": "colour"})}, 400, None),
        ({"question": "word " * 9000}, 400, "context_length_exceeded"),
        ({"question": "word " * 9000, "stream": True}, 400, "context_length_exceeded"),
        ({"question": "word " * 2**18}, 413, None),
        ({"extra_headers": {"Authorization": "Bearer another"}}, 401, "invalid_api_key"),
    ],
    ids=["model", "n", "schema", "prompt", "streamed prompt", "body", "key"],
)
def test_a_bad_request_gets_the_apis_error(client, options, status, code):
    with pytest.raises(openai.APIStatusError) as raised:
        create(client, **{"question": "Hello", **options})
    assert (raised.value.status_code, raised.value.type, raised.value.code) == (status, "invalid_request_error", code)


def test_64_clients_get_their_own_answers_and_one_more_is_refused_while_they_wait(client):
    def own_number(number):
        return ask(client, "Pick a number.", response_format=fitting({"const": number}))

    [replica] = replicas(NAME)
    with ThreadPoolExecutor(CLIENTS) as threads:
        replica.suspend()
        try:
            answers = threads.map(own_number, range(CLIENTS))
            eventually(lambda: CLIENTS in metric("ray_bfdet_llm_requests"))
            with pytest.raises(openai.RateLimitError) as refused:
                ask(client, "Hello")
        finally:
            replica.resume()
    assert [json.loads(text) for [text] in answers] == list(range(CLIENTS))  # JSON's 0 may be spelt -0.
    assert refused.value.code == "rate_limit_exceeded" and refused.value.response.headers["Retry-After"] == "5"


def test_a_job_borrows_the_service_and_a_killed_replica_changes_no_answer(client, cluster, tmp_path):
    config = LlmConfig(model=MODEL, max_tokens=24)
    chats = [scene_chat([name], 3) for name in ("cup", "bus", "dog", "bed")]

    def names(cache):
        with closing(ClusterEndpoint(config, pin(MODEL), cluster)) as endpoint:
            return NameClient(config, "model", 0, str(tmp_path / cache), lambda: endpoint).ask("ask", chats, 2, 3)

    undisturbed, [replica] = names("first"), replicas(NAME)
    assert any(undisturbed) and list(serve.status().applications) == [NAME]
    with ThreadPoolExecutor(1) as thread:
        idle, disturbed = replica.cpu_times().user, thread.submit(names, "second")
        eventually(lambda: replica.cpu_times().user > idle + 0.2)  # It is in the middle of the batch.
        replica.kill()
    assert disturbed.result() == undisturbed
    assert eventually(lambda: metric("ray_serve_actual_batch_size_sum"))


def test_a_prompt_and_a_schema_map_over_a_dataset(client, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/sort_tickets.py"))
    texts = ["I was charged twice. {text}", "word " * 9000, "It crashes.", "It crashes."]
    tickets = ray.data.from_items([{"id": number, "text": text} for number, text in enumerate(texts)])
    answered = ask_llm(tickets, example["PROMPT"], example["Ticket"], llm=LlmConfig(model=MODEL), cache=tmp_path)
    first, overlong, second, again = (row["answer"] for row in sorted(answered.take_all(), key=lambda row: row["id"]))
    assert example["Ticket"](**first) and overlong is None and second == again is not None
    assert len(list(tmp_path.iterdir())) == 2


def test_the_key_is_in_no_log_and_not_in_serves_records(client):
    logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    assert not [file for file in logs.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert KEY not in json.dumps(service.controller().get_serve_details(), default=str)


DOOMED_DRIVER = """
import sys
from bfdet_ray import ClusterConfig, LlmConfig, connect
from bfdet_ray.llm.borrowing import ClusterEndpoint
from bfdet_ray.runtime.hub import ModelFiles
from dataclasses import replace

with connect(ClusterConfig(address=sys.argv[1])) as capacity:
    ClusterEndpoint(LlmConfig(), ModelFiles("/a/model", "1"), replace(capacity, llm_gpus=1)).open()
"""


def test_a_killed_drivers_service_gives_up_its_claim_on_a_gpu(client):
    driver = subprocess.Popen([sys.executable, "-c", DOOMED_DRIVER, ray.get_runtime_context().gcs_address])
    try:
        eventually(lambda: len(serve.status().applications) == 2 or driver.poll())
        assert driver.poll() is None
    finally:
        driver.kill()
        driver.wait()
    eventually(lambda: list(serve.status().applications) == [NAME])
