import json
import shutil
from importlib.resources import files
from importlib.util import find_spec

import pytest

from bfdet_ray.config import ClusterConfig
from bfdet_ray.runtime.cluster import connect
from tests.tiny import tiny_clip, tiny_owl

# These need the conda environment's detectron2 and SeaweedFS. `make test` says when it has none.
collect_ignore = [] if find_spec("detectron2") else ["detectron", "faults"]


@pytest.fixture(scope="session")
def cluster():
    """Started once, because that takes longer than most tests."""
    with connect(ClusterConfig(), min_cpus=2) as capacity:
        yield capacity


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name in ("astronaut.png", "chelsea.png", "coffee.png"):
        shutil.copy(files("skimage") / "data" / name, folder)
    return folder


@pytest.fixture(scope="session")
def annotations(tmp_path_factory):
    """Model-labelled boxes for `photos`."""
    boxes = {
        "person": (7, [20, 15, 345, 495]),
        "cat": (8, [0, 0, 440, 298]),
        "cup": (9, [170, 16, 240, 290]),
        "spoon": (9, [324, 66, 102, 260]),
    }
    dataset = {
        "images": [
            {"id": number, "file_name": name}
            for number, name in enumerate(("astronaut.png", "chelsea.png", "coffee.png"), 7)
        ],
        "categories": [{"id": number, "name": name} for number, name in enumerate(boxes)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": number, "bbox": box}
            for number, (image, box) in enumerate(boxes.values())
        ],
    }
    file = tmp_path_factory.mktemp("annotations") / "all.json"
    file.write_text(json.dumps(dataset))
    return file


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_owl(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_clips(tmp_path_factory):
    return {kind: tiny_clip(tmp_path_factory.mktemp(kind), resnet=kind == "resnet") for kind in ("vit", "resnet")}
