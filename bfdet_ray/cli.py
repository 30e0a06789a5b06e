"""The `bfdet` command."""

from __future__ import annotations

import signal
import threading
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import bfdet_ray
from bfdet_ray.cli_options import CONFIGURED, parser
from bfdet_ray.config import absolute, load_config
from bfdet_ray.data.names import FILE_SUFFIXES
from bfdet_ray.data.text import read_names
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.llm import listening
from bfdet_ray.reporting.summary import name_counts, summarise
from bfdet_ray.runtime import console
from bfdet_ray.shipping import serving
from bfdet_ray.shipping.clusters import is_shared

MOST_PRINTED = 50


def main(arguments: Sequence[str] | None = None, default_config: Path | None = None) -> int:
    """`default_config` is for a job: the settings file to use when the arguments name none."""
    options = parser().parse_args(arguments)
    # `kill` and job schedulers end a run as Ctrl-C does, so that its cluster is stopped.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        console.show(*_perform(options, default_config).split("\n"))
    except (BFDetError, OSError) as error:
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
        console.say(f"bfdet: {one_line(error)}{notes}")
        return 1
    except KeyboardInterrupt:
        resumes = options.command in (*CONFIGURED, "demo")
        console.say("bfdet: interrupted" + "; the same command goes on from the last finished stage" * resumes)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _perform(options: Namespace, default_config: Path | None) -> str:
    if getattr(options, "classes", None):
        options.classes = _classes(options.classes)
    if options.command == "predict":
        return _predict(options)
    if options.command == "serve":
        return _serve(options)
    if options.command == "export":
        given = _given(options, "output", "format", "classes", "min_score", "images")
        return f"wrote {bfdet_ray.export(options.model, **given)}"
    if options.command == "demo":
        return summarise(bfdet_ray.demo(*filter(None, [options.output])))
    if options.command == "fetch":
        return f"{options.dataset} is in {bfdet_ray.fetch(options.dataset, options.root, options.mirror)}"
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
    title, keys = ("LLM", listening) if llm else ("detector", serving)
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
        where += f", with the key in {keys.KEY_VARIABLE}" if keys.api_key() else ""
        if shared:
            return f"{where}; `bfdet serve {options.service} --stop` ends it"
        with suppress(KeyboardInterrupt):
            console.show(f"{where}; Ctrl-C ends it")
            threading.Event().wait()
    return f"the {title} is stopped"
