"""The ways to detect. Each imports only what it would by itself, and gives the names that it found in each photo."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed.programs.ports import free_port
from benchmarks.speed.spans import timed

MIN_SCORE = 0.1  # The pipeline's default.


def publish(folder: str, names: list[str]) -> None:
    """The pretrained OWL, as a training of no steps would leave it."""
    from bfdet_ray import load_config
    from bfdet_ray.detectors import load_detector
    from bfdet_ray.detectors.lessons import Course
    from bfdet_ray.runtime.hub import pin
    from bfdet_ray.training.job import publish_detector

    config = load_config(None, ["data.images=unread"])
    publish_detector(load_detector("owl", pin(config.detector.weights).folder), config, Course(names), 0, folder)


def pipeline(model: str, listed: str, folder: str, names: list[str], count: int) -> list[list[str]]:
    import transformers

    detect = transformers.pipeline("zero-shot-object-detection", model=model)
    files = _files(listed, folder)[: 1 + count]
    return [[each["label"] for each in detect(str(file), names, threshold=MIN_SCORE)] for file in timed(files)]


def in_python(model: str, listed: str, folder: str, names: list[str]) -> list[list[str]]:
    import bfdet_ray

    detector = bfdet_ray.load(model)
    return [[each.name for each in detector.detect(file, names, MIN_SCORE)] for file in timed(_files(listed, folder))]


def by_http(model: str, listed: str, folder: str, names: list[str], sizes: list[int], clients: int) -> list[list[str]]:
    """A span for the warm-up and for each size. The names are the last size's."""
    import requests

    import bfdet_ray

    files = _files(listed, folder)
    with bfdet_ray.serve_detector(model, port=free_port(), address="local") as url:

        def post(file: Path) -> list[str]:
            with requests.Session() as session:
                session.trust_env = False  # A proxy has no part in this.
                options = {"classes": ",".join(names), "min_score": MIN_SCORE}
                (reply := session.post(f"{url}/detect", file.read_bytes(), params=options)).raise_for_status()
                return [each["name"] for each in reply.json()["detections"]]

        with ThreadPoolExecutor(clients) as threads:
            for part in timed([files[-1:], *(files[:size] for size in sizes)]):
                found = list(threads.map(post, part))
    return found


def _files(listed: str, folder: str) -> list[Path]:
    return [Path(folder, each["file_name"]) for each in json.loads(Path(listed).read_bytes())["images"]]
