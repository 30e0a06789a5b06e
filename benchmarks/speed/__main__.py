import argparse
import math
import os
import signal
import sys
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks import speed
from benchmarks.speed.bench import Bench
from benchmarks.speed.rows.training import KINDS
from benchmarks.speed.table import markdown
from benchmarks.speed.tracing import ROOT
from bfdet_ray import LlmConfig

# `predicting` starts with work that is not timed, which brings torch, Ray and OWL into the page cache for the rest.
ROWS = "predicting", "owl", "rerunning", "adding", "commands", "evaluation", "checking", "llm", "strict", "training"
CONDA = ROOT / ".conda/bin/python"


def read_options() -> tuple[Bench, list[str]]:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=speed.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=path)
    parser.add_argument("output", type=path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--base", type=path, help="for `strict`: a frozen_clip model trained on the known classes")
    parser.add_argument("--minutes", type=float, default=math.inf, help="then it prints what it has; 0 only prints")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--whole", action="store_true", help="run the baselines' loops to the end, and project nothing")
    parser.add_argument("--llm", default=LlmConfig().model, help="the model for `llm`")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="the detectors for `training`")
    parser.add_argument(
        "--detectron-python",
        default=str(CONDA) if CONDA.exists() else sys.executable,
        help="trains the detectors on detectron2; the checkout's .conda if it has one",
    )
    options = vars(parser.parse_intermixed_args())
    rows, deadline = options.pop("rows") or ROWS, time.monotonic() + 60 * options.pop("minutes")
    bench = Bench(**options, deadline=deadline)
    if unknown := sorted(set(rows) - set(ROWS)):
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(ROWS)}")
    if not (bench.coco_mini / "val.json").exists():
        parser.error(f"{bench.shared} has no data/coco-mini/val.json")
    if "strict" in rows and not (bench.base and any(bench.base.glob("*.safetensors"))):
        parser.error("the row strict needs --base: the model folder that `bfdet base detector.kind=frozen_clip` makes")
    return bench, list(rows)


def machine() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = names[0].partition(": ")[2] if names else os.uname().machine
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "ray"))
    return f"On {len(os.sched_getaffinity(0))} cores of {processor}, with {libraries}."


def main() -> int:
    bench, rows = read_options()
    bench.output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the command in hand is ended too.
    lines = []
    for row in rows:
        with bench.attempt(row):
            for line in import_module(f"benchmarks.speed.rows.{row}").lines(bench):
                print(" | ".join(line.cells()), file=sys.stderr, flush=True)
                lines.append(line)
        page = f"{machine()}\n\n{markdown(lines, bench.failures)}\n"
        (bench.output / "speed.md").write_text(page)
    print(page)
    return int(bool(bench.failures))


if __name__ == "__main__":
    sys.exit(main())
