import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bfdet_ray.data.nouns import NounFinder, derive_nouns, read_nouns
from bfdet_ray.errors import BFDetError

NOUNS = ["dog", "Hot_Dog", "cat", "bus", "knife", "person", "skis", "glass", "glasses", "T-shirt", "hi"]


@pytest.mark.parametrize(
    ("caption", "found"),
    [
        ("Two HOT DOGS and the dog's bowl.", ["Hot_Dog", "dog"]),
        ("It is hot, dogs say; a hot-dog", ["dog", "Hot_Dog"]),
        ("cattle, a bobcat and his business", []),
        ("people with knives on buses, one ski", ["person", "knife", "bus", "skis"]),
        ("glasses, a glass and t shirts", ["glasses", "glass", "T-shirt"]),
    ],
)
def test_whole_nouns_are_found_in_either_number(caption, found):
    assert list(NounFinder(NOUNS).find(caption)) == found


def test_nouns_are_derived_without_verbs_or_adjectives():
    captions = [
        "A brown dog sits on the table.",
        "The dog is near a red and white bus",
        "A man riding in the bus with scissors.",
        "A dog with a hot dog",
        "Two dogs sit beside a hot dog.",
    ]
    assert derive_nouns(captions) == ["dog", "bus", "hot dog", "scissors", "table"]
    assert derive_nouns(captions[::-1]) == derive_nouns(captions)


def test_a_large_collection_needs_a_noun_more_than_once():
    assert derive_nouns(["a cat"] * 1000 + ["a typoo"]) == ["cat"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(["a", "on", "dogs", "bus", "."]) | st.text(max_size=4)).map(" ".join)))
def test_any_text_gives_distinct_nouns_that_are_found_again(captions):
    nouns = derive_nouns(captions)
    assert len(set(nouns)) == len(nouns)
    assert all(list(NounFinder(nouns).find(noun)) == [noun] for noun in nouns)


def test_a_noun_file_as_notepad_saves_it(tmp_path):
    (tmp_path / "nouns.txt").write_bytes("\ufeffcafé\r\n\r\n hot  dog \r\nCafé".encode())
    assert read_nouns(f"{tmp_path}/nouns.txt") == ["café", "hot dog"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [(None, "does not exist"), (b"\n", "no nouns"), (b"caf\xe9", "not UTF-8"), (b"a" * 999, "each line")],
)
def test_a_bad_noun_file_is_named(tmp_path, content, problem):
    if content:
        (tmp_path / "nouns.txt").write_bytes(content)
    with pytest.raises(BFDetError, match=rf"nouns\.txt.*{problem}"):
        read_nouns(f"{tmp_path}/nouns.txt")
