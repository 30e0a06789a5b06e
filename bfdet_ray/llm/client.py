"""Asks the LLM for lists of names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bfdet_ray.llm.answers import parse_names
from bfdet_ray.llm.asking import Asker, Form
from bfdet_ray.method.prompts import Chat


class NameClient(Asker):
    def ask(self, title: str, chats: Sequence[Chat], samples: int, most: int) -> list[Counter[str]]:
        """For each chat, how many of `samples` answers gave each name. An answer gives `most` names at most."""
        form = Form(lambda reply: ", ".join(parse_names(reply, self.config.max_tokens)), samples)
        return [
            Counter(name for reply in replies for name in parse_names(reply, most))
            for replies in self.replies(title, chats, form)
        ]
