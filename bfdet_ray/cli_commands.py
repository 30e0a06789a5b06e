"""From parsed options to the package's functions, and from their results to what is printed."""

from __future__ import annotations

import os
import threading
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from pathlib import Path

import bfdet_ray
from bfdet_ray.config import absolute, load_config
from bfdet_ray.data.names import FILE_SUFFIXES
from bfdet_ray.defaults import DETECTOR_KEY_VARIABLE
from bfdet_ray.errors import BFDetError
from bfdet_ray.llm import listening
from bfdet_ray.reporting.summary import name_counts, summarise
from bfdet_ray.runtime import console
from bfdet_ray.runtime.cluster import SHORT_WAITS, is_shared

MOST_PRINTED = 50


def perform(options: Namespace, default_config: Path | None) -> str:
    """Run the command, and return its closing lines."""
    os.environ.update(SHORT_WAITS | os.environ)  # Before torch is imported: this process may run the models itself.
    if getattr(options, "classes", None):
        options.classes = _classes(options.classes)
    match options.command:
        case "predict":
            return _predict(options)
        case "serve":
            return _serve(options)
        case "export":
            given = _given(options, "output", "format", "classes", "min_score", "images")
            return f"wrote {bfdet_ray.export(options.model, **given)}"
        case "demo":
            return summarise(bfdet_ray.demo(*filter(None, [options.output])))
        case "fetch":
            return f"{options.dataset} is in {bfdet_ray.fetch(options.dataset, options.root, options.mirror)}"
        case _:
            return _configured(options, default_config)


def _configured(options: Namespace, default_config: Path | None) -> str:
    settings = list(options.settings)
    is_file = settings and ("=" not in settings[0] or settings[0].lower().endswith((".yaml", ".yml")))
    config = load_config(settings.pop(0) if is_file else default_config, settings)
    if options.command == "ablate":
        return f"the ablations are in {bfdet_ray.ablate(config)}"
    summary = summarise(getattr(bfdet_ray, options.command)(config))
    return "\n".join([summary, *bfdet_ray.check_cluster(config)]) if getattr(options, "cluster", False) else summary


def _classes(given: str) -> str | list[str]:
    """Only here is a name taken for a file: a client of the service must not make it open one."""
    files = [name for part in given.split(",") if (name := part.strip()).lower().endswith(FILE_SUFFIXES)]
    if files == [given.strip()] and files[0].lower().endswith(".txt"):
        from bfdet_ray.data.text import read_names

        return read_names(absolute(files[0]))
    if files:
        raise BFDetError(f"--classes has '{files[0]}', which looks like a file: give names, or one .txt file of them")
    return given


def _given(options: Namespace, *names: str) -> dict:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def _predict(options: Namespace) -> str:
    """Prints a line for each photo, or for the first few if there is an output, and returns the totals."""
    given = _given(options, "classes", "min_score", "output", "draw", "address")
    photos, totals = 0, Counter[str]()
    for photos, (name, detections) in enumerate(bfdet_ray.predict_each(options.model, options.images, **given), 1):
        totals.update(each.name for each in detections)
        if photos <= MOST_PRINTED or not options.output:
            found = ", ".join(f"{each.name} {each.score:.2f}" for each in detections)
            console.show(f"{name}: {found or 'nothing'}")
    return f"{photos} photo{'s' * (photos > 1)}: {name_counts(dict(totals.most_common())) or 'nothing'}"


def _serve(options: Namespace) -> str:
    llm, shared = options.service == "llm", is_shared(options.address)
    title, key_variable = ("LLM", listening.KEY_VARIABLE) if llm else ("detector", DETECTOR_KEY_VARIABLE)
    if options.stop:
        if not shared:
            raise BFDetError("--stop needs a running cluster: give --address or RAY_ADDRESS")
        stopped = getattr(bfdet_ray, f"stop_{options.service}")(options.address)
        return f"the {title} is stopped" if stopped else f"no {title} was being served"
    if not (llm or options.model):
        raise BFDetError("serve detector needs a MODEL: a run folder, or its model/")
    names = "host", "port", "engine", "replicas", "min_replicas", "max_replicas", "max_requests", "address"
    with getattr(bfdet_ray, f"serve_{options.service}")(options.model, **_given(options, *names)) as url:
        where = f"the {title} is at {url}" + ("" if llm else f"/detect, and described at {url}/docs")
        where += f", with the key in {key_variable}" if listening.api_key(key_variable) else ""
        if shared:
            return f"{where}; `bfdet serve {options.service} --stop` ends it"
        with suppress(KeyboardInterrupt):
            console.show(f"{where}; Ctrl-C ends it")
            threading.Event().wait()
    return f"the {title} is stopped"
