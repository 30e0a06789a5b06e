"""The pool of names: the user's, the rivals, and the discovered names that the photos bear out."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from bfdet_ray.config import Config, LabelConfig
from bfdet_ray.data.names import BACKGROUND_WORDS, name_key, singular, without
from bfdet_ray.detectors import load_detector
from bfdet_ray.errors import BFDetError
from bfdet_ray.labelling.pool import Pool, score_boxes
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_shards, on_worker
from bfdet_ray.runtime.storage import Row

# The survey compares every pair of names.
MOST_CANDIDATES = 4000
# A name claims a box if it scores this much there, and this share of the best name's score.
CLAIM_SCORE, CLAIM_SHARE = 0.15, 0.8


@dataclass
class Survey:
    best: np.ndarray  # [N] each name's best score on a box that it claims
    earned: np.ndarray  # [N, N] the sum of name j's scores on the boxes that name i claims


def build_vocabulary(
    run: Run,
    regions: Stage,
    objects: Stage | None,
    known: list[str],
    weights: ModelFiles,
    clip: ModelFiles | None,
    folder: str,
) -> Row:
    label = run.config.label
    roles = fixed_roles(run.config, known)
    fixed, mentions = len(roles), objects.summary["mentions"] if objects else {}
    roles |= dict.fromkeys(without(rank_names(mentions, label.min_mentions), roles)[:MOST_CANDIDATES], "discovered")
    pool = on_worker(run, "embed names", partial(_embed, run.config, weights, clip, roles))
    gates = []
    if objects:
        survey = Survey(np.zeros(len(roles)), np.zeros((len(roles), len(roles))))
        for columns, best, earned in map_shards(run, "survey names", regions, partial(_survey, label, regions, pool)):
            survey.best[columns] = np.maximum(survey.best[columns], best)
            survey.earned[columns] += earned
        kept, merged = choose_names(survey, fixed, label.min_name_score, label.merge_ratio)
        pool = pool.only(kept, {pool.names[name]: pool.names[target] for name, target in merged.items()})
        counts = len(mentions), len(roles) - fixed, len(kept) - fixed + len(merged), len(kept) - fixed
        for step, gate in enumerate(("min_mentions", "min_name_score", "merge_ratio")):
            gates.append({"gate": f"name ({gate})", "tried": counts[step], "passed": counts[step + 1]})
            if not counts[step + 1] and not label.vocabulary:
                raise BFDetError(
                    f"no labels: none of {counts[step]} new names passed the gate label.{gate}={getattr(label, gate)}"
                )
    pool.write(folder)
    return {"discovered": pool.names[fixed:], "merged": pool.merged, "gates": gates}


def fixed_roles(config: Config, known: list[str]) -> dict[str, str]:
    """The names that no LLM gave, each with its role. A known name keeps its spelling when the user asks for it."""
    given = config.label.vocabulary or []
    asked = {name_key(name) for name in given}
    roles = {name: "given" if name_key(name) in asked else "known" for name in known}
    roles |= dict.fromkeys(without(given, known), "given")
    return roles | dict.fromkeys(without(BACKGROUND_WORDS, [*roles, *config.data.novel]), "background")


def rank_names(mentions: dict[str, int], least: int) -> list[str]:
    """The names that the LLM gave `least` times or more, commonest first. A plural counts with its singular."""
    totals: Counter[str] = Counter()
    for name, count in mentions.items():
        totals[singular(name)] += count
    common = [name for name in mentions if totals[singular(name)] >= least]
    return sorted(common, key=lambda name: (-totals[singular(name)], len(name), name))


def choose_names(survey: Survey, fixed: int, min_score: float, merge_ratio: float) -> tuple[list[int], dict[int, int]]:
    """The columns that stay, and which of them each merged name joins. Earlier names absorb later ones."""
    kept, merged = list(range(fixed)), {}
    for name in range(fixed, len(survey.best)):
        if survey.best[name] < min_score:
            continue
        rival = kept[int(survey.earned[name, kept].argmax())]
        if survey.earned[name, rival] > merge_ratio * survey.earned[name, name]:
            merged[name] = rival
        else:
            kept.append(name)
    return kept, merged


def _embed(config: Config, weights: ModelFiles, clip: ModelFiles | None, roles: dict[str, str]) -> Pool:
    if clip and config.label.matcher == "clip":
        from bfdet_ray.vlm.clip import shared_clip

        vectors = shared_clip(clip.folder).embed_names(list(roles))
    else:
        vectors = load_detector(config.detector.kind, weights.folder, config.precision).embed_names(list(roles))
    return Pool(list(roles), list(roles.values()), vectors.cpu())


def _survey(label: LabelConfig, regions: Stage, pool: Pool, shard: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The names that claim a box in this shard, with their rows of the survey."""
    found = [score_boxes(photo, pool.vectors, label)[2].numpy() for photo in regions.rows(shard)]
    scores = np.concatenate([np.zeros((0, len(pool.names)), np.float32), *found])
    claims = (scores > min(CLAIM_SCORE, label.min_name_score)) & (scores >= CLAIM_SHARE * scores.max(1, keepdims=True))
    boxes, columns = claims.any(1), claims.any(0).nonzero()[0]
    scores, claims = scores[boxes], claims[boxes][:, columns]
    return columns, (scores[:, columns] * claims).max(0, initial=0), claims.T.astype(np.float32) @ scores
