"""The paper's two prompts and two sentences.

Small models ramble unless they are shown worked examples. Those here come from far-off trades, and an example
that mentions a held-out name is left out.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

from bfdet_ray.data.names import name_key, singular

Chat = list[dict[str, str]]

SYSTEM = "You answer with a short comma-separated list and nothing else."
SCENE_EXAMPLES = (
    (["anvil", "tongs"], ["workshop", "forge", "factory", "barn", "museum"]),
    (["stethoscope"], ["hospital", "clinic", "pharmacy", "classroom", "laboratory"]),
    (["canoe", "heron"], ["swamp", "lake", "river", "campsite", "harbor"]),
)
OBJECT_EXAMPLES: tuple[tuple[str, list[str], list[str]], ...] = (
    ("workshop", ["anvil"], ["hammer", "tongs", "apron", "bucket", "ladder"]),
    ("swamp", ["canoe"], ["alligator", "frog", "paddle", "turtle", "heron"]),
    ("quarry", [], ["bulldozer", "shovel", "wheelbarrow", "excavator", "drill"]),
)


def scene_chat(context: Sequence[str], n_bg: int, held_out: Sequence[str] = ()) -> Chat:
    """The background prompt. With no context it asks for everyday scenes."""

    def question(names: Sequence[str], count: int) -> str:
        if not names:
            return f"Identify {count} typical background scenes of everyday photos."
        return f"Identify {count} typical background scenes where {_listed(names)} usually appear together."

    examples = [(question(names, len(answer)), answer) for names, answer in SCENE_EXAMPLES]
    return _chat(examples, question(context, n_bg), held_out)


def object_chat(scene: str, context: Sequence[str], n_fr: int, held_out: Sequence[str] = ()) -> Chat:
    """The objects prompt."""

    def question(place: str, names: Sequence[str], count: int) -> str:
        if not names:
            return f"In {place}, list {count} common objects or animals."
        return f"In {place}, list {count} common objects that usually co-occur nearby {_listed(names)}."

    examples = [(question(place, names, len(answer)), answer) for place, names, answer in OBJECT_EXAMPLES]
    return _chat(examples, question(scene, context, n_fr), held_out)


def scene_sentence(context: Sequence[str], scene: str | None) -> str:
    """Eq. 7's text. Without a scene it is the neutral sentence."""
    subject = f"A photo of {_listed(context)}" if context else "A photo"
    return f"{subject} in {scene}." if scene else f"{subject}."


def object_sentence(context: Sequence[str], name: str | None, scene: str) -> str:
    """Eq. 9's text. Without a name it is the neutral sentence."""
    return f"There are {_listed([*context, name or 'things'])} in {scene}."


def _listed(names: Sequence[str]) -> str:
    return " and ".join(name_key(name) for name in names)


@cache
def _stems(text: str) -> str:
    """Text in which a name is found only as whole words, whether singular or plural."""
    return f" {' '.join(map(singular, re.findall(r'[^ ,.]+', name_key(text))))} "


def _chat(examples: Sequence[tuple[str, Sequence[str]]], question: str, held_out: Sequence[str]) -> Chat:
    chat = [{"role": "system", "content": SYSTEM}]
    for asked, names in examples:
        answer = ", ".join(names)
        if not any(_stems(name) in _stems(f"{asked} {answer}") for name in held_out):
            chat += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return [*chat, {"role": "user", "content": question}]
