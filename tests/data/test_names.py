import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bfdet_ray.data.names import MAX_NAME_LENGTH, clean, name_key, singular, split_names, without


def test_clean_keeps_the_case_and_drops_what_cannot_be_seen():
    assert clean("\ufeff Cafe\u0301\u00a0\tTa\u200bble\r\n") == "Café Table"


@pytest.mark.parametrize("name", ["Traffic_light ", "TRAFFIC  LIGHT", "_traffic\u00a0light_"])
def test_spellings_share_a_key(name):
    assert name_key(name) == "traffic light"


@pytest.mark.parametrize("names", ["Cat, hot dog,,cat\r\nHot_Dog\n", ["Cat", " hot dog", "", "CAT"]])
def test_split_names_keeps_the_first_spelling_of_each(names):
    assert split_names(names) == ["Cat", "hot dog"]


def test_a_comma_in_a_list_item_is_part_of_the_name():
    assert split_names(["bolt, hex"]) == ["bolt, hex"]


@pytest.mark.parametrize("value", [None, 3, {"cat": 1}, ["cat", 3]])
def test_other_values_are_left_for_validation(value):
    assert split_names(value) is value


def test_a_name_has_a_longest_length():
    assert split_names("x" * MAX_NAME_LENGTH) == ["x" * MAX_NAME_LENGTH]
    with pytest.raises(ValueError, match="over 200 characters"):
        split_names("x" * (MAX_NAME_LENGTH + 1))


@pytest.mark.parametrize(
    "pair",
    [
        *("cat/Cats", "bus/buses", "glass/glasses", "knife/knives", "person/people", "mouse/mice", "tie/ties"),
        *("couch/couches", "ski/skis", "wine glass/wine_glasses", "puppy/puppies", "dress/dresses", "horse/horses"),
        *("vase/vases", "cactus/cactuses", "lens/lenses", "shoe/shoes", "man/men", "cup of tea/cups of tea"),
    ],
)
def test_a_plural_shares_a_key_with_its_singular(pair):
    one, many = pair.split("/")
    assert singular(one) == singular(many)


@pytest.mark.parametrize("pair", ["cat/car", "dog/hot dog", "bra/brass", "cap/cape", "bus/bush"])
def test_different_things_have_different_keys(pair):
    one, other = pair.split("/")
    assert singular(one) != singular(other)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text(max_size=12) | st.lists(st.sampled_from(["s", "of", "in", "a", "men", "-", " ", "|"])).map("".join))
@example("-of-")
@example("| s")
def test_any_text_has_keys(name):
    assert name_key(name_key(name)) == name_key(name)
    assert bool(singular(name)) == bool(name_key(name))


def test_without_compares_keys_and_keeps_the_order():
    assert without(["Zebra", "Hot_Dog", "dog"], ["hot dog"]) == ["Zebra", "dog"]
