"""Label quality on coco-mini, by an independent scorer, with paired bootstrap intervals.

    python benchmarks/labelling.py SHARED OUTPUT ROW... [--split train|val] [--novel a,b] [--timed] [--set key=value...]

A ROW is loop-true or loop-lvis (the plain OWL-ViT loop), or guided or discover with a preset, as in guided-best, and
any settings of its own, as in guided-best-precision=float32. Each is compared with the first. SHARED holds
data/coco-mini, data/lvis and bin/score_labels.py. Finished rows are kept in OUTPUT. They share their stages unless they
are --timed, which needs an idle machine.
"""

import argparse
import contextlib
import io
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO

from bfdet_ray.evaluation.batches import Batch, numbers
from bfdet_ray.evaluation.bootstrap import Estimate, resampled_ap50


def read(file: Path):
    return json.loads(file.read_bytes())


def python(*command) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.DEVNULL)
    return round(time.monotonic() - start)


def write_given(truth: dict, known: list[str], novel: list[str], every_photo: bool, file: Path) -> None:
    """The photos with their known boxes. Only discovery has a use for those that will not be scored."""
    ids = {each["name"]: each["id"] for each in truth["categories"]}
    known_ids, novel_ids = ({ids[name] for name in names} for names in (known, novel))
    scored = {each["image_id"] for each in truth["annotations"] if every_photo or each["category_id"] in novel_ids}
    given = {
        "images": [each for each in truth["images"] if every_photo or each["id"] in scored],
        "categories": [each for each in truth["categories"] if each["id"] in known_ids],
        "annotations": [a for a in truth["annotations"] if a["category_id"] in known_ids and a["image_id"] in scored],
    }
    file.write_text(json.dumps(given))


def run_row(row: str, options, truth: Path, known: list[str], novel: list[str], folder: Path) -> dict:
    data, (mode, variant, *own) = options.shared / "data", row.split("-")
    write_given(read(truth), known, novel, mode == "discover" and not options.scored, given := folder / "known.json")
    if mode == "loop":
        lvis = [each["name"].replace("_", " ") for each in read(data / "lvis/lvis_v1_categories.json")]
        (names := folder / "names.json").write_text(json.dumps(lvis if variant == "lvis" else known + novel))
        loop = Path(__file__).with_name("plain_loop.py")
        return {"seconds": python(loop, data / "coco-mini/images", given, names, folder / "all.json")}

    labels, names = folder / "run/labels/coco.json", ",".join(novel)
    command = ["-m", "bfdet_ray", "label", f"output={folder}/run", f"data.images={data}/coco-mini/images"]
    command += [f"data.annotations={given}", f"data.novel={names}", f"label.preset={variant}", "data.val_share=0"]
    command += own + [f"label.vocabulary={names}"] * (mode == "guided") + ["stages=../../stages"] * (not options.timed)
    seconds, written = python(*command, *options.set), read(labels)
    scorer = [sys.executable, options.shared / "bin/score_labels.py", truth, labels, "--novel", names]
    at_cut = json.loads(subprocess.check_output(scorer))
    python(*command, *options.set, "label.min_score=0")
    (folder / "all.json").write_bytes(labels.read_bytes())
    result = {"names": len(read(labels)["categories"]) - len(known), "cut": written["info"]["min_score"]}
    return result | {name: at_cut[f"novel_{name}"] for name in ("precision", "recall")} | {"seconds": seconds}


def draws(shared: Path, truth_file: Path, labels: Path, novel: list[str]) -> np.ndarray:
    """The scorer's novel AP50, followed by that of each resample of its photos."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(truth_file)
    found = runpy.run_path(shared / "bin/score_labels.py")["as_results"](read(labels), truth)
    classes = numbers(truth.getCatIds(catNms=novel))
    objects = [each for each in truth.anns.values() if each["category_id"] in classes]
    images = {each["image_id"] for each in objects if not each["iscrowd"]}
    objects = [each | {"category_id": classes[each["category_id"]]} for each in objects if each["image_id"] in images]
    rows = [
        [each["image_id"], *each["bbox"], each["score"], classes[each["category_id"]]]
        for each in found
        if each["image_id"] in images and each["category_id"] in classes
    ]
    batch = Batch([{"id": each} for each in images], objects, np.array(rows, float))
    return resampled_ap50([batch], len(classes), {"novel": list(classes.values())})["novel"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--split", choices=("train", "val"), default="train")
    parser.add_argument("--novel", help="classes to hold out in place of OV-COCO's")
    parser.add_argument("--scored", action="store_true", help="discover in the scored photos alone")
    parser.add_argument("--timed", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], help="further settings")
    options = parser.parse_args()
    classes = read(options.shared / "data/coco-mini/classes.json")
    novel = options.novel.split(",") if options.novel else classes["novel"]
    known = [name for name in classes["known"] + classes["novel"] if name not in novel]
    truth = options.shared / "data/coco-mini" / {"train": "train_full.json", "val": "val.json"}[options.split]
    asked = json.dumps({key: vars(options)[key] for key in ("novel", "scored", "timed", "set")})
    options.output.mkdir(parents=True, exist_ok=True)
    if (kept := options.output / "options.json").exists() and kept.read_text() != asked:
        parser.error(f"{options.output} holds rows that were made with other options: {kept.read_text()}")
    kept.write_text(asked)
    first = None
    for row in options.rows:
        (folder := options.output.resolve() / f"{options.split}-{row}").mkdir(parents=True, exist_ok=True)
        if not (result := folder / "result.json").exists():
            result.write_text(json.dumps(run_row(row, options, truth, known, novel, folder)))
        own = draws(options.shared, truth, folder / "all.json", novel)
        first = own if first is None else first
        print(row, "AP50", *Estimate.of(own), "less the first", *Estimate.of(own - first), read(result), flush=True)


if __name__ == "__main__":
    main()
