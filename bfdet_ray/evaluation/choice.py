"""Which evaluators there are, and whether they are installed. It imports none of them."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Literal, get_args

from bfdet_ray.errors import BFDetError

Evaluator = Literal["fast", "reference"]


def check_evaluator(evaluator: Evaluator, lvis: bool) -> None:
    """Raise if `evaluator` cannot score a COCO file, or with `lvis` an LVIS file."""
    if evaluator not in get_args(Evaluator):
        raise BFDetError(f"the evaluator is fast or reference, not {evaluator!r}")
    # lvis imports pycocotools without declaring it.
    needed = ["hotcoco"] if evaluator == "fast" else ["pycocotools", "lvis"] if lvis else ["pycocotools"]
    if missing := [name for name in needed if find_spec(name) is None]:
        raise BFDetError(f"evaluator={evaluator} needs {' and '.join(missing)}: run `pip install {' '.join(missing)}`")
