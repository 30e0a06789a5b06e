import re

import pytest

from bfdet_ray.data.names import BACKGROUND_WORDS, EVERYDAY_NAMES
from bfdet_ray.method.prompts import (
    OBJECT_EXAMPLES,
    SCENE_EXAMPLES,
    object_chat,
    object_sentence,
    scene_chat,
    scene_sentence,
)

NOVEL = (
    *("airplane", "bus", "cat", "dog", "cow", "elephant", "umbrella", "tie", "snowboard", "skateboard"),
    *("cup", "knife", "cake", "couch", "keyboard", "sink", "scissors"),
)
EXAMPLE_WORDS = sorted(
    {word for names, answer in SCENE_EXAMPLES for word in names + answer}
    | {word for place, names, answer in OBJECT_EXAMPLES for word in [place, *names, *answer]}
)


def chats(held_out=()):
    return scene_chat([], 5, held_out), object_chat("park", [], 5, held_out)


def examples(held_out=()):
    """The text of each worked example, question and answer together."""
    pairs = [pair for chat in chats(held_out) for pair in zip(chat[1:-1:2], chat[2::2], strict=True)]
    return [f"{asked['content']} {answer['content']}" for asked, answer in pairs]


def other_number(word):
    return word.removesuffix("s") if word.endswith("s") else re.sub("(?<=[^aeiou])y$", "ie", word) + "s"


def test_no_novel_name_is_built_in():
    texts = [message["content"] for chat in chats() for message in chat]
    texts += [scene_sentence([], None), object_sentence([], None, "park"), *EVERYDAY_NAMES, *BACKGROUND_WORDS]
    assert not re.findall(rf"\b(?:{'|'.join(NOVEL)}|knives|scissor)(?:e?s)?\b", " ".join(texts).lower())
    assert chats(NOVEL) == chats()


@pytest.mark.parametrize("spell", [str, str.upper, other_number])
def test_a_held_out_word_removes_exactly_the_examples_that_use_it(spell):
    for word in EXAMPLE_WORDS:
        expected = [text for text in examples() if not re.search(rf"\b{word}\b", text)]
        assert len(expected) < len(examples())
        assert examples([spell(word)]) == expected, spell(word)


def test_part_of_a_word_or_of_a_name_removes_nothing():
    assert examples(["ham", "bar", "sea turtle"]) == examples()


def test_a_chat_without_examples_still_asks_its_question():
    assert scene_chat([], 5, EXAMPLE_WORDS) == [chats()[0][0], chats()[0][-1]]


def test_questions():
    assert [message["role"] for message in chats()[0]] == ["system", *["user", "assistant"] * 3, "user"]
    assert scene_chat(["Dining_Table", "fork"], 4)[-1]["content"] == (
        "Identify 4 typical background scenes where dining table and fork usually appear together."
    )
    assert object_chat("kitchen", ["oven"], 7)[-1]["content"] == (
        "In kitchen, list 7 common objects that usually co-occur nearby oven."
    )


def test_a_neutral_sentence_differs_only_by_the_word_on_trial():
    assert scene_sentence(["oven", "bowl"], "kitchen") == "A photo of oven and bowl in kitchen."
    assert scene_sentence(["oven", "bowl"], None) == "A photo of oven and bowl."
    assert scene_sentence([], "kitchen") == "A photo in kitchen."
    assert object_sentence(["oven"], "pan", "kitchen") == "There are oven and pan in kitchen."
    assert object_sentence(["oven"], None, "kitchen") == "There are oven and things in kitchen."
