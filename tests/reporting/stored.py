"""Finished stages made by hand, so that the review and the report are tested without a model or Ray."""

from collections import Counter

from bfdet_ray.config import Config
from bfdet_ray.data.index import SCHEMA, write_shards
from bfdet_ray.labelling.export import cut
from bfdet_ray.labelling.tables import LABELS
from bfdet_ray.reporting.gallery import Labelled
from bfdet_ray.reporting.page import Facts, write_report
from bfdet_ray.runtime.run import Stage

KNOWN = ["Traffic_Light", "person"]
WIDTH, HEIGHT = 400, 300


def label(name, box, score=0.5, **evidence):
    why = {"name_from": "vocabulary", "suggestion": None, "probability": 0.75, "rivals": []} | evidence
    return {"name": name, "box": list(box), "score": score, "evidence": why}


def store(folder, photos, annotated=None, first_id=1):
    """The index and the matches of `photos`, an iterable of (file name, labels). `annotated` gives (name, box)es."""
    files = []

    def rows():
        for number, (file, labels) in enumerate(photos, first_id):
            files.append(file)
            yield {"image_id": number, "labels": sorted(labels, key=lambda each: -each["score"])}

    def records():
        for number, file in enumerate(files, first_id):
            own, photo = (annotated or {}).get(file, []), {"file_name": file, "width": WIDTH, "height": HEIGHT}
            boxes = {"names": [name for name, _ in own], "boxes": [box for _, box in own]}
            yield {"image_id": number, **photo, **boxes}

    sizes = write_shards(rows(), LABELS, f"{folder}/matches")
    write_shards(records(), SCHEMA, f"{folder}/index")
    summary = {"images": f"{folder}/photos", "shard_sizes": sizes, "held_out": ["cat"], "annotated": KNOWN}
    gates = [{"gate": "match (omega)", "tried": 2000, "passed": 1500}]
    matches = Stage("matches", f"{folder}/matches", {"gates": gates, "shard_sizes": sizes})
    return Stage("index", f"{folder}/index", summary), matches


def report(folder, index, matches, objects=None, counts=None, **facts):
    """Write the report of these stages, at a cut of 0.2."""
    if counts is None:
        rows = (row for shard in range(len(matches.summary["shard_sizes"])) for row in matches.rows(shard))
        counts = dict(Counter(each["name"] for row in rows for each in cut(row["labels"], 0.2)).most_common())
    config = Config.model_validate({"output": str(folder), "data": {"images": index.summary["images"]}})
    labelled = Labelled(index, matches, matches, objects, KNOWN, counts, 0.2)
    write_report(config, labelled, Facts(matches.summary["gates"], **facts), f"{folder}/report.html")
    return f"{folder}/report.html"
