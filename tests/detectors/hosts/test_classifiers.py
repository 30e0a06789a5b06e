import math

import numpy as np
import pytest
import torch
from pytest import approx

from bfdet_ray.detectors.hosts.classifiers import federated_columns
from tests.detectors.hosts.plain import bce, cosine, mean, sigmoid, softmax, unit, units
from tests.tiny import WIDTH

CLASSES, BACKGROUND = [0, 3, 2, 3, 3, 1], 3
FPN = {"kind": "mask_rcnn_fpn"}
SIGMOID = [
    ({"name": "base"}, 50, 0),
    ({"name": "base", "variant": "lvis"}, 50, 0),
    ({"name": "detic"}, 50, 0),
    ({"name": "vldet"}, 50, 0),
    ({"name": "baron", "captioned": True}, 25, -20),
]


def softmaxes(host, vectors, names, scale):
    """Each region's probabilities, with the background's last. Only RegionCLIP's background vector is zero."""
    rows = []
    for vector in vectors:
        background = 0 if host.blueprint.host == "regionclip" else cosine(vector, host.background)
        rows.append(softmax([scale * cosine(vector, name) for name in names] + [scale * background]))
    return rows


@pytest.mark.parametrize(("settings", "scale", "bias"), SIGMOID)
def test_a_sigmoid_host_sums_bce_over_classes_and_averages_over_regions(build, settings, scale, bias):
    host, vectors, known = build(**settings), units(6), units(3)
    logits = [[scale * cosine(vector, name) + bias for name in known] for vector in vectors]
    expected = mean(sum(bce(row[c], c == own) for c in range(3)) for row, own in zip(logits, CLASSES, strict=True))
    assert host.class_loss(vectors, torch.tensor(CLASSES), known).item() == approx(expected, rel=1e-4)
    assert host.probabilities(vectors, known).detach().numpy() == approx(np.vectorize(sigmoid)(logits), 1e-3, 0)


@pytest.mark.parametrize(
    ("settings", "scale", "test_scale", "background_weight", "focal_power"),
    [
        ({"name": "regionclip"}, 100, 100, 0.2, 0.5),
        ({"name": "regionclip", "variant": "lvis"}, 100, 100, 0.8, 0),
        ({"name": "vild", "base": True, **FPN}, 100, 100, 1, 0),
        ({"name": "baron"}, 50, 50, 1, 0),
        ({"name": "baron", **FPN}, 50, 50, 0.7, 0),
        ({"name": "baron", "variant": "lvis", **FPN}, 100, 100 / 0.7, 1, 0),
    ],
)
def test_a_softmax_host_has_its_scale_and_weights(build, settings, scale, test_scale, background_weight, focal_power):
    # Names close together keep the probabilities away from 0 and 1, where the focal factor would not show.
    host, vectors, known = build(**settings), units(6), torch.nn.functional.normalize(units(1) + units(3) / 20)
    chances = [row[own] for row, own in zip(softmaxes(host, vectors, known, scale), CLASSES, strict=True)]
    weights = [background_weight if own == BACKGROUND else 1 for own in CLASSES]
    total = sum(-weight * (1 - p) ** focal_power * math.log(p) for p, weight in zip(chances, weights, strict=True))
    count = sum(weights) if settings == {"name": "regionclip", "variant": "lvis"} else len(CLASSES)
    assert host.class_loss(vectors, torch.tensor(CLASSES), known).item() == approx(total / count, rel=1e-4)
    names = torch.cat([known, units(2)])
    expected = np.array(softmaxes(host, vectors, names, test_scale))[:, :-1]
    assert host.probabilities(vectors, names).detach().numpy() == approx(expected, rel=1e-3, abs=1e-30)


@pytest.mark.parametrize("variant", ["coco", "lvis"])
@pytest.mark.parametrize("name", ["base", "regionclip", "baron"])
def test_no_regions_give_no_loss(build, name, variant):
    host = build(name, variant)
    vectors = host.embed(host.projection(8)(torch.zeros(0, 8)))
    assert host.class_loss(vectors, torch.zeros(0, dtype=torch.long), units(3)).item() == 0


def test_the_focal_factor_has_a_gradient_where_a_region_is_certain(build):
    known = torch.eye(3, WIDTH)
    vectors = known.clone().requires_grad_()
    build("regionclip").class_loss(vectors, torch.arange(3), known).backward()
    assert vectors.grad.isfinite().all()


@pytest.mark.parametrize(("variant", "columns"), [("coco", 80), ("lvis", 50)])
def test_only_lvis_limits_the_loss_to_fifty_classes(build, variant, columns):
    host = build("base", variant, known=[f"class {number}" for number in range(80)], image_counts=[9] * 80)
    vectors, known, classes = units(3), units(80).requires_grad_(), [7, 80, 79]
    loss = host.class_loss(vectors, torch.tensor(classes), known)
    loss.backward()
    used = known.grad.any(1).nonzero()[:, 0].tolist()
    assert len(used) == columns and {7, 79} <= set(used)
    expected = mean(sum(bce(50 * cosine(vectors[r], known[c]), c == classes[r]) for c in used) for r in range(3))
    assert loss.item() == approx(expected, rel=1e-4)


def test_absent_classes_are_drawn_by_the_root_of_their_image_count():
    torch.manual_seed(0)
    counts, present = torch.tensor([1.0, 1, 4, 49, 0]), torch.tensor([0, 5, 0])
    drawn = torch.stack([federated_columns(present, counts, 2) for _ in range(2000)])
    assert drawn.float().mean(0).tolist() == approx([1, 0.1, 0.2, 0.7, 0], abs=0.03)
    assert federated_columns(present, counts).tolist() == [True, True, True, True, False]


def test_every_class_that_is_present_counts_even_beyond_fifty():
    assert federated_columns(torch.arange(60), torch.ones(80)).tolist() == [True] * 60 + [False] * 20


def test_detic_s_prompt_is_a_and_the_name(build, reader):
    expected = np.array([unit(reader.sentence(text)) for text in ("a zebra", "a traffic light")])
    assert build("detic").embed_names(["zebra", "traffic light"]).numpy() == approx(expected, abs=1e-5)


def test_several_prompts_are_averaged_at_unit_length(build, reader):
    host = build("vild", base=True)
    expected = [unit(sum(unit(reader.sentence(prompt.format(name))) for prompt in host.prompts)) for name in "ab"]
    assert host.embed_names(["a", "b"]).numpy() == approx(np.array(expected), abs=1e-5)


@pytest.mark.parametrize(("variant", "expected"), [("coco", [0.25, 0.09, 0.5, 0.1]), ("lvis", [1, 0.6, 0, 0])])
def test_regionclip_takes_the_root_of_probability_times_logit_on_lvis(build, variant, expected):
    host, scores, logits = build("regionclip", variant), torch.tensor([[0.25, 0.09], [0.5, 0.1]]), torch.tensor([4, -1])
    assert host.rescore(scores, None, [], logits, None).flatten().tolist() == approx(expected)
    assert host.soft_nms_sigma == 0.5
