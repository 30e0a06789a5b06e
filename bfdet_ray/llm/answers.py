"""From an LLM's reply to names that are safe to use."""

from __future__ import annotations

import re

from bfdet_ray.data.names import name_key

MAX_WORDS = 3
MAX_LENGTH = 40
_THOUGHT = re.compile(r"(?s)^.*</think>|<think>.*$")
_FENCE = re.compile(r"```\w*")
# Up to the first colon, unless that is in a list's first item, where a description follows it and not a name.
_INTRODUCTION = re.compile(r"(?i)^(?!\d+[.)]|[-*•] )(?:(?:sure|okay|certainly|of course),)?[^,\n]*:")
_DESCRIPTION = re.compile(r"(?m)^((?:\d+[.)]|[-*•] )[^:,\n]*):.*$")
_ORNAMENT = re.compile(r"^(?:\d+[.)]\s*|[-*•\"'\[{\s]+|(?:and|or|an?|the|some)\s+)+|[*\"'\]}.!\s]+$")
_NAME = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_NOT_NAMES = {"etc", "none", "null", "nothing", "other", "others", "object", "objects", "thing", "things", "item"}
_NOT_IN_NAMES = {"i", "i'm", "you", "is", "are", "sorry", "sure", "here", "cannot", "can't", "usually", "nearby"}


def parse_names(reply: str | None, most: int) -> list[str]:
    """At most `most` distinct names from a list with commas, lines, numbers or JSON. Anything doubtful is dropped."""
    text = _INTRODUCTION.sub("", _FENCE.sub("", _THOUGHT.sub("", reply or "")).strip(" \n{"))
    names = (_ORNAMENT.sub("", name_key(item)) for item in re.split(r"[,;\n]", _DESCRIPTION.sub(r"\1", text)))
    return list(dict.fromkeys(filter(_is_name, names)))[:most]


def _is_name(name: str) -> bool:
    words = name.split()
    return (
        2 <= len(name) <= MAX_LENGTH
        and len(words) <= MAX_WORDS
        and bool(_NAME.fullmatch(name))
        and name not in _NOT_NAMES
        and _NOT_IN_NAMES.isdisjoint(words)
    )
