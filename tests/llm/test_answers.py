import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bfdet_ray.data.names import name_key
from bfdet_ray.llm.answers import MAX_LENGTH, MAX_WORDS, parse_names

PIECES = [*",;:\n .-*'\"[]{}_<>/", "cat", "Hot Dog", "the ", "and ", "1. ", "é", "<think>", "</think>", "```", "etc"]


@pytest.mark.parametrize(
    "reply",
    [
        "oven, frying pan, apple",
        "Oven; Frying_Pan; APPLE.",
        "an oven, a frying pan, and an apple, etc.",
        "1. Oven\n2) Frying pan\n3. **Apple**",
        "Here are three objects:\r\n\r\n- oven\r\n* frying pan\r\n• apple",
        "Sure, here are three objects: oven, frying pan, apple",
        '["oven", "frying pan", "apple"]',
        '```json\n{\n "objects": ["oven", "frying pan", "apple"]\n}\n```',
        "<think>sink, cup</think>oven, frying pan, apple",
        "sink, cup</think>oven, oven, frying pan, apple",
    ],
)
def test_lists_in_any_form(reply):
    assert parse_names(reply, 9) == ["oven", "frying pan", "apple"]


@pytest.mark.parametrize(
    "reply",
    [
        None,
        "",
        "I'm sorry, I cannot help.",
        "There are many objects in a kitchen",
        "None",
        "<think>oven, pan",
        "42, x, <b>oven</b>, ../oven, " + "x" * (MAX_LENGTH + 1),
    ],
)
def test_anything_doubtful_is_dropped(reply):
    assert parse_names(reply, 9) == []


def test_a_colon_later_in_a_list_loses_only_its_own_item():
    assert parse_names("oven, pan, tool: knife, apple", 9) == ["oven", "pan", "apple"]


def test_names_keep_their_accents_hyphens_and_first_letters():
    names = ["crème brûlée", "t-shirt", "chef's hat", "anvil", "theatre", "orange"]
    assert parse_names(", ".join(names), 9) == names


def test_only_usable_distinct_names_count_towards_the_most():
    assert parse_names("oven, Oven, 42, pan, apple", 2) == ["oven", "pan"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.integers(0, 5))
def test_any_reply_gives_short_clean_names_that_survive_being_stored(reply, most):
    names = parse_names(reply, most)
    assert len(set(names)) == len(names) <= most
    for name in names:
        assert name == name_key(name) and len(name) <= MAX_LENGTH and len(name.split()) <= MAX_WORDS
        assert set(name).isdisjoint("0123456789<>{}/,:\n")
    assert parse_names(", ".join(names), most) == names


def test_a_description_after_a_listed_name_is_not_a_name():
    assert parse_names("1. Cup: a thing, for drinks\n2. Plate: flat", 5) == ["cup", "plate"]
