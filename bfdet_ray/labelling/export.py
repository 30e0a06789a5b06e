"""The cut, and `labels/coco.json`. It reads tables only, so a new `label.min_score` starts no cluster."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from itertools import count

from bfdet_ray.config import Config
from bfdet_ray.data.coco import scored_annotation, write_coco
from bfdet_ray.data.contents import label_ids
from bfdet_ray.data.names import name_key
from bfdet_ray.errors import NoLabels
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

FILE = "labels/coco.json"
ADVICE = {
    "name against rivals": "every box prefers a known name or the background; check label.vocabulary",
    "match (omega)": "lower label.omega",
    "repeats": "every box repeats an annotation",
    "cut (min_score)": "lower label.min_score",
}


def cut(labels: list[Row], min_score: float) -> list[Row]:
    return [label for label in labels if label["score"] >= min_score]


def cut_in_force(config: Config, matches: Stage) -> float:
    return matches.summary["cut"] if config.label.min_score is None else config.label.min_score


def export_labels(config: Config, index: Stage, matches: Stage, known: list[str], location: str) -> Row:
    """Write the user's own images, classes and annotations, and after them the labels that pass the cut."""
    shards, min_score = range(len(matches.summary["shard_sizes"])), cut_in_force(config, matches)
    counts: Counter[str] = Counter()
    candidates = 0
    for shard in shards:
        for row in matches.rows(shard, ["labels.list.element.name", "labels.list.element.score"]):
            counts.update(label["name"] for label in cut(row["labels"], min_score))
            candidates += len(row["labels"])
    gates: list[Row] = [
        *matches.summary["gates"],
        {"gate": "cut (min_score)", "tried": candidates, "passed": counts.total()},
    ]
    if not counts:
        shut = next(gate for gate in gates if not gate["passed"])
        raise NoLabels(
            f"no labels: none of {shut['tried']} boxes passed the gate {shut['gate']}: {ADVICE[shut['gate']]}"
        )

    ids, last = label_ids(index.summary, counts), index.summary["last_category_id"]
    new = [{"id": ids[name_key(name)], "name": name} for name in sorted(counts) if ids[name_key(name)] > last]
    categories = [*index.summary["categories"], *new]

    def annotations() -> Iterator[Row]:
        numbers = count(index.summary["last_annotation_id"] + 1)
        for shard in shards:
            found = matches.by_image(shard)
            for record in index.rows(shard, ["image_id", "annotations_json"]):
                yield from json.loads(record["annotations_json"])
                for label in cut(found.get(record["image_id"], {}).get("labels", []), min_score):
                    category = ids[name_key(label["name"])]
                    written = scored_annotation(
                        next(numbers), record["image_id"], category, label["box"], label["score"]
                    )
                    yield written | {"evidence": json.loads(json.dumps(label["evidence"]), parse_float=_short)}

    images = (json.loads(record["image_json"]) for shard in shards for record in index.rows(shard, ["image_json"]))
    info: Row = {"description": "Annotations with a score are model-labelled, by bfdet-ray.", **config.provenance}
    info["min_score"] = min_score
    write_coco(
        location, {"info": info, "licenses": index.summary["licenses"], "categories": categories}, images, annotations()
    )
    ranked = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
    known_keys = {name_key(name) for name in known}
    return {
        "counts": ranked,
        "min_score": min_score,
        "new_names": [name for name in ranked if name_key(name) not in known_keys],
        "gates": gates,
    }


def _short(number: str) -> float:
    return round(float(number), 4)
