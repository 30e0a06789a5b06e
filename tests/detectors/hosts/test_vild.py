import numpy as np
import pytest
import torch
from pytest import approx

from bfdet_ray.detectors.lessons import Course, Group
from bfdet_ray.detectors.protocol import Vocabulary
from tests.detectors.hosts.plain import KNOWN, FakeRegions, as_boxes, cosine, mean, softmax, target, unit, units
from tests.tiny import WIDTH

BOXES = [[[0, 0, 10, 10], [5, 5, 40, 30]], [], [[1, 2, 30, 40]]]


@pytest.fixture
def head(build):
    return torch.nn.Linear(WIDTH, WIDTH, bias=False)


def students(head, regions):
    return [head(regions.feature(image, box)) for image, boxes in enumerate(BOXES) for box in boxes]


def test_distillation_is_half_the_l1_of_unit_vectors_and_reaches_only_the_second_head(build, head):
    host, regions, teachers = build("vild", head=head), FakeRegions(BOXES), 3 * units(3)
    parts = zip(BOXES, [teachers[:2], None, teachers[2:]], strict=True)
    group = Group([target(teacher_boxes=as_boxes(boxes), teacher_vectors=vectors) for boxes, vectors in parts])
    loss = host.further_losses(regions, group, None)["distillation"]
    distances = [sum(abs(unit(a) - unit(b))) for a, b in zip(students(head, regions), teachers, strict=True)]
    assert loss.item() == approx(0.5 * mean(distances), rel=1e-5)
    loss.backward()
    assert head.weight.grad is None and host.student[1].weight.grad.any()
    assert host.further_losses(regions, Group([target()] * 3), None) == {}


def test_each_head_has_two_thirds_of_the_say_on_its_own_classes(build, head):
    host, regions, scores = build("vild", head=head), FakeRegions(BOXES), torch.rand(3, 3)
    vocabulary = Vocabulary(units(3), torch.tensor([True, False, True]))
    expected = []
    for text, student in zip(scores.tolist(), students(head, regions), strict=True):
        distilled = softmax([100 * cosine(student, name) for name in vocabulary.vectors])
        expected.append([(text[c] * distilled[c] * (distilled[c] if c == 1 else text[c])) ** (1 / 3) for c in range(3)])
    merged = host.rescore(scores, regions, list(map(as_boxes, BOXES)), None, vocabulary)
    assert merged.detach().numpy() == approx(np.array(expected), rel=1e-3)


def test_the_second_head_starts_once_from_the_base_detector_s_and_has_no_say_before(build, head):
    host, scores = build("vild", head=head, base=True), torch.rand(2, 3)
    assert host.rescore(scores, None, [], None, None) is scores
    for value in (1, 2):
        torch.nn.init.constant_(head.weight, value)
        host.begin(Course(KNOWN))
        assert (host.student[1].weight == 1).all()
