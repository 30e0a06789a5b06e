"""A prompt and a schema, mapped over any Ray Dataset."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pydantic import BaseModel

from bfdet_ray.config import ClusterConfig, LlmConfig, absolute
from bfdet_ray.errors import BFDetError, last_line, one_line
from bfdet_ray.llm.arguments import identity, pin_llm
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.access import check_places
from bfdet_ray.runtime.cluster import connect

if TYPE_CHECKING:
    from jsonschema.protocols import Validator
    from ray.data import Dataset

    from bfdet_ray.llm.asking import Asker

Prompt = str | Callable[[dict[str, Any]], str | list[dict[str, str]]]
MAX_TOKENS = 256
BATCH_ROWS = 1024


def ask_llm(
    dataset: Dataset,
    prompt: Prompt,
    schema: Mapping[str, Any] | type[BaseModel],
    *,
    cache: str | PathLike[str],
    llm: LlmConfig | None = None,
    column: str = "answer",
    seed: int = 0,
) -> Dataset:
    """`dataset` with the LLM's answer to each row in `column`: a value that fits `schema`, or None.

    `prompt` is a template, such as "Translate: {text}", or a function from a row to a question or a list of messages.
    Each distinct prompt is asked once, and its answer is kept in `cache`, a folder or `s3://...`.
    The result is computed at once, so that a service that was deployed for it can end.
    """
    from ray.data import ActorPoolStrategy
    from ray.exceptions import RayError

    from bfdet_ray.llm.asking import Asker
    from bfdet_ray.llm.borrowing import ClusterEndpoint
    from bfdet_ray.llm.endpoints import Endpoint, UrlEndpoint

    definition = schema.model_json_schema() if isinstance(schema, type) else dict(schema)
    _validator(definition)
    config = llm or LlmConfig()
    if "max_tokens" not in config.model_fields_set:  # The default is for short lists of names.
        config = config.model_copy(update={"max_tokens": MAX_TOKENS})
    folder = absolute(str(cache))
    check_places(written=[folder])
    files = None if config.url else pin_llm(config.model, config.engine)
    with connect(ClusterConfig()) as capacity:
        endpoint: Endpoint = ClusterEndpoint(config, files, capacity) if files else UrlEndpoint(config)
        asker = Asker(config, identity(config, files), seed, folder, lambda: endpoint)
        # One actor, which only waits: no prompt is then asked twice, and llm.concurrency bounds the whole.
        answered = dataset.map_batches(
            _Answerer,
            fn_constructor_args=(asker, prompt, definition, column, storage.worker_environment()),
            batch_size=BATCH_ROWS,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(size=1),
            num_cpus=0,
        )
        with closing(endpoint):
            try:
                return answered.materialize()
            except RayError as error:
                raise BFDetError(f"asking the LLM failed: {last_line(error)}") from error


class _Answerer:
    def __init__(
        self, asker: Asker, prompt: Prompt, schema: dict[str, Any], column: str, store: dict[str, str]
    ) -> None:
        from bfdet_ray.llm.asking import Form

        os.environ.update(store)
        self.asker, self.prompt, self.column = asker, prompt, column
        self.form = Form(partial(_fitting, _validator(schema)), schema=schema)

    def __call__(self, rows: pa.Table) -> pa.Table:
        if self.column in rows.column_names:
            raise BFDetError(f"the dataset already has a column {self.column}")
        replies = self.asker.replies(None, [self._chat(row) for row in rows.to_pylist()], self.form)
        answers = [json.loads(each[0]) if each else None for each in replies]
        try:
            return rows.append_column(self.column, pa.array(answers))
        except (pa.ArrowException, OverflowError) as error:
            raise BFDetError(f"the answers do not fit one column; narrow the schema: {one_line(error)}") from None

    def _chat(self, row: dict[str, Any]) -> list[dict[str, str]]:
        try:
            asked = self.prompt.format_map(row) if isinstance(self.prompt, str) else self.prompt(row)
        except KeyError as error:
            raise BFDetError(f"the prompt needs a column {error}, and there are only: {', '.join(row)}") from None
        except Exception as error:  # The user's own function may raise anything, and Ray Data would bury its name.
            raise BFDetError(f"the prompt raised {error!r}") from None
        return [{"role": "user", "content": asked}] if isinstance(asked, str) else asked


def _validator(schema: dict[str, Any]) -> Validator:
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise BFDetError(f"the schema is not valid: {error.message}") from None
    return Draft202012Validator(schema, registry=Registry())  # An empty registry fetches no `$ref` from the web.


def _fitting(validator: Validator, reply: str) -> str | None:
    """Not every endpoint keeps to the schema that it is sent."""
    try:
        return reply if validator.is_valid(json.loads(reply)) else None
    except ValueError:
        return None
