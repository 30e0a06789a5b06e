"""The trained detector on coco-mini's validation photos, beside its control and the untrained model.

    python benchmarks/training.py CONFIG.yaml [key=value ...]

Each seed samples its own LLM answers and its own data order. Finished stages are kept, so it resumes. It prints
each run, then paired differences with 95% bootstrap intervals over the validation photos.
"""

import json
import sys
from collections import defaultdict
from statistics import fmean

import numpy as np

from bfdet_ray import load_config
from bfdet_ray.data.coco import scored_annotation
from bfdet_ray.evaluation.metrics import class_ap50
from bfdet_ray.runtime.run import Run
from bfdet_ray.stages import Stages

SEEDS = (0, 1, 2)
RESAMPLES = 100


def evaluate(arguments: list[str]) -> tuple[dict, dict, dict]:
    """Each photo's true boxes and detections, and the category ids of the novel and the known classes."""
    config = load_config(arguments[0], arguments[1:])
    with Run(config) as run:
        stages = Stages(run)
        metrics = stages.metrics
    print(arguments[-2:], {key: metrics[key] for key in ("novel_ap50", "known_ap50")}, flush=True)
    truth, found = {}, {}
    for shard in range(len(stages.val_index.summary["shard_sizes"])):
        truth |= {row["image_id"]: json.loads(row["annotations_json"]) for row in stages.val_index.rows(shard)}
        for row in stages.predictions.rows(shard):
            boxes = zip(row["classes"], row["boxes"], row["scores"], strict=True)
            found[row["image_id"]] = [scored_annotation(0, row["image_id"], *box) for box in boxes]
    ids = {each["name"]: each["id"] for each in stages.val_index.summary["categories"]}
    groups = {"novel": config.data.novel, "known": stages.known}
    return truth, found, {group: [ids[name] for name in names] for group, names in groups.items()}


def group_ap50(truth: dict, found: dict, groups: dict, images: list[int]) -> list[float]:
    def drawn(boxes: dict) -> list[dict]:
        return [each | {"image_id": copy} for copy, image in enumerate(images) for each in boxes[image]]

    scores = class_ap50(drawn(truth), drawn(found))
    return [fmean(scores[each] for each in ids if each in scores) for ids in groups.values()]


def main(arguments: list[str]) -> None:
    runs = defaultdict(list)
    runs["untrained"].append(evaluate([*arguments, "seed=0", "train.steps=0"]))
    for seed in SEEDS:
        for row, weight in (("bfdet", 1), ("control", 0)):
            runs[row].append(evaluate([*arguments, f"seed={seed}", f"train.bfdet_weight={weight}"]))
    images, random = list(runs["untrained"][0][0]), np.random.default_rng(0)
    samples = [images, *(random.choice(images, len(images)).tolist() for _ in range(RESAMPLES))]
    means = {
        row: np.mean([[group_ap50(*run, sample) for sample in samples] for run in seeds], axis=0)
        for row, seeds in runs.items()
    }
    for row, mean in means.items():
        print(f"{row}: novel {mean[0, 0]:.1f}, known {mean[0, 1]:.1f}")
    for other in ("untrained", "control"):
        for group, gain in zip(("novel", "known"), (means["bfdet"] - means[other]).T, strict=True):
            low, high = np.percentile(gain[1:], [2.5, 97.5])
            print(f"bfdet - {other}, {group}: {gain[0]:+.1f} [{low:+.1f}, {high:+.1f}]")


if __name__ == "__main__":
    main(sys.argv[1:])
