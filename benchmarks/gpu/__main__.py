import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks import gpu
from benchmarks.gpu import made
from benchmarks.gpu.rows import Rows
from benchmarks.gpu.timing import Timer
from bfdet_ray.runtime.devices import has_bfloat16

ROWS = {
    "regions": ("Region embedding", "CLIP on 200 crops a photo, bfloat16"),
    "labelling": ("OWL labelling", "transformers loop, float32"),
    "training": ("OWL training step, backbone included", "the same step in float32"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=gpu.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--peak-tflops", type=float, help="the card's dense bfloat16 rate, from its data sheet")
    parser.add_argument("--batch", type=int, help="photos at once: 32, or 2 on a CPU; training takes half as many")
    parser.add_argument("--batches", type=int, help="timed batches: 50, or 2 on a CPU")
    options = parser.parse_intermixed_args()
    if unknown := sorted(set(options.rows) - set(ROWS)):
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(ROWS)}")
    if small := options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The product takes a GPU if it sees one.
    elif not (torch.cuda.is_available() and has_bfloat16(torch.device("cuda"))):
        parser.error("there is no GPU with bfloat16; --device cpu tries the script on small models")
    batch, batches = options.batch or (2 if small else 32), options.batches or (2 if small else 50)
    decoders = len(os.sched_getaffinity(0))
    torch.set_num_threads(1)  # As in the product's GPU workers. The decoders are the threads.
    torch.manual_seed(0)
    device = "a CPU, with shrunk models" if small else torch.cuda.get_device_name()
    print(f"On {device}; {decoders} decoding threads, torch {torch.__version__}.\n")
    print("| What | Images/s | Baseline | Its images/s | Ratio | TFLOP/s | Share of peak |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        timer = Timer(made.write_photos(Path(folder)), batches, batches, decoders)
        rows = Rows(Path(folder), timer, batch, max(1, batch // 2), small)
        for name in options.rows or ROWS:
            (what, baseline), (ours, theirs) = ROWS[name], getattr(rows, name)()
            tflops = ours.images * ours.operations / 1e12
            share = f"{tflops / options.peak_tflops:.1%}" if options.peak_tflops else ""
            figures = f"{theirs:.1f} | {ours.images / theirs:.1f}x | {tflops:.3g} | {share}"
            print(f"| {what} | {ours.images:.1f} | {baseline} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
