import math
from itertools import permutations

import numpy as np
import pytest
import torch
from pytest import approx

from bfdet_ray.detectors.lessons import Group
from bfdet_ray.detectors.memory import Memory
from bfdet_ray.runtime.hub import pin
from tests.detectors.hosts.plain import WHOLE, FakeRegions, as_boxes, cosine, mean, numbers, softmax, target, unit
from tests.tiny import WIDTH

# A square that fills the image's height has room for one neighbour, and so has exactly two bags.
SEEDS, NEIGHBOURS = [[0, 0, 100, 100], [100, 0, 200, 100]], [[90, 0, 190, 100], [10, 0, 110, 100]]


def end_step(host):
    for module in host.modules():
        if isinstance(module, Memory):
            module.commit()


def read(reader, regions, image, boxes):
    return reader.words(torch.cat([regions.feature(image, box) for box in boxes]).reshape(-1, WIDTH))


def info_nce(students, teachers, earlier, scale):
    """Items are (vector, what it shows, photo). `earlier` holds the last step's students and teachers."""
    halves = []
    for queries, keys, remembered in [(students, teachers, earlier[1]), (teachers, students, earlier[0])]:
        terms = []
        for query, shown, photo in queries:
            rivals = [key for key in keys if key[1] != shown] + [key for key in remembered if key[2] != photo]
            negatives = [scale * cosine(query, key[0]) for key in rivals]
            positives = [scale * cosine(query, key[0]) for key in keys if key[1] == shown]
            terms += [-math.log(softmax([positive, *negatives])[0]) for positive in positives]
        halves.append(mean(terms))
    return mean(halves)


def pool(patches, left, right):
    """RoIAlign into one bin, over the whole height of patches [D, 7, 7]; `left` and `right` are from 0 to 1."""
    count = math.ceil(7 * (right - left))
    places = [7 * (left + (right - left) * (sample + 0.5) / count) - 0.5 for sample in range(count)]
    return np.array([np.interp(places, range(7), channel.mean(0)).mean() for channel in patches.numpy()])


@pytest.mark.parametrize(
    ("variant", "kind", "words"),
    [("coco", "faster_rcnn_c4", 4), ("coco", "mask_rcnn_fpn", 6), ("lvis", "mask_rcnn_fpn", 4)],
)
def test_a_region_whose_words_are_a_name_s_tokens_has_that_name_s_vector(build, reader, variant, kind, words):
    host, name = build("baron", variant, kind), " ".join(["a", "big", "red", "bus", "at", "night"][:words])
    host.prompts = ("{}",)
    tokens = reader.model.token_embedding(reader.tokenizer([name])[0, 1 : words + 1])
    expected = unit(reader.sentence(name) if variant == "lvis" else reader.words(tokens)[1])
    assert host.projection(8).out_features == words * WIDTH
    assert host.embed(tokens.reshape(1, -1))[0].numpy() == approx(expected, abs=1e-5)
    assert host.embed_names([name])[0].numpy() == approx(expected, abs=1e-5)


def test_training_drops_half_the_words_but_never_all(build, reader):
    host, projected = build("baron").train(), torch.randn(1000, 4 * WIDTH, requires_grad=True)
    vectors = host.embed(projected)
    vectors[:, 0].sum().backward()
    kept = projected.grad.reshape(-1, 4, WIDTH).any(2)
    assert (kept.sum(1).bincount() / 1000).tolist() == approx([0, 5 / 16, 6 / 16, 4 / 16, 1 / 16], abs=0.04)
    assert kept.any(1).all() and kept.float().mean(0).tolist() == approx([33 / 64] * 4, abs=0.05)
    for row in range(5):
        words = projected[row].detach().reshape(4, WIDTH)[kept[row]]
        assert vectors[row].tolist() == approx(unit(reader.words(words)[1]), abs=1e-5)


def test_a_region_s_place_in_its_bag_is_added_to_its_words(build, reader):
    host, box, frame = build("baron"), [20, 10, 60, 30], [20, 10, 120, 90]
    regions, codes = FakeRegions([[]], width=4 * WIDTH), []
    torch.nn.init.normal_(host.positions.weight, std=0.02)
    for corners, place in [(box, (0.2, 0.125, 0.4, 0.25)), (frame, (0.5, 0.5, 1, 1))]:
        angles = [2 * math.pi * value / 10_000 ** (step / 4) for value in place for step in range(4)]
        code = torch.tensor([wave(angle) for angle in angles for wave in (math.sin, math.cos)])
        codes.append((regions.feature(0, corners) + host.positions(code)).reshape(4, WIDTH))
    sentences = host.read_bags(regions, [as_boxes([box, frame])], [torch.arange(2)], 2)
    assert sentences.frames.tolist() == [frame]
    for vector, rows in zip(sentences.vectors, sentences.token_rows.reshape(2, 2), strict=True):
        assert vector.tolist() == approx(reader.words(torch.cat([codes[row] for row in rows]))[0].tolist(), abs=1e-4)


@pytest.mark.parametrize(("variant", "bag_scale", "region_scale"), [("coco", 30, 50), ("lvis", 20, 30)])
def test_bags_learn_their_crops_and_regions_their_patches(build, reader, tiny_clips, variant, bag_scale, region_scale):
    host = build("baron", variant, teacher=pin(tiny_clips["vit"]), precision="float32")
    earlier = [[], [], [], []]
    for photos in ([7, 8], [8, 9]):
        # One seed is an annotation, and the other a proposal.
        regions = FakeRegions([[SEEDS[1]]] * 2, [[0.8], [0.9]], width=4 * WIDTH)
        group = Group([target([SEEDS[0]], photo=photos[0]), target(photo=photos[1])])
        sentences, crops, tokens, pooled = now = [[], [], [], []]
        for image, photo in enumerate(photos):
            for bag in ([SEEDS[image]], [SEEDS[image], NEIGHBOURS[image]]):
                left, right = min(box[0] for box in bag), max(box[2] for box in bag)
                crop = host.teacher.crop(regions.pixels[image], torch.tensor([left, 0.0, right, 100]))
                (whole,), (patches,) = host.teacher.embed_patches([crop])
                crops.append((whole, (image, bag), photo))
                for order in permutations(bag):
                    vector, _, words = read(reader, regions, image, order)
                    sentences.append((vector, (image, bag), photo))
                    for box, own in zip(order, words.split(4), strict=True):
                        tokens.append((mean(map(unit, own)), (image, box), photo))
                        sides = [(x - left) / (right - left) for x in box[::2]]
                        pooled.append((pool(patches, *sides), (image, box), photo))
        expected = {
            "bags": info_nce(sentences, crops, earlier[:2], bag_scale),
            "bag_regions": 0.1 * info_nce(tokens, pooled, earlier[2:], region_scale),
        }
        assert numbers(host.further_losses(regions, group, None)) == approx(expected, rel=1e-4)
        end_step(host)
        earlier = now


@pytest.mark.parametrize(("variant", "top", "bags"), [("coco", 300, 3), ("lvis", 500, 6)])
def test_seeds_come_from_the_best_proposals_and_each_has_its_bags(build, tiny_clips, variant, top, bags):
    host = build("baron", variant, teacher=pin(tiny_clips["vit"]))
    thin, last, too_late = [0, 0, 100, 5], [60, 40, 80, 60], [140, 40, 160, 60]
    regions = FakeRegions([[*[thin] * (top - 1), last, too_late]], [[0.9] * (top + 1)], width=4 * WIDTH)
    host.further_losses(regions, Group([target()]), None)
    end_step(host)
    assert len(host.bag_contrast.teachers.vectors) == bags
    assert host.further_losses(FakeRegions([[thin]]), Group([target()]), None) == {}


def test_a_lone_bag_has_no_loss_and_a_finite_gradient(build, tiny_clips):
    host = build("baron", teacher=pin(tiny_clips["vit"]))
    loss = sum(host.further_losses(FakeRegions([[WHOLE]], width=4 * WIDTH), Group([target([WHOLE])]), None).values())
    loss.backward()
    assert loss.item() == 0 and host.positions.weight.grad.isfinite().all()


def test_an_image_s_bag_learns_all_its_captions(build, reader):
    host, sentences, captions = build("baron", captioned=True), [], []
    steps = [{7: ("a cat", "a cat on a mat"), 8: ("a bus",)}, {8: ("a red bus", "traffic"), 9: ("the sea",)}]
    for step in steps:
        regions = FakeRegions([SEEDS] * 2, [[0.9, 0.8], [0.2, 0.1]], width=4 * WIDTH)
        for image, (photo, texts) in enumerate(step.items()):
            sentences += [(read(reader, regions, image, order)[0], photo) for order in permutations([SEEDS[0], WHOLE])]
            captions += [(reader.sentence(text), photo) for text in texts]
        halves = []
        for queries, keys in [(sentences, captions), (captions, sentences)]:
            rows = [(softmax([30 * cosine(query, key) for key, _ in keys]), photo) for query, photo in queries]
            own = [[row[column] for column, key in enumerate(keys) if key[1] == photo] for row, photo in rows]
            halves.append(mean(mean(-math.log(chance) for chance in chances) for chances in own))
        group = Group([target(captions=texts, photo=photo) for photo, texts in step.items()], weak=True)
        assert numbers(host.further_losses(regions, group, None)) == approx({"caption": 10 * mean(halves)}, rel=1e-4)
        end_step(host)
    assert host.further_losses(regions, Group([target()] * 2, weak=True), None) == {}


@pytest.mark.parametrize(("objects", "length"), [(2, 3), (20, 11)])
def test_a_caption_s_bag_has_up_to_ten_proposals_and_the_image_in_four_orders(build, objects, length):
    host, boxes = build("baron", captioned=True), [[x, y, x + 20, y + 20] for x in range(0, 200, 20) for y in (0, 50)]
    regions = FakeRegions([boxes[:objects]], [[0.9] * objects], width=4 * WIDTH)
    host.further_losses(regions, Group([target(captions=("a crowd",))], weak=True), None)
    end_step(host)
    assert len(regions.features) == length and (0, 0, *WHOLE) in regions.features
    assert len(host.contrast.students.vectors.unique(dim=0)) == 4


def test_memory_changes_between_steps_and_keeps_the_last_1024_in_the_order_of_the_groups(build):
    memory = build("baron").bag_contrast.students
    for group, photos in [(1, torch.arange(600, 1200)), (0, torch.arange(600))]:
        memory.offer(group, (photos[:, None] * torch.ones(WIDTH)).requires_grad_(), photos)
    assert len(memory.vectors) == 0
    for _ in range(2):
        memory.commit()
        assert memory.photos.tolist() == memory.vectors[:, 0].tolist() == list(range(1200 - 1024, 1200))
    assert not memory.vectors.requires_grad
