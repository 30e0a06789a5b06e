import json
import socket
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest

from bfdet_ray.config import LlmConfig
from bfdet_ray.errors import BFDetError
from bfdet_ray.llm.api import ChatRequest
from bfdet_ray.llm.asking import check_url
from bfdet_ray.llm.client import NameClient
from bfdet_ray.llm.endpoints import UrlEndpoint
from bfdet_ray.llm.listening import KEY_VARIABLE
from tests.fake_llm import completion, fake_llm, free_port

KEY = "not-a-real-key"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with fake_llm(lambda place: completion((f"{place} door, pan, lid", "stop"), ("Pan, fork", "stop"))) as server:
        yield server


@pytest.fixture
def client(server, tmp_path):
    return at(server.url, tmp_path)


def at(url, cache, **settings):
    config = LlmConfig(**{"url": url, "concurrency": 4, "retries": 0, **settings})
    return NameClient(config, "model 1", 0, str(cache), lambda: UrlEndpoint(config))


def ask(client, *places, samples=2, most=2):
    chats = [[{"role": "user", "content": place}] for place in places]
    return [list(counts) for counts in client.ask("ask", chats, samples, most)]


def test_a_name_is_counted_once_for_each_answer_that_gives_it(client):
    assert client.ask("ask", [[{"role": "user", "content": "barn"}]], 2, 2) == [{"barn door": 1, "pan": 2, "fork": 1}]


def test_each_distinct_prompt_is_asked_once_in_a_form_that_our_service_takes(client, server):
    barn, shed = ["barn door", "pan", "fork"], ["shed door", "pan", "fork"]
    assert ask(client, "barn", "shed", "barn") == [barn, shed, barn]
    assert ask(client, "shed", "hall")[0] == shed
    requests = [ChatRequest(**request) for request in server.requests]
    assert sorted(request.messages[0].content for request in requests) == ["barn", "hall", "shed"]
    assert {(request.n, request.temperature, request.max_tokens) for request in requests} == {
        (2, client.config.temperature, client.config.max_tokens)
    }


def test_kept_answers_need_no_endpoint(client):
    first = ask(client, "barn")
    offline = replace(client, endpoint=Mock(side_effect=AssertionError))
    assert ask(offline, "barn") == first
    assert ask(offline, "barn", most=3) == [["barn door", "pan", "lid", "fork"]]
    assert ask(offline) == []


def test_a_changed_model_or_setting_asks_again(client, server):
    ask(client, "barn")
    ask(client, "barn", samples=3)
    ask(replace(client, identity="model 2"), "barn")
    for change in ({"temperature": 0.1}, {"max_tokens": 9}):
        ask(replace(client, config=client.config.model_copy(update=change)), "barn")
    assert len(server.requests) == 5


def test_a_prompts_seed_follows_the_runs_seed_and_not_its_company(client, server):
    ask(client, "barn")
    ask(replace(client, seed=1), "barn")
    ask(replace(client, cache=f"{client.cache}/other"), "shed", "barn")
    first, reseeded, again = (sent["seed"] for sent in server.requests if sent["messages"][0]["content"] == "barn")
    assert first == again != reseeded


def test_cut_off_and_empty_answers_are_dropped(client, server):
    server.answer = lambda _: completion(("pan, refrig", "length"), (None, "stop"), ("fork", "stop"))
    assert ask(client, "barn", samples=3) == [["fork"]]


def test_a_prompt_with_no_usable_answer_is_not_kept(client, server):
    server.answer = lambda _: completion(("pan, refrig", "length"))
    assert ask(client, "barn") == [[]]
    server.answer = lambda _: completion(("pan", "stop"))
    assert ask(client, "barn") == [["pan"]]


def test_answers_from_before_a_failure_are_kept(client, server):
    server.answer = lambda place: (400, "{}") if place == "shed" else completion(("pan", "stop"), ("pan", "stop"))
    with pytest.raises(BFDetError):
        ask(client, "barn", "shed")
    assert ask(client, "barn") == [["pan"]]
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("status", "body", "problem"),
    [
        (401, json.dumps({"error": {"message": f"wrong key {KEY}"}}), r"401.*wrong key \[key\]"),
        (404, json.dumps({"error": {"message": "no such model\n" * 500}}), "404.*no such model"),
        (200, "<html>Sign in</html>", "did not answer with a chat completion"),
        (200, '{"choices": []}', "did not answer with a chat completion"),
        (200, '{"choices": [{"text": "pan", "finish_reason": "stop"}]}', "did not answer with a chat completion"),
        (200, '{"choices": [', "did not answer with a chat completion"),
    ],
    ids=["key", "long", "web page", "no choices", "not a chat", "broken JSON"],
)
def test_a_failure_is_one_short_line_without_the_key(client, server, status, body, problem):
    server.answer = lambda _: (status, body)
    with pytest.raises(BFDetError, match=rf"^.*{server.url}.*{problem}.*\Z") as caught:
        ask(client, "barn")
    assert KEY not in str(caught.value) and len(str(caught.value)) < 400


def test_an_endpoint_that_is_down_is_named(client):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        with pytest.raises(BFDetError, match=f"{url}.*Connection error"):
            ask(at(url, client.cache), "barn")


def test_the_key_goes_to_the_users_endpoint_and_nowhere_else(client, server, tmp_path, monkeypatch, capsys):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "meant-for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer meant-for-openai\nX-Team: meant-for-openai")
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\r\n")
    ask(client, "barn")
    [head] = server.heads
    assert f"Bearer {KEY}\n" in head and "meant-for-openai" not in head
    assert KEY not in str(capsys.readouterr()) + "".join(file.read_text() for file in tmp_path.iterdir())


def test_a_refused_request_waits_as_long_as_it_is_told(server, tmp_path, monkeypatch):
    replies = iter([(429, "{}", ("Retry-After", "37")), (503, "{}"), completion(("pan", "stop"))])
    server.answer, waits = lambda _: next(replies), []
    monkeypatch.setattr("time.sleep", waits.append)
    assert ask(at(server.url, tmp_path, retries=2), "barn", samples=1) == [["pan"]]
    assert any(36 < wait <= 37 for wait in waits) and len(server.requests) == 3


def test_an_endpoint_that_never_answers_times_out(server, tmp_path):
    released = threading.Event()
    server.answer = lambda _: released.wait() and (500, "{}")
    try:
        with pytest.raises(BFDetError, match="timed out"):
            ask(at(server.url, tmp_path, timeout=0.2), "barn")
    finally:
        released.set()


def test_as_many_requests_are_in_flight_as_the_concurrency_and_no_more(client, server):
    four, flying, counts = threading.Barrier(4, timeout=60), set(), []

    def answer(place):
        flying.add(place)
        four.wait()
        counts.append(len(flying))
        flying.remove(place)
        return completion(("pan", "stop"))

    server.answer = answer
    ask(client, *"abcdefghijkl", samples=1)
    assert max(counts) == 4


def test_qwen3_runs_on_vllm_and_is_asked_not_to_think(server, tmp_path):
    assert (LlmConfig(model="Qwen/Qwen3-8B").engine, LlmConfig().engine) == ("vllm", "transformers")
    ask(at(server.url, tmp_path, model="Qwen/Qwen3-8B"), "barn")
    assert server.requests[0]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_prompts_seed_is_the_one_that_the_published_figures_used(client, server):
    ask(client, "barn")
    assert server.requests[0]["seed"] == 2103777108


@pytest.mark.parametrize("status", [200, 429, 503])
def test_a_trial_asks_for_one_token_and_passes_an_endpoint_that_is_busy(server, status):
    server.answer = lambda _: (status, completion(("Hi", "length"))[1], ("Retry-After", "0.01"))
    check_url(LlmConfig(url=server.url))
    assert ChatRequest(**server.requests[0]).max_tokens == 1


def test_a_trial_passes_an_endpoint_that_is_still_starting():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        check_url(LlmConfig(url=f"http://127.0.0.1:{silent.getsockname()[1]}/v1", timeout=0.05))
        assert silent.accept()[0].recv(25) == b"POST /v1/chat/completions"


@pytest.mark.parametrize(("status", "named"), [(401, r"401.*not \[key\]"), (404, "404"), (200, "chat completion")])
def test_a_trial_refuses_a_wrong_key_model_or_page(server, status, named):
    server.answer = lambda _: (status, json.dumps({"error": {"message": f"not {KEY}"}}))
    with pytest.raises(BFDetError, match=named):
        check_url(LlmConfig(url=server.url))


def test_a_trial_refuses_an_address_where_nothing_listens(server):
    with pytest.raises(BFDetError, match="refused"):
        check_url(LlmConfig(url=f"http://127.0.0.1:{free_port()}/v1"))


@pytest.mark.parametrize("key", ["\ufeffsecret", "sec\nret"])
def test_a_key_that_no_header_can_hold_is_refused_without_being_shown(server, monkeypatch, key):
    monkeypatch.setenv(KEY_VARIABLE, key)
    with pytest.raises(BFDetError, match=f"^{KEY_VARIABLE} holds a character .* BOM$"):
        check_url(LlmConfig(url=server.url))


def refusal(message, status=400, **fields):
    return status, json.dumps({"error": {"message": message, "type": "invalid_request_error", **fields}})


def test_a_model_that_refuses_options_is_asked_without_them_for_each_sample(server, tmp_path, capsys):
    def answer(_):
        sent = server.requests[-1]
        if name := next((name for name in ("max_tokens", "n", "temperature", "top_p") if name in sent), None):
            return refusal(f"Unsupported parameter: '{name}'", param=name, code="unsupported_parameter")
        return completion((["pan", "lid", "fork"][sent["seed"] % 3], "stop"))

    server.answer, client = answer, at(server.url, tmp_path, model="reasoner", concurrency=1)
    check_url(client.config)
    server.requests.clear()
    assert [sorted(names) for names in ask(client, "barn", "shed", samples=3)] == [["fork", "lid", "pan"]] * 2
    assert len(server.requests) == 4 + 6 and server.requests[-1]["max_completion_tokens"] == client.config.max_tokens
    assert capsys.readouterr().err.count("reasoner refuses the option temperature") == 1


def test_an_endpoint_that_ignores_n_is_asked_once_for_each_sample(client, server):
    server.answer = lambda _: completion(("pan", "stop"))
    assert client.ask("ask", [[{"role": "user", "content": "barn"}]], 3, 2) == [{"pan": 3}]
    assert len({request["seed"] for request in server.requests}) == 3


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "messages"])
def test_a_refusal_that_no_other_option_mends_is_a_failure(client, server, name):
    server.answer = lambda _: refusal("too large", param=name)
    with pytest.raises(BFDetError, match="too large"):
        ask(client, "barn")
    assert len(server.requests) <= 2


@pytest.mark.parametrize(
    "reply",
    [
        refusal("Input tokens exceed the configured limit", param="messages", code="context_length_exceeded"),
        refusal("This model's maximum context length is 8192 tokens", param="input_tokens", code=400),
        refusal("The prompt plus the output tokens is longer than the maximum model length of 8192", code=400),
        refusal("Could not finish the message because max_tokens or model output limit was reached"),
    ],
    ids=["OpenAI", "vLLM", "vLLM at the limit", "only thoughts"],
)
def test_a_prompt_that_leaves_no_room_for_an_answer_has_none(client, server, reply):
    server.answer = lambda _: reply
    assert ask(client, "barn") == [[]] and len(server.requests) == 1
    check_url(client.config)


def test_a_trial_refuses_an_account_without_credit(server):
    server.answer = lambda _: (*refusal("Check your plan", 429, type="insufficient_quota"), ("Retry-After", "0.01"))
    with pytest.raises(BFDetError, match="Check your plan"):
        check_url(LlmConfig(url=server.url))
