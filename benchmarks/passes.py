"""Seconds for each photo in the labeller's one pass, at each preset, beside the loop that a user would write.

    python -m benchmarks.passes IMAGES [FROZEN_CLIP_MODEL] [--photos N]

Without a model it times OWL. With one, the loop gives CLIP ViT-B/32 two crops of each of its 100 proposals. Loading is
timed on neither side, and the times are the process's CPU time, so run it on one thread if the machine is shared.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from torchvision.transforms.v2.functional import pil_to_tensor

from benchmarks import plain_loop
from bfdet_ray import load_config
from bfdet_ray.config.labelling import PRESETS
from bfdet_ray.data.images import load_photo
from bfdet_ray.data.names import EVERYDAY_NAMES
from bfdet_ray.detectors import load_detector
from bfdet_ray.labelling.models import Models
from bfdet_ray.labelling.regions import RegionWorker
from bfdet_ray.method.regions import expand
from bfdet_ray.runtime.hub import pin
from bfdet_ray.vlm.clip import Clip


def each_photo(work, files: list[Path]) -> float:
    """The difference between a run on all and a run on one, which leaves any loading out."""
    seconds = []
    for part in (files[:1], files[:1], files):
        start = time.process_time()
        work(part)
        seconds.append(time.process_time() - start)
    return (seconds[2] - seconds[1]) / (len(files) - 1)


def crop_loop(model: str, clip_folder: str, precision: str):
    detector, clip = load_detector("frozen_clip", model, precision), Clip(clip_folder, precision)

    def work(files):
        for photo in map(load_photo, map(str, files)):
            [found] = detector.propose(detector.features([detector.preprocess(photo.image)]), [photo.size], 100)
            pixels = pil_to_tensor(photo.image)
            clip.embed_crops([clip.crop(pixels, box) for size in (1, 1.5) for box in expand(found.boxes, size)])

    return work


def ours(model: str | None, preset: str, folder: str):
    strict = ["detector.kind=frozen_clip", f"detector.weights={model}", "data.annotations=unread"] if model else []
    config = load_config(None, ["data.images=unread", "label.vocabulary=cat", f"label.preset={preset}", *strict])
    clips = [pin(source) if model else None for source in (config.vlm.model, config.vlm.dense)]
    worker = RegionWorker(config, list(EVERYDAY_NAMES), Models(pin(config.detector.weights), *clips), None, folder)
    return lambda files: worker(0, [{"image_id": 0, "boxes": []}] * len(files), [load_photo(str(f)) for f in files])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--photos", type=int, default=16)
    options = parser.parse_args()
    files, seconds = sorted(options.images.iterdir())[: options.photos], {}
    if options.model:
        for precision in ("float32", "mixed"):
            loop = crop_loop(options.model, pin("timm/vit_base_patch32_clip_224.openai").folder, precision)
            seconds[f"crop loop, {precision}"] = each_photo(loop, files[:2])
    else:
        records = [{"id": 0, "file_name": file.name} for file in files]
        seconds["plain loop"] = each_photo(
            lambda part: plain_loop.label(options.images, records[: len(part)], EVERYDAY_NAMES), files
        )
    with tempfile.TemporaryDirectory() as folder:
        seconds |= {preset: each_photo(ours(options.model, preset, folder), files) for preset in PRESETS}
    for name, each in seconds.items():
        print(f"{name}: {each:.2f} s, {next(iter(seconds.values())) / each:.1f}x")


if __name__ == "__main__":
    main()
