"""The labelling baselines as whole scripts. Each imports only what it would by itself."""

import json
from pathlib import Path

from benchmarks.speed.spans import timed


def owl_loop(folder: str, listed: str, names: list[str], output: str) -> None:
    from benchmarks import plain_loop

    _write(lambda images: plain_loop.label(Path(folder), images, names), listed, output)


def crop_loop(folder: str, listed: str, names: list[str], output: str, base: str, precision: str) -> None:
    from benchmarks import crop_loop
    from bfdet_ray.config.labelling import CLIP_VIT
    from bfdet_ray.detectors import load_detector
    from bfdet_ray.runtime.hub import pin
    from bfdet_ray.runtime.model_folder import open_model_folder

    proposer = load_detector("frozen_clip", open_model_folder(base)[0].folder, precision)
    clip = pin(CLIP_VIT).folder
    _write(lambda images: crop_loop.label(Path(folder), images, names, proposer, clip, precision), listed, output)


def _write(label, listed: str, output: str) -> None:
    given = json.loads(Path(listed).read_bytes())
    images = [image | {"boxes": []} for image in given["images"]]
    for each in given["annotations"]:
        images[each["image_id"] - 1]["boxes"] += [each["bbox"]] * (not each["iscrowd"])
    Path(output).write_text(json.dumps(label(timed(images)) | {"images": images}))
