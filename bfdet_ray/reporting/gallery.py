"""The names and the photos of the report, with each label's evidence, as the data that its script draws."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow.parquet as pq

from bfdet_ray.data.names import MAX_NAME_LENGTH, name_key
from bfdet_ray.labelling.decisions import Review, as_bbox
from bfdet_ray.labelling.export import cut
from bfdet_ray.reporting.pictures import make_pictures
from bfdet_ray.reporting.sample import Place, Sample, draw_sample, level
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

MOST_NAMES = 5000
# In one photo, and in one label's evidence.
MOST_LABELS, MOST_ANNOTATIONS, MOST_CANDIDATES = 50, 100, 12
RECORD = ["file_name", "width", "height", "boxes", "names"]
PROMPTS = [f"suggestions.list.element.{field}" for field in ("name", "context", "scene")]


@dataclass(frozen=True)
class Labelled:
    """What labelling left. `reviewed` is `matches` if there was no review, and `counts` are of the labels written."""

    index: Stage
    matches: Stage
    reviewed: Stage
    objects: Stage | None
    known: list[str]
    counts: dict[str, int]
    min_score: float


def build_gallery(labelled: Labelled, seed: int) -> Row:
    names = list(labelled.counts)[:MOST_NAMES]
    sample = draw_sample(labelled.reviewed, names, labelled.min_score, seed)
    records = _rows(labelled.index, [*sample.photos, *(crop.place for crop in sample.crops)], RECORD)
    folder = labelled.index.summary["images"]
    thumbnails, crops = make_pictures(sample, {place: f"{folder}/{row['file_name']}" for place, row in records.items()})
    return {
        "names": _names(labelled, sample, crops, records),
        "photos": _photos(labelled, sample, thumbnails, records),
        "known": labelled.known,
        "held_out": labelled.index.summary["held_out"],
        "decisions": labelled.reviewed.summary.get("review", {}).get("decisions") or Review().model_dump(),
        "photos_read": sample.photos_read,
        "photos_total": sum(labelled.reviewed.summary["shard_sizes"]),
        "lowest_level": level(labelled.min_score),
        "longest_name": MAX_NAME_LENGTH,
    }


def _rows(stage: Stage, places: Iterable[Place], columns: list[str] | None = None) -> dict[Place, Row]:
    """Only the wanted rows become Python objects, which is most of the cost of reading."""
    by_shard = defaultdict(set)
    for place in places:
        by_shard[place.shard].add(place.image_id)
    rows = {}
    for shard, ids in by_shard.items():
        with storage.open_read(storage.shard_path(stage.folder, shard)) as file:
            table = pq.ParquetFile(file).read(columns and ["image_id", *columns], use_threads=False)
        for position, image_id in enumerate(table["image_id"].to_pylist()):
            if image_id in ids:
                rows[Place(shard, image_id)] = table.slice(position, 1).to_pylist()[0]
    return rows


def _names(labelled: Labelled, sample: Sample, urls: dict[int, str], records: dict[Place, Row]) -> list[Row]:
    crops = defaultdict(list)
    for position, crop in enumerate(sample.crops):
        if position in urls:
            shown = {"url": urls[position], "file_name": records[crop.place]["file_name"]}
            crops[crop.name].append(shown | _scored(crop.score))
    sources = labelled.reviewed.summary.get("review", {}).get("sources", {})
    return [
        {"name": name, "count": labelled.counts[name], "levels": sorted(levels.items()), "crops": crops[name]}
        | {"sources": sources.get(name, [name])}
        for name, levels in sample.levels.items()
    ]


def _photos(labelled: Labelled, sample: Sample, urls: dict[Place, str], records: dict[Place, Row]) -> list[Row]:
    reviewed = _rows(labelled.reviewed, sample.photos)
    matched = reviewed if labelled.reviewed is labelled.matches else _rows(labelled.matches, sample.photos)
    candidates = _candidates(labelled.objects, sorted({place.shard for place in sample.photos}))
    photos = []
    for place in sample.photos:
        record, labels = records[place], cut(reviewed[place]["labels"], labelled.min_score)
        shown = [_label(each, matched[place]["labels"], candidates) for each in _most_telling(labels)]
        annotations = zip(record["names"], record["boxes"][:MOST_ANNOTATIONS], strict=False)
        photos.append(
            {key: record[key] for key in ("file_name", "width", "height")}
            | {"url": urls.get(place), "labels": shown, "left_out": len(labels) - len(shown)}
            | {"annotations": [{"name": name, "bbox": _bbox(box)} for name, box in annotations]}
        )
    return photos


def _most_telling(labels: list[Row]) -> list[Row]:
    """Of a crowded photo's labels, the best of each name and then the best of the rest."""
    firsts = {label["name"]: position for position, label in reversed(list(enumerate(labels)))}
    positions = list(dict.fromkeys([*sorted(firsts.values()), *range(len(labels))]))[:MOST_LABELS]
    return [labels[position] for position in sorted(positions)]


def _candidates(objects: Stage | None, shards: list[int]) -> dict[tuple[str, ...], Counter[str]]:
    """For each prompt, the LLM's names that passed the object gate in some photo."""
    found: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    if objects:
        stored = (each for shard in shards for row in objects.rows(shard, PROMPTS) for each in row["suggestions"])
        for each in chain(objects.summary["suggestions"].values(), stored):
            found[each["scene"], *each["context"]][each["name"]] += 1
    return found


def _label(label: Row, matched: list[Row], candidates: dict[tuple[str, ...], Counter[str]]) -> Row:
    # A review changes neither box nor score, so they lead back to what the labeller said.
    twins = [each for each in matched if each["score"] == label["score"] and each["box"] == label["box"]]
    before = max(twins, key=lambda each: each["name"] == label["name"])
    evidence = before["evidence"]
    shown = {"name": label["name"], "source": before["name"], "bbox": _bbox(label["box"]), **_scored(label["score"])}
    shown |= {"name_from": evidence["name_from"], "probability": round(evidence["probability"], 3)}
    shown |= {"rivals": [[each["name"], round(each["score"], 3)] for each in evidence["rivals"]]}
    if not (suggestion := evidence["suggestion"]):
        return shown
    others = candidates[suggestion["scene"], *suggestion["context"]].most_common(MOST_CANDIDATES)
    others = [each for each in others if name_key(each[0]) != name_key(suggestion["name"])][: MOST_CANDIDATES - 1]
    scores = {key: round(suggestion[key], 3) for key in ("scene_score", "object_score")}
    rest = {"region": _bbox(suggestion["region"]), "others": [name for name, _ in others]}
    return shown | {"suggestion": suggestion | scores | rest}


def _bbox(box: Sequence[float]) -> list[float]:
    return [round(number, 2) for number in as_bbox(box)]


def _scored(score: float) -> Row:
    return {"score": round(score, 3), "level": level(score)}
