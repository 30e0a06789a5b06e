import argparse
import os
import sys
import traceback
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks import speed
from benchmarks.speed.bench import Bench
from benchmarks.speed.rows.training import KINDS
from benchmarks.speed.table import markdown
from bfdet_ray import LlmConfig

ROWS = "owl", "strict", "llm", "training", "predicting", "evaluation", "checking", "rerunning", "commands", "adding"


def read_options() -> tuple[Bench, list[str]]:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=speed.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=path)
    parser.add_argument("output", type=path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--base", type=path, help="for `strict`: a frozen_clip model trained on the known classes")
    parser.add_argument("--project", action="store_true", help="time slow baseline loops on fewer items")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument(
        "--baseline-precision", choices=("float32", "mixed"), default="float32", help="for `strict` and `training`"
    )
    parser.add_argument("--llm", default=LlmConfig().model, help="the model for `llm`")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="the detectors for `training`")
    options = vars(parser.parse_intermixed_args())
    rows, bench = options.pop("rows") or ROWS, Bench(**options)
    if unknown := sorted(set(rows) - set(ROWS)):
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(ROWS)}")
    if not (bench.coco_mini / "val.json").exists():
        parser.error(f"{bench.shared} has no data/coco-mini/val.json")
    if "strict" in rows and not (bench.base and bench.base.is_dir()):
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
    lines, failed = [], []
    for row in rows:
        try:
            for line in import_module(f"benchmarks.speed.rows.{row}").lines(bench):
                print(" | ".join(line.cells()), file=sys.stderr, flush=True)
                lines.append(line)
        except Exception:  # The other rows are still worth their time.
            traceback.print_exc()
            failed.append(row)
    page = f"{machine()}\n\n{markdown(lines)}\n" + f"\nThese rows failed: {', '.join(failed)}.\n" * bool(failed)
    (bench.output / "speed.md").write_text(page)
    print(page)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
