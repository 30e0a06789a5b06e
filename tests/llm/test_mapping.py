"""`ask_llm` against an endpoint that does not keep to the schema."""

import os
from unittest.mock import Mock

import pyarrow as pa
import pytest
import ray.data

from bfdet_ray import BFDetError, LlmConfig, ask_llm
from bfdet_ray.llm.listening import KEY_VARIABLE
from bfdet_ray.llm.mapping import _Answerer
from tests.fake_llm import completion, fake_llm

KEY = "not-a-real-key"


def test_each_prompt_is_asked_once_and_a_failure_names_its_cause(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    monkeypatch.setenv("AWS_REGION", "7")  # The store's settings must reach the worker, which began without them.
    rows = ray.data.from_items([{"text": text} for text in ("7", "7", '"seven"', "{text}", "region")])

    def question(row):
        return row["text"].replace("region", os.environ["AWS_REGION"])

    with fake_llm(lambda asked: completion((asked, "stop"))) as server:
        llm = LlmConfig(url=server.url, retries=0)
        answered = ask_llm(rows, question, {"type": "integer"}, llm=llm, cache=tmp_path)
        answers = {row["text"]: row["answer"] for row in answered.take_all()}
        assert answers == {"7": 7, "region": 7, '"seven"': None, "{text}": None} and answered.count() == 5
        assert len(server.requests) == 3 and f"Bearer {KEY}" in server.heads[0]
        with pytest.raises(BFDetError, match=r"failed: the prompt needs a column 'body', and there are only: text$"):
            ask_llm(rows, "{body}", {"type": "integer"}, llm=llm, cache=tmp_path)


def test_a_prompt_that_raises_is_named():
    answerer = _Answerer(Mock(), lambda row: next(iter(row["words"])), {}, "answer", {})
    with pytest.raises(BFDetError, match=r"the prompt raised StopIteration\(\)"):
        answerer(pa.table({"words": [[]]}))
