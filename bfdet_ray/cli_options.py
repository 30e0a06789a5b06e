"""The commands and options of `bfdet`."""

from __future__ import annotations

from argparse import ArgumentParser
from importlib.metadata import version

from bfdet_ray.defaults import DEFAULT_MIN_SCORE, DEFAULT_OUTPUTS, DEFAULT_ROOT, DETECTOR_KEY_VARIABLE
from bfdet_ray.llm import listening

CONFIGURED = {
    "run": "every stage that is missing or out of date",
    "check": "check the settings and the data, without loading a model",
    "base": "make the base detector ready",
    "label": "write labels/coco.json",
    "train": "train on the labels, and write model/",
    "evaluate": "score the model on data.val_annotations, and write metrics.json",
    "report": "write report.html",
    "ablate": "the paper's ablations on cached stages, scored on data.val_annotations",
}
MODEL = "a run folder, or its model/"
CLASSES = "names to look for, or a .txt file of them (default: those it was trained on)"
ADDRESS = "a running Ray cluster (default: RAY_ADDRESS)"


def parser() -> ArgumentParser:
    whole = ArgumentParser("bfdet", description="Teach a detector the objects that nobody labelled.")
    whole.add_argument("--version", action="version", version=version("bfdet-ray"))
    add = whole.add_subparsers(dest="command", required=True, metavar="COMMAND").add_parser
    demo = add("demo", help="label, train and report on sample photographs")
    demo.add_argument("--output", metavar="DIR", help="the run folder (default: runs/demo)")
    for name, purpose in CONFIGURED.items():
        stage = add(name, help=purpose, description=purpose, usage=f"bfdet {name} [CONFIG.yaml] [key=value ...]")
        stage.add_argument("settings", nargs="*", help="such as data.images=photos output=runs/mine")
        if name == "check":
            stage.add_argument("--cluster", action="store_true", help="also try the nodes, the storage and the LLM")
    _predict(add("predict", help="detect objects with a trained model"))
    _export(add("export", help="write the model as ONNX, or the labels as COCO or YOLO"))
    _fetch(add("fetch", help="download COCO or LVIS to where the configs look for it"))
    add_service = add("serve", help="serve a model over HTTP").add_subparsers(dest="service", required=True).add_parser
    _serve_detector(add_service("detector", help="a trained model: on a running cluster, or in the foreground"))
    _serve_llm(add_service("llm", help="an OpenAI-compatible endpoint: on a running cluster, or in the foreground"))
    return whole


def _predict(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=MODEL)
    command.add_argument("images", metavar="IMAGES", nargs="+", help="image files or folders, on a disk or on S3")
    command.add_argument("--classes", metavar='"a,b"', help=CLASSES)
    command.add_argument("--min-score", metavar="X", type=float, default=DEFAULT_MIN_SCORE, help="default: %(default)s")
    command.add_argument("--output", metavar="FILE.json", help="write the detections as a COCO dataset file")
    command.add_argument("--draw", metavar="DIR", help="write each photo with its boxes")
    command.add_argument("--address", help=f"for many photos, {ADDRESS}")


def _export(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=f"{MODEL}; for labels, a run folder or a COCO file")
    command.add_argument("--format", choices=DEFAULT_OUTPUTS, help="default: coco for a .json output, or else onnx")
    command.add_argument("--output", metavar="PATH", help=f"default: {' or '.join(DEFAULT_OUTPUTS.values())}")
    command.add_argument("--classes", metavar='"a,b"', help=f"for onnx: {CLASSES}")
    command.add_argument("--min-score", metavar="X", type=float, help=f"for onnx (default: {DEFAULT_MIN_SCORE})")
    command.add_argument("--images", metavar="DIR", help="for yolo: the photos (default: the run's)")


def _fetch(command: ArgumentParser) -> None:
    command.add_argument("dataset", choices=["coco", "lvis"])
    command.add_argument("--root", metavar="DIR", default=DEFAULT_ROOT, help="data.root (default: %(default)s)")
    command.add_argument("--mirror", metavar="URL", help="a folder of the same archives, instead of the official hosts")


def _serve_detector(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", nargs="?", help=MODEL)
    command.add_argument(
        "--replicas", metavar="N", type=int, help="copies of the model, each on a GPU if there are any"
    )
    _serve(command, DETECTOR_KEY_VARIABLE)


def _serve_llm(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", nargs="?", help="default: Qwen3 on vLLM, SmolLM2 on transformers")
    add("--engine", choices=["transformers", "vllm"], help="default: vllm, if there are GPUs and vLLM")
    add("--min-replicas", metavar="N", type=int, help="default: 1; with 0, an idle service holds no GPU")
    add("--max-replicas", metavar="N", type=int, help="default: one for each GPU, or each CPU node")
    _serve(command, listening.KEY_VARIABLE)


def _serve(command: ArgumentParser, key_variable: str) -> None:
    command.add_argument("--port", metavar="N", type=int, default=listening.DEFAULT_PORT, help="default: %(default)s")
    command.add_argument(
        "--host", default=listening.LOOPBACK, help=f"any but %(default)s needs a key in {key_variable}"
    )
    command.add_argument("--max-requests", metavar="N", type=int, help="that may run or wait; more are refused")
    command.add_argument("--address", help=ADDRESS)
    command.add_argument("--stop", action="store_true", help="end the service on that cluster")
