"""Does each detector and each host learn? Scaled down, each is trained and scored on the same eight real photos.

    python benchmarks/overfit.py COCO_MINI OUTPUT [ROW ...]

Four of the photos hold a cat. No annotation or caption mentions one: the cats' true boxes are the pseudo-labels, so
that the labeller's quality plays no part. The control takes the same steps without them.
Each cell gives the control, L_BFDet alone, and the default. It resumes.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Container
from pathlib import Path

import bfdet_ray
from bfdet_ray.config import ClusterConfig
from bfdet_ray.runtime.cluster import connect

NOVEL = "cat"
SMALL = "detector.backbone=resnet18 detector.image_size=160 detector.channels=64 detector.rois=32 train.weak_ratio=1"
SCHEDULE = "base.steps=160 base.batch_size=2 base.rate=4e-4 train.steps=80 train.batch_size=2 train.rate=3e-4"
CAPTIONS = "data.captions=captions.json"
C4 = "detector.kind=faster_rcnn_c4 detector.rois=16"
RUNS = {"control": "train.bfdet_weight=0", "paper": "train.pseudo_losses=false", "default": "train.pseudo_losses=true"}
ROWS = {
    "c4": C4,
    "c4-detic": f"{C4} detector.host=detic {CAPTIONS}",
    "c4-baron": f"{C4} detector.host=baron {CAPTIONS}",
    "centernet2": "detector.kind=centernet2",
    "centernet2-vldet": f"detector.kind=centernet2 detector.host=vldet {CAPTIONS}",
    "centernet2-swin-detic": "detector.kind=centernet2 detector.host=detic detector.backbone=swin_t "
    "data.image_labels=image_labels.json",
    "fpn-vild": "detector.kind=mask_rcnn_fpn detector.host=vild",
    "fpn-baron": "detector.kind=mask_rcnn_fpn detector.host=baron",
    "clip-regionclip": "detector.kind=clip_c4 detector.host=regionclip detector.rois=16 base.rate=5e-5 train.rate=3e-5",
}


def write_data(coco_mini: Path, folder: Path) -> None:
    """The first captioned photos with a known object and at most three objects, each over 5% of the photo."""
    full, captions = (json.loads((coco_mini / f"train_{name}.json").read_text()) for name in ("full", "captions"))
    known = set(json.loads((coco_mini / "classes.json").read_text())["known"])
    names, objects = {each["id"]: each["name"] for each in full["categories"]}, defaultdict(list)
    for annotation in full["annotations"]:
        if names[annotation["category_id"]] in {*known, NOVEL}:
            objects[annotation["image_id"]].append(annotation)
    captioned, chosen = {each["image_id"] for each in captions["annotations"]}, defaultdict(list)
    for image in full["images"]:
        own = objects[image["id"]]
        held = {names[each["category_id"]] for each in own}
        large = all(each["area"] > 0.05 * image["width"] * image["height"] and not each["iscrowd"] for each in own)
        if large and len(own) <= 3 and held & known and (NOVEL in held or image["id"] in captioned):
            chosen[NOVEL in held].append(image)
    images, others = chosen[True][:4] + chosen[False][:4], chosen[False][:4]
    annotations = [each for image in images for each in objects[image["id"]]]
    categories = [each for each in full["categories"] if each["id"] in {a["category_id"] for a in annotations}]
    texts = [each for each in captions["annotations"] if each["image_id"] in {image["id"] for image in others}]
    labelled = [each | {"pos_category_ids": [a["category_id"] for a in objects[each["id"]]]} for each in others]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in {
        "boxes": {"images": images, "annotations": annotations, "categories": categories},
        "captions": {"images": others, "annotations": texts},
        "image_labels": {"images": labelled, "categories": categories},
    }.items():
        if not (file := folder / f"{name}.json").exists():
            file.write_text(json.dumps(content))


def overfit(coco_mini: Path, output: Path, row: str, *overrides: str, runs: Container[str] = RUNS) -> dict[str, dict]:
    """The metrics of each of the `runs`."""
    write_data(coco_mini, output)
    settings = [f"data.root={output}", f"data.images={coco_mini}/images", f"data.novel={NOVEL}", "stages=../stages"]
    settings += ["data.annotations=boxes.json", "data.val_annotations=boxes.json", f"train.labels={output}/boxes.json"]
    settings += [*f"{SMALL} {SCHEDULE} {ROWS[row]}".split(), *overrides]
    return {
        name: bfdet_ray.evaluate(
            bfdet_ray.load_config(None, [*settings, f"output={output}/{row}-{name}", setting])
        ).metrics
        for name, setting in RUNS.items()
        if name in runs
    }


def main(coco_mini: str, output: str, *arguments: str) -> None:
    overrides = [each for each in arguments if "=" in each]
    print("| Row | Known box AP50 | Known mask AP50 | Cat box AP50 |", flush=True)
    with connect(ClusterConfig()):
        for row in [each for each in arguments if "=" not in each] or ROWS:
            runs = overfit(Path(coco_mini).resolve(), Path(output).resolve(), row, *overrides).values()
            cells = [
                " / ".join(f"{run[kind][key]:.0f}" for run in runs if kind in run)
                for kind, key in (("box", "known_ap50"), ("mask", "known_ap50"), ("box", "novel_ap50"))
            ]
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
