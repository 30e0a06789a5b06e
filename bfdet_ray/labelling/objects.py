"""Candidate names: the LLM proposes them for each distinct scene and context, and CLIP checks them (Eq. 9)."""

from __future__ import annotations

from collections import Counter
from functools import partial

from bfdet_ray.config import LabelConfig
from bfdet_ray.errors import BFDetError
from bfdet_ray.labelling.packing import unpack
from bfdet_ray.labelling.scenes import Context
from bfdet_ray.labelling.tables import OBJECTS, strength
from bfdet_ray.llm.client import NameClient
from bfdet_ray.method.objects import plausible_objects
from bfdet_ray.method.prompts import object_chat, object_sentence
from bfdet_ray.method.scenes import alignment
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_shards
from bfdet_ray.runtime.storage import Row
from bfdet_ray.vlm.clip import shared_clip

Pair = tuple[Context, str]


def find_objects(
    run: Run, index: Stage, regions: Stage, scenes: Stage, llm: NameClient, clip: ModelFiles, folder: str
) -> Row:
    """The summary holds, for each name that passed anywhere, its best suggestion and how often the LLM gave it."""
    label = run.config.label
    pairs = [(tuple(context), scene) for context, scene in scenes.summary["pairs"]]
    pairs = pairs[: prompt_budget(label, sum(regions.summary["shard_sizes"]))]
    chats = [object_chat(scene, context, label.n_fr, run.config.data.novel) for context, scene in pairs]
    answers = llm.ask("ask objects", chats, label.n_q, label.n_fr)
    candidates = dict(zip(pairs, map(list, answers), strict=True))
    mentions = Counter(name for answer in answers for name in answer.elements())
    if not mentions:
        raise BFDetError("no labels: the LLM gave no usable object name; check llm.model and llm.max_tokens")

    best: dict[str, Row] = {}
    tried = passed = 0
    check = partial(_check, label, index, regions, scenes, candidates, clip, folder)
    for suggestions, shard_tried in map_shards(run, "check objects", regions, check):
        tried, passed = tried + shard_tried, passed + len(suggestions)
        for suggestion in suggestions:
            best[suggestion["name"]] = max(best.get(suggestion["name"], suggestion), suggestion, key=strength)
    if not best and not label.vocabulary:
        raise BFDetError(f"no labels: none of {tried} names passed the object gate, label.beta={label.beta}")
    return {
        "suggestions": dict(sorted(best.items())),
        "mentions": {name: mentions[name] for name in sorted(best)},
        "gates": [{"gate": "object (beta)", "tried": tried, "passed": passed}],
    }


def prompt_budget(label: LabelConfig, photos: int) -> int | None:
    """A pooled name is needed only once, and rare scenes mostly add junk. Names grow slower than photos do."""
    return label.max_prompts or (None if label.pool == "region" else max(32, round(4 * photos**0.5)))


def _check(
    label: LabelConfig,
    index: Stage,
    regions: Stage,
    scenes: Stage,
    candidates: dict[Pair, list[str]],
    files: ModelFiles,
    folder: str,
    shard: int,
) -> tuple[list[Row], int]:
    records, chosen = index.by_image(shard, ["file_name"]), scenes.by_image(shard)
    photos = regions.rows(shard, ["image_id", "regions"])
    settings = [
        (photo["image_id"], region, scene, (tuple(region["context"]), scene["name"]))
        for photo in photos
        for region, kept in zip(photo["regions"], chosen[photo["image_id"]]["scenes"], strict=True)
        for scene in kept
        if (tuple(region["context"]), scene["name"]) in candidates
    ]
    vectors = shared_clip(files.folder).embed_groups(
        {pair: [object_sentence(pair[0], name, pair[1]) for name in [None, *candidates[pair]]] for *_, pair in settings}
    )
    found: dict[int, list[Row]] = {photo["image_id"]: [] for photo in photos}
    for image_id, region, scene, pair in settings:
        neutral = vectors[pair][0] if label.centred else None
        scores = alignment(unpack(region["whole"])[0], vectors[pair][1:], neutral, label.scale)
        found[image_id] += [
            {
                "name": candidates[pair][position],
                "file_name": records[image_id]["file_name"],
                "region": region["box"],
                "context": region["context"],
                "scene": scene["name"],
                "scene_score": scene["score"],
                "object_score": float(scores[position]),
            }
            for position in plausible_objects(scores, label.beta).tolist()
        ]
    rows = [{"image_id": image_id, "suggestions": suggestions} for image_id, suggestions in found.items()]
    storage.write_rows(storage.shard_path(folder, shard), rows, OBJECTS)
    tried = sum(len(candidates[pair]) for *_, pair in settings)
    return [suggestion for suggestions in found.values() for suggestion in suggestions], tried
