"""The `bfdet` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import bfdet_ray
from bfdet_ray.config import DEFAULT_MIN_SCORE, load_config
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.fetching import DEFAULT_ROOT
from bfdet_ray.llm.listening import DEFAULT_PORT, KEY_VARIABLE, LOOPBACK, api_key
from bfdet_ray.reporting.summary import name_counts, summarise

STAGES = {
    "run": "every stage that is missing or out of date",
    "check": "check the settings and the data, without loading a model",
    "base": "make the base detector ready",
    "label": "write labels/coco.json",
    "train": "train on the labels, and write model/",
    "evaluate": "score the model on data.val_annotations, and write metrics.json",
    "report": "write report.html",
}
MOST_PRINTED = 50


def main(arguments: Sequence[str] | None = None, default_config: Path | None = None) -> int:
    """`default_config` is for a job: the settings file to use when the arguments name none."""
    options = _parser().parse_args(arguments)
    # `kill` and job schedulers end a run as Ctrl-C does, so that its cluster is stopped.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(_perform(options, default_config))
    except (BFDetError, OSError) as error:
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
        print(f"bfdet: {one_line(error)}{notes}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bfdet: interrupted; the same command goes on from the last finished stage", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _perform(options: argparse.Namespace, default_config: Path | None) -> str:
    if options.command == "predict":
        return _predict(options)
    if options.command == "serve":
        return _serve_llm(options)
    if options.command == "demo":
        return summarise(bfdet_ray.demo(*filter(None, [options.output])))
    if options.command == "fetch":
        return f"{options.dataset} is in {bfdet_ray.fetch(options.dataset, options.root, options.mirror)}"
    settings = list(options.settings)
    is_file = settings and ("=" not in settings[0] or settings[0].lower().endswith((".yaml", ".yml")))
    config = load_config(settings.pop(0) if is_file else default_config, settings)
    summary = summarise(getattr(bfdet_ray, options.command)(config))
    return "\n".join([summary, *bfdet_ray.check_cluster(config)]) if getattr(options, "cluster", False) else summary


def _predict(options: argparse.Namespace) -> str:
    found = bfdet_ray.predict(
        options.model, options.images, options.classes, options.min_score, options.output, options.draw
    )
    if options.output and len(found) > MOST_PRINTED:
        totals = Counter(each.name for detections in found.values() for each in detections)
        return f"{len(found)} photos: {name_counts(dict(totals.most_common())) or 'nothing'}"
    return "\n".join(
        f"{name}: " + (", ".join(f"{each.name} {each.score:.2f}" for each in detections) or "nothing")
        for name, detections in found.items()
    )


def _serve_llm(options: argparse.Namespace) -> str:
    shared = (options.address or os.environ.get("RAY_ADDRESS", "local")) != "local"
    if options.stop:
        if not shared:
            raise BFDetError("--stop needs a running cluster: give --address or RAY_ADDRESS")
        return "the LLM is stopped" if bfdet_ray.stop_llm(options.address) else "no LLM was being served"
    names = "host", "port", "engine", "min_replicas", "max_replicas", "max_requests", "address"
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    with bfdet_ray.serve_llm(options.model, **given) as url:
        serving = f"the LLM is at {url}" + (f", with the key in {KEY_VARIABLE}" if api_key() else "")
        if shared:
            return f"{serving}; `bfdet serve llm --stop` ends it"
        with suppress(KeyboardInterrupt):
            print(f"{serving}; Ctrl-C ends it", flush=True)
            threading.Event().wait()
    return "the LLM is stopped"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bfdet", description="Teach a detector the objects that nobody labelled.")
    parser.add_argument("--version", action="version", version=version("bfdet-ray"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="label, train and report on sample photographs")
    demo.add_argument("--output", metavar="DIR", help="the run folder (default: runs/demo)")
    for name, purpose in STAGES.items():
        stage = commands.add_parser(
            name, help=purpose, description=purpose, usage=f"bfdet {name} [CONFIG.yaml] [key=value ...]"
        )
        stage.add_argument("settings", nargs="*", help="such as data.images=photos output=runs/mine")
        if name == "check":
            stage.add_argument("--cluster", action="store_true", help="also try the nodes, the storage and the LLM")
    predict = commands.add_parser("predict", help="detect objects with a trained model")
    predict.add_argument("model", metavar="MODEL", help="a run folder, or its model/")
    predict.add_argument("images", metavar="IMAGES", nargs="+", help="image files or folders")
    predict.add_argument("--classes", metavar='"a,b"', help="names to look for (default: those it was trained on)")
    predict.add_argument("--min-score", metavar="X", type=float, default=DEFAULT_MIN_SCORE, help="default: %(default)s")
    predict.add_argument("--output", metavar="FILE.json", help="write the detections as a COCO dataset file")
    predict.add_argument("--draw", metavar="DIR", help="write each photo with its boxes")
    fetch = commands.add_parser("fetch", help="download COCO or LVIS to where the configs look for it")
    fetch.add_argument("dataset", choices=["coco", "lvis"])
    fetch.add_argument("--root", metavar="DIR", default=DEFAULT_ROOT, help="data.root (default: %(default)s)")
    fetch.add_argument("--mirror", metavar="URL", help="a folder of the same archives, instead of the official hosts")
    services = commands.add_parser("serve", help="serve a model over HTTP").add_subparsers(
        dest="service", required=True
    )
    llm = services.add_parser("llm", help="an OpenAI-compatible endpoint: on a running cluster, or in the foreground")
    llm.add_argument("model", metavar="MODEL", nargs="?", help="default: Qwen3 on vLLM, SmolLM2 on transformers")
    llm.add_argument("--port", metavar="N", type=int, default=DEFAULT_PORT, help="default: %(default)s")
    llm.add_argument("--host", default=LOOPBACK, help=f"any but %(default)s needs a key in {KEY_VARIABLE}")
    llm.add_argument("--engine", choices=["transformers", "vllm"], help="default: vllm, if there are GPUs and vLLM")
    llm.add_argument("--min-replicas", metavar="N", type=int, help="default: 1; with 0, an idle service holds no GPU")
    llm.add_argument("--max-replicas", metavar="N", type=int, help="default: one for each GPU, or each CPU node")
    llm.add_argument("--max-requests", metavar="N", type=int, help="that may run or wait; more are refused")
    llm.add_argument("--address", help="a running Ray cluster (default: RAY_ADDRESS)")
    llm.add_argument("--stop", action="store_true", help="end the service on that cluster")
    return parser
