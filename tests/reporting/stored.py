"""Finished stages made by hand, so that the review and the report are tested without a model or Ray."""

import json

from bfdet_ray.data.index import SCHEMA, write_shards
from bfdet_ray.labelling.tables import LABELS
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
            written = {"image_json": json.dumps({"id": number, **photo}), "annotations_json": "[]"}
            yield {"image_id": number, **photo, **boxes, **written}

    sizes = write_shards(rows(), LABELS, f"{folder}/matches")
    write_shards(records(), SCHEMA, f"{folder}/index")
    summary = {"images": f"{folder}/photos", "shard_sizes": sizes, "held_out": ["cat"], "skipped": [], "licenses": []}
    summary |= {"categories": [{"id": number, "name": name} for number, name in enumerate(KNOWN, 1)]}
    summary |= {"annotated": KNOWN, "last_category_id": len(KNOWN), "last_annotation_id": 0}
    gates = [{"gate": "match (omega)", "tried": 2000, "passed": 1500}]
    matches = Stage("matches", f"{folder}/matches", {"gates": gates, "shard_sizes": sizes})
    return Stage("index", f"{folder}/index", summary), matches
