"""The cut, and `labels/coco.json`. It reads tables only, so a new `label.min_score` starts no cluster."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import pyarrow as pa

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
        table = matches.table(shard, ["image_id", "labels.list.element.name", "labels.list.element.score"])
        counts.update(label["name"] for labels in _cut_by_image(table, min_score).values() for label in labels)
        candidates += len(table["labels"].combine_chunks().flatten())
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
            found = _cut_by_image(matches.table(shard), min_score)
            for record in index.rows(shard, ["image_id", "annotations_json"]):
                yield from json.loads(record["annotations_json"])
                for label in found[record["image_id"]]:
                    category = ids[name_key(label["name"])]
                    written = scored_annotation(
                        next(numbers), record["image_id"], category, label["box"], label["score"]
                    )
                    yield written | {"evidence": _shortened(label["evidence"])}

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


def _cut_by_image(table: pa.Table, min_score: float) -> defaultdict[int, list[Row]]:
    """`cut` on a whole shard. Most candidates fail it, and would be slow to turn into Python objects."""
    labels, found = table["labels"].combine_chunks(), defaultdict(list)
    passes = pa.array(labels.flatten().field("score").to_numpy().astype(float) >= min_score)
    images = table["image_id"].take(labels.value_parent_indices()).filter(passes)
    for image_id, label in zip(images.to_pylist(), labels.flatten().filter(passes).to_pylist(), strict=True):
        found[image_id].append(label)
    return found


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_shortened(each) for each in value]
    return round(value, 4) if isinstance(value, float) else value
