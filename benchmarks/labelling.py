"""Time and label quality on coco-mini, beside the plain OWL-ViT loop. Run it on an idle machine.

    python benchmarks/labelling.py SHARED OUTPUT [--split train|val] [--seed N] [--photos N] [--only ROW ...]

SHARED holds data/coco-mini, data/lvis and bin/score_labels.py. Each row is one whole command in an empty run folder.
Finished rows are kept in OUTPUT, so the benchmark resumes.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROWS = ("loop-true", "loop-lvis", "guided", "discover")


def read(file: Path):
    return json.loads(file.read_bytes())


def measure(command: list) -> dict:
    """Wall time, and the peak of all its processes' proportional memory."""
    start, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, *map(str, command)])
    while True:
        try:
            if process.wait(10):
                raise SystemExit(f"failed: {command}")
            return {"seconds": round(time.monotonic() - start), "peak_gb": round(peak / 1e9, 1)}
        except psutil.TimeoutExpired:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            except psutil.NoSuchProcess:
                pass


def score(shared: Path, truth: Path, labels: Path) -> dict:
    scores = json.loads(subprocess.check_output([sys.executable, shared / "bin/score_labels.py", truth, labels]))
    return {name: scores[f"novel_{name}"] for name in ("ap50", "precision", "recall")}


def run_row(row: str, shared: Path, split: str, seed: int, photos: int | None, folder: Path) -> dict:
    data = shared / "data/coco-mini"
    classes, truth = read(data / "classes.json"), data / {"train": "train_full.json", "val": "val.json"}[split]
    # Every row sees the split's photos and, at most, its known-class boxes.
    dataset = read(truth)
    dataset["images"] = dataset["images"][:photos]
    chosen = {each["id"] for each in dataset["images"]}
    dataset["annotations"] = [each for each in dataset["annotations"] if each["image_id"] in chosen]
    (truth := folder / "truth.json").write_text(json.dumps(dataset))
    dataset["categories"] = [each for each in dataset["categories"] if each["name"] in classes["known"]]
    known = {each["id"] for each in dataset["categories"]}
    dataset["annotations"] = [each for each in dataset["annotations"] if each["category_id"] in known]
    (given := folder / "known.json").write_text(json.dumps(dataset))

    if row.startswith("loop"):
        lvis = [each["name"].replace("_", " ") for each in read(shared / "data/lvis/lvis_v1_categories.json")]
        names = lvis if row == "loop-lvis" else classes["known"] + classes["novel"]
        (folder / "names.json").write_text(json.dumps(names))
        script, labels = Path(__file__).with_name("plain_loop.py"), folder / "labels.json"
        cost = measure([script, data / "images", given, folder / "names.json", labels])
        return cost | {"names": len(names), "ap50": score(shared, truth, labels)["ap50"]}

    novel, labels = ",".join(classes["novel"]), folder / "run/labels/coco.json"
    command = ["-m", "bfdet_ray", "label", f"output={folder}/run", f"data.images={data}/images", f"seed={seed}"]
    command += [f"data.annotations={given}", f"data.novel={novel}", *[f"label.vocabulary={novel}"] * (row == "guided")]
    cost, at_cut = measure(command), score(shared, truth, labels)
    measure([*command, "label.min_score=0"])
    names = len(read(labels)["categories"]) - len(known)
    return cost | at_cut | {"names": names, "ap50": score(shared, truth, labels)["ap50"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--split", choices=("train", "val"), default="train")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--photos", type=int, help="only the first photos of the split")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    options = parser.parse_args()
    for row in options.only:
        folder = options.output / f"{options.split}-{options.photos or 'all'}-{row}-{options.seed}"
        if not (result := folder / "result.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            result.write_text(
                json.dumps(run_row(row, options.shared, options.split, options.seed, options.photos, folder))
            )
        print(folder.name, result.read_text(), flush=True)


if __name__ == "__main__":
    main()
