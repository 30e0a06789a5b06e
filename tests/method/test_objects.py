import torch

from bfdet_ray.method.objects import plausible_objects
from bfdet_ray.method.scenes import alignment


def test_a_name_needs_more_than_beta():
    scores = torch.tensor([0.9, 0.5, 0.1, 0.51])
    assert plausible_objects(scores).tolist() == [0, 3]
    assert plausible_objects(scores, beta=0.8).tolist() == [0]


def test_the_literal_reading_passes_any_positive_cosine_and_centring_does_not():
    region, neutral = torch.tensor([1.0, 0.0]), torch.tensor([0.6, 0.8])
    sentences = torch.tensor([[0.28, 0.96], [0.8, 0.6], [-0.28, 0.96]])
    assert plausible_objects(alignment(region, sentences, None, 1)).tolist() == [0, 1]
    assert plausible_objects(alignment(region, sentences, neutral, 100)).tolist() == [1]


def test_no_candidates():
    assert plausible_objects(torch.zeros(0)).tolist() == []
