"""The pool of names: the user's, the rivals, and the discovered names that the photos bear out."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial

import numpy as np
import torch

from bfdet_ray.config import Config
from bfdet_ray.data.names import BACKGROUND_WORDS, name_key, singular, without
from bfdet_ray.errors import NoLabels
from bfdet_ray.labelling.embedding import kept_vectors
from bfdet_ray.labelling.models import Models
from bfdet_ray.labelling.pool import Pool
from bfdet_ray.labelling.survey import Survey, survey_names
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import on_worker
from bfdet_ray.runtime.storage import Row

# The survey compares every pair of names.
MOST_CANDIDATES = 4000
# A name that the LLM gave only once must be one word, and needs this many times the usual score.
LONE_FACTOR = 1.4
# With this share of its score on annotated boxes, a name is another word for a known class.
ANNOTATED_SHARE = 0.5
# Fewer boxes than this may all lie in larger objects by chance.
FEWEST_PARTS = 8


def build_vocabulary(
    run: Run,
    index: Stage,
    regions: Stage,
    discovery: tuple[Stage, Stage] | None,
    known: list[str],
    models: Models,
    folder: str,
) -> Row:
    label = run.config.label
    if (least := label.min_name_score) is None:  # Among more photos, a wrong name finds a better box by chance.
        least = round(min(0.35, 0.27 + 0.03 * math.log10(sum(regions.summary["shard_sizes"]))), 2)
    roles = fixed_roles(run.config, known, index.summary["held_out"])
    fixed, mentions = len(roles), discovery[1].summary["mentions"] if discovery else {}
    totals = rank_names(mentions)
    roles |= dict.fromkeys(without(totals, roles)[:MOST_CANDIDATES], "discovered")
    pool = on_worker(run, "embed names", partial(_embed, run.config, models, roles, run.cache))
    gates: list[Row] = []
    dropped: dict[str, str] = {}
    if discovery:
        survey = survey_names(run, index, regions, pool, least)
        lone = np.array([totals.get(name, 0) == 1 for name in pool.names])
        needed = least * np.where(lone, LONE_FACTOR, 1)
        annotated = len(known) if index.summary["annotated"] else 0
        kept, merged = choose_names(survey, fixed, annotated, needed, label.merge_ratio)
        scenes = Counter(scene for _, scene in discovery[0].summary["pairs"])
        # Where most new objects are in annotated ones, those are tables or shelves, and being in one shows nothing.
        is_usual = survey.within[kept[fixed:]].sum() > survey.earned.diagonal()[kept[fixed:]].sum() / 2
        for column in kept[fixed:]:
            name = pool.names[column]
            if reason := no_object(survey, column, scenes[name] >= totals[name], 1 if is_usual else label.part_share):
                # It stays as a rival, or its boxes would take the next best name.
                pool.roles[column], dropped[name] = "background", reason
        pool = pool.only(kept, {pool.names[name]: pool.names[target] for name, target in merged.items()})
        counts = len(mentions), len(kept) - fixed + len(merged), len(kept) - fixed, len(kept) - fixed - len(dropped)
        for step, (gate, value) in enumerate(
            [("min_name_score", least), ("merge_ratio", label.merge_ratio), ("part_share", label.part_share)]
        ):
            gates.append({"gate": f"name ({gate})", "tried": counts[step], "passed": counts[step + 1]})
            if not counts[step + 1] and not label.vocabulary:
                raise NoLabels(
                    f"no labels: none of {counts[step]} new names passed the name gate, label.{gate}={value}"
                )
    pool.write(folder)
    return {"merged": pool.merged, "dropped": dropped, "gates": gates}


def fixed_roles(config: Config, known: list[str], held_out: list[str]) -> dict[str, str]:
    """The names that no LLM gave, each with its role. A known name keeps its spelling when the user asks for it."""
    given = config.label.vocabulary or []
    asked = {name_key(name) for name in given}
    roles = {name: "given" if name_key(name) in asked else "known" for name in known}
    roles |= dict.fromkeys(without(given, known), "given")
    return roles | dict.fromkeys(without(BACKGROUND_WORDS, [*roles, *held_out]), "background")


def rank_names(mentions: dict[str, int]) -> dict[str, int]:
    """Names with how often the LLM gave them, commonest first. A plural counts with its singular, and follows it.

    A phrase that it gave only once is left out: that is where its junk is.
    """
    totals: Counter[str] = Counter()
    for name, count in mentions.items():
        totals[singular(name)] += count
    ranked = sorted(mentions, key=lambda name: (-totals[singular(name)], len(name), name))
    return {name: totals[singular(name)] for name in ranked if totals[singular(name)] > 1 or " " not in name}


def choose_names(
    survey: Survey, fixed: int, annotated: int, needed: np.ndarray, merge_ratio: float
) -> tuple[list[int], dict[int, int]]:
    """The columns that stay, and which of them each merged name joins. Earlier names absorb later ones.

    The first `annotated` columns absorb a name only through their annotations: the detector scores `skis` on
    a snowboard, but nobody annotated it so.
    """
    kept, merged = list(range(fixed)), {}
    for name in range(fixed, len(survey.best)):
        if survey.best[name] <= needed[name]:
            continue
        own, rivals = survey.earned[name, name], kept[annotated:]
        if survey.annotated[name].sum() > ANNOTATED_SHARE * own:
            merged[name] = int(survey.annotated[name].argmax())
        elif survey.earned[name, rivals].max(initial=0) > merge_ratio * own:
            merged[name] = rivals[survey.earned[name, rivals].argmax()]
        else:
            kept.append(name)
    return kept, merged


def no_object(survey: Survey, name: int, given_as_scene: bool, part_share: float) -> str | None:
    """Whether a name is a "scene" or a "part"."""
    own = survey.earned[name, name]
    # A place fills the photo, as a close-up does, but the LLM gives it as a scene more than as an object.
    if given_as_scene and survey.whole[name] > own / 2:
        return "scene"
    return "part" if survey.claims[name] >= FEWEST_PARTS and survey.within[name] / own > part_share + 1e-6 else None


def _embed(config: Config, models: Models, roles: dict[str, str], run_cache: str) -> Pool:
    if models.dense:
        from bfdet_ray.vlm.clip import shared_clip

        clips = [models.dense, *[models.clip] * bool(config.label.effort.crops)]
        vectors = torch.cat([shared_clip(each).embed_names(list(roles)) for each in clips if each], dim=1)
    else:
        vectors = kept_vectors(config, models.detector, list(roles), run_cache)
    return Pool(list(roles), list(roles.values()), vectors.cpu())
