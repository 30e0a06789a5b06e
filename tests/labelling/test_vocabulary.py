import numpy as np

from bfdet_ray import load_config
from bfdet_ray.labelling.survey import Survey
from bfdet_ray.labelling.vocabulary import choose_names, fixed_roles, no_object, rank_names


def test_names_rank_by_mentions_with_plurals_after_their_singular_and_lone_phrases_out():
    ranked = rank_names({"cows": 3, "cow": 1, "gate": 2, "moth": 1, "apple lady": 1, "ice cream": 2})
    assert list(ranked.items()) == [("cow", 4), ("cows", 4), ("gate", 2), ("ice cream", 2), ("moth", 1)]


def test_merging_follows_shared_boxes_and_annotations():
    skis, sky, sofa, couch, snowboard, ski, unseen = range(7)
    survey = Survey(np.array([1, 1, 0.9, 0.9, 0.9, 0.9, 0.2]), *np.zeros((3, 7)), np.eye(7), np.zeros((7, 7)))
    survey.earned[couch, sofa] = survey.earned[sofa, couch] = survey.earned[[snowboard, ski], skis] = 0.9
    survey.annotated[[snowboard, ski], skis] = 0.2, 0.8
    needed = np.full(7, 0.35)
    assert choose_names(survey, 2, 1, needed, 0.7) == ([skis, sky, sofa, snowboard], {couch: sofa, ski: skis})
    survey.annotated[:] = 0
    kept, merged = choose_names(survey, 2, 0, needed, 0.7)
    assert merged == {couch: sofa, snowboard: skis, ski: skis} and unseen not in kept


def test_parts_and_places_are_no_objects():
    wheel, tie, rare, kitchen = range(4)
    whole, claims, within = np.array([[0, 0, 0, 0.9], [20, 20, 3, 20], [0.95, 0.8, 1, 0]])
    survey = Survey(np.ones(4), whole, claims, within, np.eye(4), np.zeros((4, 4)))
    assert [no_object(survey, name, True, 0.9) for name in (wheel, tie, rare, kitchen)] == ["part", None, None, "scene"]
    assert no_object(survey, kitchen, False, 0.9) is no_object(survey, rare, False, 1) is None


def test_a_name_that_the_user_asks_for_is_never_a_rival():
    config = load_config(None, ["data.images=x", "label.vocabulary=Grass,person", "data.novel=sky"])
    roles = fixed_roles(config, ["Person", "car"], config.data.novel)
    assert [roles.get(name) for name in ("Person", "car", "Grass", "grass", "sky", "wall")] == [
        *("given", "known", "given", None, None, "background")
    ]
