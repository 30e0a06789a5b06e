"""`bfdet demo`: the whole job on the sample photographs that come with scikit-image."""

from __future__ import annotations

from importlib.resources import files
from os import PathLike

from bfdet_ray import pipeline
from bfdet_ray.config import Config
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Run

OUTPUT = "runs/demo"
# Each is CC0 or in the public domain, as its docstring in skimage.data says.
PHOTOS = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "rocket.jpg")


def demo(output: str | PathLike[str] = OUTPUT) -> pipeline.Result:
    """Label, train and report in discover mode, with no annotations."""
    config = Config.model_validate({"output": str(output), "data": {"images": f"{output}/photos"}})
    with Run(config) as run:
        run.claim_folder()
    for name in PHOTOS:
        if not storage.exists(f"{config.data.images}/{name}"):
            storage.write_bytes(f"{config.data.images}/{name}", (files("skimage") / "data" / name).read_bytes())
    return pipeline.run(config)
