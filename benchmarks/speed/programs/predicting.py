"""The ways to detect. Each imports only what it would by itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed.programs.ports import free_port
from benchmarks.speed.spans import timed

MIN_SCORE = 0.2


def publish(folder: str, names: list[str]) -> None:
    """The pretrained OWL, as a training of no steps would leave it."""
    from bfdet_ray import load_config
    from bfdet_ray.detectors import load_detector
    from bfdet_ray.detectors.lessons import Course
    from bfdet_ray.runtime.hub import pin
    from bfdet_ray.training.job import publish_detector

    config = load_config(None, ["data.images=unread"])
    publish_detector(load_detector("owl", pin(config.detector.weights).folder), config, Course(names), 0, folder)


def pipeline(model: str, listed: str, folder: str, names: list[str], count: int) -> None:
    import transformers

    detect = transformers.pipeline("zero-shot-object-detection", model=model)
    for file in timed(_files(listed, folder)[: 1 + count]):
        detect(str(file), names, threshold=MIN_SCORE)


def in_python(model: str, listed: str, folder: str, names: list[str]) -> None:
    import bfdet_ray

    detector = bfdet_ray.load(model)
    for file in timed(_files(listed, folder)):
        detector.detect(file, names, MIN_SCORE)


def by_http(model: str, listed: str, folder: str, names: list[str], sizes: list[int], clients: int) -> None:
    """A span for the warm-up and for each size."""
    import requests

    import bfdet_ray

    first, *files = _files(listed, folder)
    with bfdet_ray.serve_detector(model, port=free_port(), address="local") as url:

        def post(file: Path) -> None:
            with requests.Session() as session:
                session.trust_env = False  # A proxy has no part in this.
                options = {"classes": ",".join(names), "min_score": MIN_SCORE}
                session.post(f"{url}/detect", file.read_bytes(), params=options).raise_for_status()

        with ThreadPoolExecutor(clients) as threads:
            for part in timed([[first], *(files[:size] for size in sizes)]):
                list(threads.map(post, part))


def _files(listed: str, folder: str) -> list[Path]:
    return [Path(folder, each["file_name"]) for each in json.loads(Path(listed).read_bytes())["images"]]
