"""Every fault, with real models, on three nodes and SeaweedFS. Each run must give the undisturbed run's result.

    python -m benchmarks.faults COCO_MINI OUTPUT [RUN ...]

It needs the conda environment. The runs are `workers`, `driver` and `node`.
"""

import json
import shutil
import sys
import time
from pathlib import Path

import torch

from tests.faults.rig import Rig, rig
from tests.faults.store import seaweed

PHOTOS = 66
SETTINGS = """llm.model=HuggingFaceTB/SmolLM2-135M-Instruct label.max_prompts=16 label.n_q=2 train.workers=2
    train.batch_size=2 train.steps=200 train.checkpoint_every=40"""
CHECKPOINT = r"state\.pt$"


def stepping_again(made: Rig) -> None:
    """Wait until training has started from a checkpoint and taken a step."""
    start = time.monotonic()
    made.until(lambda: json.loads(made.stored(r"attempts/count\.json$"))["checkpoint"])
    stale = made.step()
    made.until(lambda: made.step() != stale and json.loads(made.stored(r"progress\.json$"))["losses"])
    print(f"  stepping again after {time.monotonic() - start:.0f} s", flush=True)


def workers(made: Rig) -> None:
    """A task, the LLM's replica and a training worker are killed, S3 is down for 30 s, and an upload is cut."""
    made.store.relay.cut_key = b"state.pt"
    made.until_stored(r"cache/features-")
    made.kill(r"ray::Map")
    made.until_stored(r"regions-.*/part-\d+\.json$")
    made.store.relay.is_down = True
    time.sleep(30)
    made.store.relay.is_down = False
    made.until_stored(r"cache/llm/")
    made.kill(r"ray::ServeReplica.*Transformers")
    made.until_stored(CHECKPOINT)
    made.kill(r"ray::RayTrainWorker")
    stepping_again(made)
    assert made.store.relay.cuts


def driver(made: Rig) -> None:
    """The driver gets SIGKILL in each stage, and the same command is run again."""
    made.until_stored(r"stages/index-")
    for sign in (
        r"regions-.*/part-\d+\.json$",
        r"cache/llm/",
        r"stages/objects-",
        r"stages/vocabulary-",
        r"stages/matches-",
        r"matches-.*/_DONE",
        CHECKPOINT,
        r"stages/predictions-",
        r"predictions-.*/_DONE",
    ):
        made.run_again()
        made.until_stored(sign)
    made.run_again()


def node(made: Rig) -> None:
    """A node is removed during training, which ends on the one worker that is left."""
    made.until_stored(CHECKPOINT)
    made.remove_node()
    stepping_again(made)


def write_data(coco_mini: Path, folder: Path) -> None:
    folder.mkdir()
    for name, count in (("train_known.json", PHOTOS), ("val.json", 4)):
        dataset = json.loads((coco_mini / name).read_text())
        ids = {image["id"] for image in dataset["images"][:count]}
        kept = {
            "images": dataset["images"][:count],
            "annotations": [a for a in dataset["annotations"] if a["image_id"] in ids],
        }
        (folder / name).write_text(json.dumps(dataset | kept))
        for image in kept["images"]:
            shutil.copy(coco_mini / "images" / image["file_name"], folder)


def main(coco_mini: str, output: str, *chosen: str) -> None:
    (folder := Path(output)).mkdir(parents=True)
    write_data(Path(coco_mini), folder / "data")
    with seaweed(folder) as store, rig(store, folder) as made:
        root = made.upload(folder / "data", "data")
        data = f"data.root={root} data.images=. data.annotations=train_known.json data.val_annotations=val.json"
        settings = f"{data} {SETTINGS}".split()
        made.start("calm", settings)
        made.finish()
        labels, weights, _ = made.result()
        print(f"calm: {sum('score' in each for each in labels['annotations'])} labels", flush=True)
        for faults in (workers, driver, node):
            if chosen and faults.__name__ not in chosen:
                continue
            # The last run tries training alone, so it takes the calm run's labels.
            made.start(faults.__name__, [*settings, *["stages=../calm/stages"] * (faults is node)])
            faults(made)
            made.finish()
            found, trained, summary = made.result()
            gap = max(float((trained[name] - weights[name]).abs().max()) for name in weights)
            print(f"{faults.__name__}: same labels {found == labels}; weights within {gap:.1e}", flush=True)
            assert found == labels
            torch.testing.assert_close(trained, weights, rtol=0, atol=0 if summary["workers"] == 2 else 1e-4)


if __name__ == "__main__":
    main(*sys.argv[1:])
