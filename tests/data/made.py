"""Made-up photos and annotations, and the stages that need no cluster."""

import json
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path

from PIL import Image

from bfdet_ray import load_config
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages

EXPORTS = Path(__file__).parents[3] / "shared/data/exports"
EXPORT_NAMES = ("roboflow", "cvat", "voc2coco_style", "label_studio", "mediapipe_minimal")


def write(folder, files):
    """Text or bytes by path. None stands for a photo of 40x30."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = _blank((40, 30), Path(name).suffix.lower()) if content is None else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def coco(names, boxes=(), classes=None):
    """Photos are numbered from 0, and each box is (image, category, bbox)."""
    classes = classes or {1: "cat", 2: "dog"}
    return {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(names)],
        "categories": [{"id": number, "name": name} for number, name in classes.items()],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category, "bbox": box}
            for number, (image, category, box) in enumerate(boxes, 1)
        ],
    }


def photos_for(export, folder):
    """A blank photo for each image of an annotation file, where its tool would have put it."""
    images = json.loads(export.read_bytes())["images"]
    sizes = {each["file_name"]: (each.get("width", 1024), each.get("height", 768)) for each in images}
    write(folder, {name.replace("\\", "/"): _blank(size, Path(name).suffix.lower()) for name, size in sizes.items()})


def settings_in(folder, *settings):
    return load_config(None, [f"output={folder}/run", f"data.root={folder}", "data.images=images", *settings])


@contextmanager
def stages_in(folder, *settings):
    with Run(settings_in(folder, *settings)) as run:
        stages = Stages(run)
        stages.check()
        yield stages


def rows(index):
    return [row for shard in range(len(index.summary["shard_sizes"])) for row in index.rows(shard)]


@cache
def _blank(size, suffix):
    Image.new("L", size, 128).save(file := BytesIO(), Image.registered_extensions()[suffix])
    return file.getvalue()
