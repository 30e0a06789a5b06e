"""Candidate names: the LLM proposes them for each distinct scene and context, and CLIP checks them (Eq. 9)."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial

import torch

from bfdet_ray.config import LabelConfig
from bfdet_ray.errors import NoLabels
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
    budget = prompt_budget(label, sum(regions.summary["shard_sizes"]))
    # A second round's contexts have a budget of their own, so that they displace none of the first's.
    added = set(map(tuple, regions.summary.get("added", [])))
    first, second = ([pair for pair in pairs if (pair[0] in added) == is_added] for is_added in (False, True))
    pairs = first[:budget] + second[: budget and math.ceil(budget / 2)]
    chats = [object_chat(scene, context, label.n_fr, index.summary["held_out"]) for context, scene in pairs]
    answers = llm.ask("ask objects", chats, label.n_q, label.n_fr)
    candidates = dict(zip(pairs, map(list, answers), strict=True))
    mentions = Counter(name for answer in answers for name in answer.elements())
    if not mentions:
        raise NoLabels("no labels: the LLM gave no usable object name; check llm.model and llm.max_tokens")

    best: dict[str, Row] = {}
    seen: dict[str, float] = {}
    tried = passed = 0
    check = partial(_check, label, index, regions, scenes, candidates, clip, folder)
    for suggestions, shard_passed, shard_seen in map_shards(run, "check objects", regions, check, folder):
        tried, passed = tried + len(suggestions), passed + shard_passed
        for suggestion in suggestions:
            best[suggestion["name"]] = max(best.get(suggestion["name"], suggestion), suggestion, key=strength)
        seen |= {name: max(score, seen.get(name, 0)) for name, score in shard_seen.items()}
    pooled = {
        name: suggestion | {"object_score": score}
        for name, suggestion in sorted(best.items())
        if (score := max(suggestion["object_score"], seen.get(name, 0))) > label.beta
    }
    if not pooled and not label.vocabulary:
        raise NoLabels(f"no labels: none of {len(mentions)} names passed the object gate, label.beta={label.beta}")
    return {
        "suggestions": pooled,
        "prompts": len(pairs),
        "mentions": {name: mentions[name] for name in pooled},
        "gates": [{"gate": "object (beta)", "tried": tried, "passed": passed}],
    }


def prompt_budget(label: LabelConfig, photos: int) -> int | None:
    """A pooled name is needed only once, and rare scenes mostly add junk. Names grow slower than photos do."""
    return label.max_prompts or (None if label.pool == "region" else max(48, round(4 * photos**0.5)))


def _check(
    label: LabelConfig,
    index: Stage,
    regions: Stage,
    scenes: Stage,
    candidates: dict[Pair, list[str]],
    files: ModelFiles,
    folder: str,
    shard: int,
) -> tuple[list[Row], int, dict[str, float]]:
    """Every suggestion in the shard, how many passed, and each pooled name's best score in any of its photos."""
    records, chosen = index.by_image(shard, ["file_name"]), scenes.by_image(shard)
    photos = regions.rows(shard, ["image_id", "regions"])
    settings = [
        (photo["image_id"], region, scene, (tuple(region["context"]), scene["name"]))
        for photo in photos
        for region, kept in zip(photo["regions"], chosen[photo["image_id"]]["scenes"], strict=True)
        for scene in kept
        if (tuple(region["context"]), scene["name"]) in candidates
    ]
    vectors = shared_clip(files).embed_groups(
        {pair: [object_sentence(pair[0], name, pair[1]) for name in [None, *candidates[pair]]] for *_, pair in settings}
    )
    found: dict[int, list[Row]] = {photo["image_id"]: [] for photo in photos}
    tried = []
    for image_id, region, scene, pair in settings:
        neutral = vectors[pair][0] if label.centred else None
        scores = alignment(unpack(region["whole"])[0], vectors[pair][1:], neutral, label.scale)
        suggestions = [
            {
                "name": name,
                "file_name": records[image_id]["file_name"],
                "region": region["box"],
                "context": region["context"],
                "scene": scene["name"],
                "scene_score": scene["score"],
                "object_score": score,
            }
            for name, score in zip(candidates[pair], scores.tolist(), strict=True)
        ]
        tried += suggestions
        found[image_id] += [suggestions[position] for position in plausible_objects(scores, label.beta).tolist()]
    rows = [{"image_id": image_id, "suggestions": suggestions} for image_id, suggestions in found.items()]
    storage.write_rows(storage.shard_path(folder, shard), rows, OBJECTS)
    seen = _look_everywhere(label, candidates, photos, files) if label.pool == "dataset" and photos else {}
    return tried, sum(map(len, found.values())), seen


def _look_everywhere(
    label: LabelConfig, candidates: dict[Pair, list[str]], photos: list[Row], files: ModelFiles
) -> dict[str, float]:
    """Eq. 9 on whole photos, in each name's commonest scene: a name that one photo prompts may be in another."""
    scenes = {name: scene for (_, scene), names in reversed(candidates.items()) for name in names}
    vectors = shared_clip(files).embed_groups(
        {name: [object_sentence((), each, scene) for each in (None, name)] for name, scene in scenes.items()}
    )
    wholes = torch.cat([unpack(photo["regions"][0]["whole"]) for photo in photos]).T
    return {
        name: float(alignment(wholes, pair[1:], pair[0] if label.centred else None, label.scale).max())
        for name, pair in vectors.items()
    }
