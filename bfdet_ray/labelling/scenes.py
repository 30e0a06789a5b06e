"""Scenes: the LLM proposes them for each distinct context, and CLIP checks them in each region (Eq. 7-8)."""

from __future__ import annotations

from collections import defaultdict
from fractions import Fraction
from functools import partial

from bfdet_ray.config import LabelConfig
from bfdet_ray.data.names import name_key
from bfdet_ray.errors import NoLabels
from bfdet_ray.labelling.packing import unpack
from bfdet_ray.labelling.tables import SCENES
from bfdet_ray.llm.client import NameClient
from bfdet_ray.method.prompts import scene_chat, scene_sentence
from bfdet_ray.method.scenes import alignment, reliable_scenes
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_shards
from bfdet_ray.runtime.storage import Row
from bfdet_ray.vlm.clip import shared_clip

Context = tuple[str, ...]
# A few photos need more scenes each, or the LLM is asked too little to find their objects.
FEWEST_SCENES = 60
# What stands in a scene's place without scene reasoning.
NO_SCENE = "a photo"


def ask_scenes(
    run: Run, regions: Stage, known: list[str], held_out: list[str], llm: NameClient
) -> dict[Context, list[str]]:
    """Candidate scenes by context. The empty context has them all, so a folder with no known object has scenes too."""
    label = run.config.label
    contexts = sorted({(), *((name,) for name in known), *map(tuple, regions.summary["contexts"])})
    if label.scene_choice == "none":
        return {context: [NO_SCENE] for context in contexts}
    chats = [scene_chat(context, label.n_bg, held_out) for context in contexts]
    answers = dict(zip(contexts, map(list, llm.ask("ask scenes", chats, label.n_q, label.n_bg)), strict=True))
    # A second round leaves the whole photos' scenes as they were.
    added = set(map(tuple, regions.summary.get("added", [])))
    answers[()] = sorted({scene for context, scenes in answers.items() if context not in added for scene in scenes})
    # Small models echo the question, and a known object is not a place.
    objects, given = {name_key(name) for name in known}, [name_key(scene) for scene in label.scenes]
    candidates = {
        context: list(dict.fromkeys([*given, *(scene for scene in scenes if scene not in objects)]))
        for context, scenes in answers.items()
    }
    if label.scene_choice == "wrong":  # A context's own scenes are all plausible.
        candidates = dict.fromkeys(candidates, candidates[()])
    if not candidates[()]:
        raise NoLabels("no labels: the LLM gave no usable scene; check llm.model and llm.max_tokens")
    return candidates


def find_scenes(
    run: Run, regions: Stage, known: list[str], held_out: list[str], llm: NameClient, clip: ModelFiles, folder: str
) -> Row:
    """The summary lists each pair of a context and a scene that some region chose, commonest first."""
    candidates = ask_scenes(run, regions, known, held_out, llm)
    pairs: defaultdict[tuple[Context, str], Fraction] = defaultdict(Fraction)
    tried = passed = 0
    for shard_pairs, shard_tried in map_shards(
        run, "check scenes", regions, partial(_check, run.config.label, regions, candidates, clip, folder), folder
    ):
        for (context, scene), rank in shard_pairs:
            # Exact, so that the order in which shards finish breaks no tie.
            pairs[tuple(context), scene] += Fraction(1, rank)
        tried, passed = tried + shard_tried, passed + len(shard_pairs)
    if not passed:
        raise NoLabels(f"no labels: none of {tried} scenes passed the scene gate, label.alpha={run.config.label.alpha}")
    ranked = sorted(pairs, key=lambda pair: (-pairs[pair], pair))
    return {"pairs": ranked, "gates": [{"gate": "scene (alpha)", "tried": tried, "passed": passed}]}


def _check(
    label: LabelConfig, regions: Stage, candidates: dict[Context, list[str]], files: ModelFiles, folder: str, shard: int
) -> tuple[list[tuple[tuple[Context, str], int]], int]:
    clip, photos = shared_clip(files), regions.rows(shard, ["image_id", "regions"])
    contexts = {tuple(region["context"]) for photo in photos for region in photo["regions"]}
    # Every context has every scene to be wrong about, which would be too many sentences.
    named = {context: () if label.scene_choice == "wrong" else context for context in contexts}
    vectors = clip.embed_groups(
        {key: [scene_sentence(named[key], scene) for scene in [None, *candidates[key]]] for key in contexts}
    )
    most = label.max_scenes or max(2, FEWEST_SCENES // sum(regions.summary["shard_sizes"]))
    rows, pairs, tried = [], [], 0
    for photo in photos:
        chosen = []
        for region in photo["regions"]:
            context = tuple(region["context"])
            neutral = vectors[context][0] if label.centred else None
            seen = unpack(region["whole" if label.scene_choice == "unmasked" else "masked"])[0]
            scores = alignment(seen, vectors[context][1:], neutral, label.scale)
            if label.scene_choice in ("wrong", "none"):
                kept = scores.argsort(stable=True)[:most].tolist()
            else:
                kept = reliable_scenes(scores, label.alpha, most).tolist()
            chosen.append([{"name": candidates[context][index], "score": float(scores[index])} for index in kept])
            pairs += [((context, scene["name"]), rank) for rank, scene in enumerate(chosen[-1], 1)]
            tried += len(scores)
        rows.append({"image_id": photo["image_id"], "scenes": chosen})
    storage.write_rows(storage.shard_path(folder, shard), rows, SCENES)
    return pairs, tried
