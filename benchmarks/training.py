"""The trained detector on coco-mini's validation photos, beside its control and the base detector.

    python benchmarks/training.py CONFIG.yaml [key=value ...]

The seeds share the config's base detector, and each samples its own LLM answers and its own data order. Finished stages
are kept, so it resumes. It prints each run, then the seeds' means and their paired differences with 95% bootstrap
intervals over the validation photos.
"""

import sys
from collections import defaultdict

import numpy as np

from bfdet_ray import load_config
from bfdet_ray.evaluation.bootstrap import Estimate
from bfdet_ray.runtime import console
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages

SEEDS = (0, 1, 2)
GROUPS = ("novel", "known")


def scores(outer: Run, arguments: list[str], name: str, *settings: str) -> dict:
    """AP50 draws [2, 1 + resamples], for each way that the detector can be scored."""
    found, folder = {}, outer.config.output
    shared = outer.config.stages or f"{folder}/stages"
    ways = {"head alone": ["detector.merge=false"], "merged": []}
    for way, extra in (ways if outer.config.detector.kind == "frozen_clip" else {"": []}).items():
        own = [f"output={folder}/{name}", f"stages={shared}", *settings, *extra]
        with Run(load_config(arguments[0], [*arguments[1:], *own]), within=outer) as run:
            stages = Stages(run)
            stages.weights = Stages(outer).weights
            draws = stages.resampled_scores()
        found[way] = np.array([draws[group] for group in GROUPS])
        console.say(f"{name} {way} {found[way][:, 0].round(1)}")
    return found


def main(arguments: list[str]) -> None:
    runs = defaultdict(list)
    with Run(load_config(arguments[0], arguments[1:])) as outer:
        if not outer.config.data.val_annotations:
            sys.exit("set data.val_annotations, or each seed would hold out other photos")
        for seed in SEEDS:
            for row, weight in (("bfdet", 1), ("control", 0)):
                runs[row].append(
                    scores(outer, arguments, f"{row}-{seed}", f"seed={seed}", f"train.bfdet_weight={weight}")
                )
        runs["base"].append(scores(outer, arguments, "base", "seed=0", "train.steps=0"))
    for way in runs["base"][0]:
        means = {row: np.mean([each[way] for each in seeds], axis=0) for row, seeds in runs.items()}
        means |= {f"bfdet - {other}": means["bfdet"] - means[other] for other in ("control", "base")}
        for row, mean in means.items():
            print(way, row, {group: tuple(Estimate.of(draws)) for group, draws in zip(GROUPS, mean, strict=True)})


if __name__ == "__main__":
    main(sys.argv[1:])
