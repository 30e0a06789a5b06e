from itertools import permutations

import pytest
from open_clip import OPENAI_IMAGENET_TEMPLATES
from pytest import approx
from torch.nn.functional import normalize

from bfdet_ray.detectors.lessons import Group
from tests.detectors.hosts.plain import WHOLE, FakeRegions, bce, cosine, mean, numbers, target

NOUNS = ["Cat", "zebra", "traffic_light", "kite"]
CAPTIONS = ["a cat on a zebra", "a zebra at the lights", "an empty sky"]
# Each is larger than all before it, so the largest of the best n is the nth.
GROWING = [[0, 0, 10 + rank, 50] for rank in range(140)]


def weak_group(labels, captions=(None,) * 3, **more):
    targets = [target(labels=a, captions=(b, "unused") if b else ()) for a, b in zip(labels, captions, strict=True)]
    return Group(targets, weak=True, **more)


def caption_loss(regions, reader, own, captions, negative_weight):
    """`own` maps images to their captions."""
    total, vectors = 0, {caption: reader.sentence(caption) for caption in captions}
    for stage in range(regions.stages):
        for image in own:
            for caption, vector in vectors.items():
                loss = bce(50 * cosine(regions.feature(image, WHOLE, stage), vector), caption == own[image])
                total += loss if caption == own[image] else negative_weight * loss
    return 0.1 * total / len(own)


@pytest.mark.parametrize(("variant", "top", "stages"), [("coco", 32, 1), ("lvis", 128, 3)])
def test_detic_gives_each_label_to_the_largest_of_the_best_proposals(build, reader, variant, top, stages):
    host = build("detic", variant, weak_names=NOUNS)
    regions = FakeRegions([GROWING, GROWING[::-1], GROWING], stages=stages)
    columns = {name: reader.sentence(f"a {name}") for name in ("cat", "dog", "cup", "zebra", "traffic light", "kite")}
    total = 0
    for stage in range(stages):
        for image, box, labels in [(0, GROWING[top - 1], ["cat", "zebra"]), (1, GROWING[-1], ["traffic light"])]:
            logits = {name: 50 * cosine(regions.feature(image, box, stage), columns[name]) for name in columns}
            total += mean(sum(bce(logits[name], name == label) for name in logits) for label in labels)
    group = weak_group([("Cat", "zebra"), ("traffic_light",), ()])
    assert numbers(host.further_losses(regions, group, None)) == approx({"max_size": 0.1 * total / 3}, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "variant", "negative_weight", "elsewhere"),
    [
        ("detic", "coco", 1, ["another group's"]),
        ("detic", "lvis", 0.125, ["another group's"]),
        ("vldet", "coco", 1, []),
        ("vldet", "lvis", 1, []),
    ],
)
def test_the_whole_image_learns_its_caption(build, reader, name, variant, negative_weight, elsewhere):
    host, regions = build(name, variant, weak_names=NOUNS), FakeRegions([GROWING[:3]] * 3, stages=2)
    group = weak_group([()] * 3, CAPTIONS, step_captions=("another group's", *CAPTIONS))
    expected = caption_loss(regions, reader, dict(enumerate(CAPTIONS)), CAPTIONS + elsewhere, negative_weight)
    assert host.further_losses(regions, group, None)["caption"].item() == approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["detic", "vldet"])
def test_captions_may_be_shared_or_missing_and_hold_no_nouns(build, reader, name):
    regions, group = FakeRegions([GROWING[:3]] * 3), weak_group([()] * 3, [None, "a view", "a view"])
    losses = numbers(build(name).further_losses(regions, group, None))
    assert losses.pop("caption") == approx(
        caption_loss(regions, reader, {1: "a view", 2: "a view"}, ["a view"], 1), 1e-3
    )
    assert list(losses.values()) == [0]


@pytest.mark.parametrize(("backbone", "top", "weight", "stages"), [("resnet50", 32, 0.01, 1), ("swin_b", 5, 0.05, 3)])
def test_vldet_matches_nouns_to_proposals_one_to_one(build, reader, backbone, top, weight, stages):
    host = build("vldet", backbone=backbone, weak_names=NOUNS)
    regions = FakeRegions([GROWING, GROWING, GROWING[:1]], stages=stages)
    labels = [("Cat", "zebra"), ("zebra",), ("zebra", "traffic_light")]
    vectors = {
        noun: sum(normalize(reader.sentence(each(noun.replace("_", " "))), dim=0) for each in OPENAI_IMAGENET_TEMPLATES)
        for noun in ("Cat", "zebra", "traffic_light")
    }
    # Both of the first image's nouns like the same proposal best.
    regions.feature(0, GROWING[2]).copy_(vectors["Cat"] + vectors["zebra"])
    total = 0
    for stage in range(stages):
        for image, own in enumerate(labels):
            features = [regions.feature(image, box, stage) for box in regions.boxes[image][:top]]
            logits = [{noun: 50 * cosine(feature, vectors[noun]) for noun in vectors} for feature in features]
            count = min(len(own), len(logits))
            ways = [list(zip(a, b, strict=True)) for a in permutations(logits, count) for b in permutations(own, count)]
            for row, noun in max(ways, key=lambda way: sum(row[noun] for row, noun in way)):
                total += bce(row[noun], True) + sum(bce(row[other], False) for other in vectors if other not in own)
    losses = host.further_losses(regions, weak_group(labels), None)
    assert numbers(losses) == approx({"matching": weight * total / 3}, rel=1e-4)


@pytest.mark.parametrize("name", ["base", "detic", "vldet", "regionclip", "baron"])
def test_box_images_give_no_weak_loss(build, name):
    host, group = build(name, captioned=True, weak_names=NOUNS), Group([target(labels=("kite",), captions=("a kite",))])
    assert host.further_losses(FakeRegions([GROWING]), group, None) == {}
