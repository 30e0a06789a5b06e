import copy
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from bfdet_ray import BFDetError, load_config
from bfdet_ray.config import TrainConfig
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.features import Input
from bfdet_ray.detectors.frozen_clip.geometry import distinct, paired_iou, tidy
from bfdet_ray.detectors.frozen_clip.likeness import GAIN, along_axes
from bfdet_ray.detectors.frozen_clip.proposer import PyramidProposer
from bfdet_ray.detectors.lessons import Course, Group, Targets
from bfdet_ray.detectors.origin import find_origin
from bfdet_ray.runtime import storage
from bfdet_ray.training.step import Batch, Learner, Sample

NONE, NO_CLASSES = torch.zeros(0, 4), torch.zeros(0, dtype=torch.long)
EMPTY = Targets((1, 1), NONE, NO_CLASSES, NONE, NONE, NO_CLASSES)


def build(*settings):
    given = ["data.images=x", "data.annotations=y", "detector.kind=frozen_clip", "detector.channels=32", *settings]
    return find_origin(load_config(None, given)).build()


@pytest.fixture
def small(tiny_clips):
    return build(f"detector.clip={tiny_clips['resnet']}", "detector.image_size=64", "precision=float32")


@pytest.mark.parametrize("seed", range(5))
def test_geometry_agrees_with_torchvision(seed):
    torch.manual_seed(seed)
    boxes, scores = tidy(torch.rand(2, 30, 4) * 1.4 - 0.2), torch.rand(2, 30)
    assert boxes.min() >= 0 and boxes.max() <= 1 and (boxes[..., 2:] > boxes[..., :2]).all()
    overlaps = box_iou(boxes[0], boxes[0])
    torch.testing.assert_close(paired_iou(boxes[0, :, None], boxes[0]), overlaps)
    free = [
        row
        for row in scores[0].argsort(descending=True).tolist()
        if not (overlaps[row, scores[0] > scores[0, row]] > 0.3).any()
    ]
    assert distinct(boxes, scores, 0.3, 30)[0].tolist()[: len(free)] == free


def test_a_cell_sees_its_row_and_then_its_column():
    look = torch.randn(1, 4, 4, 5)
    seen = along_axes(look, 1)[0, 0, 2]
    near = [GAIN * look[0, 0, 2] @ look[0, y, x] for y, x in ((0, 1), (0, 2), (0, 3), (0, 2), (1, 2))]
    torch.testing.assert_close(seen, torch.tensor([*near[:3], -1, *near[3:]]))


def test_pseudo_boxes_crowds_and_likely_objects_are_not_background():
    proposer, box = PyramidProposer([8] * 3, 32, 64), torch.tensor([[0.0, 0, 0.5, 0.5]])
    inside = ((proposer.places[:, :2] < 0.5).all(1) & (proposer.places[:, 3] == 0)).float()

    def pushed(target, doubt):
        logits = torch.zeros(len(inside), requires_grad=True)
        proposer.losses(logits, box.expand(len(inside), 4), target, doubt)["objectness"].backward()
        return (logits.grad > 0).float()

    assert pushed(EMPTY, 0 * inside).all()
    for target, doubt in ((replace(EMPTY, pseudo_boxes=box), 0), (replace(EMPTY, crowds=box), 0), (EMPTY, 1)):
        assert torch.equal(pushed(target, doubt * inside), 1 - inside)


@pytest.mark.parametrize("pseudo", [0, 2])
def test_no_box_is_regressed_on_a_pseudo_box_and_an_empty_photo_trains(small, pseudo):
    target = replace(EMPTY, pseudo_boxes=tidy(torch.rand(pseudo, 4)), pseudo_classes=torch.ones(pseudo).long())
    samples = [Sample("", Input(pixels=torch.randint(256, (3, 64, 64)).byte()), each) for each in (target, EMPTY)]
    learner = Learner(small, Course(["person"], ["cat"]), TrainConfig(), 2)
    losses = learner.step(0, [Batch(samples, Group([target, EMPTY]))])
    assert losses["box"] == losses["proposal_box"] == losses["quality"] == 0 and 0 < losses["total"] < 1000
    assert (losses["bfdet"] > 0) == (losses["pseudo_objectness"] > 0) == bool(pseudo)


def test_a_saved_model_detects_the_same_and_a_batch_changes_nothing(small, photos, tmp_path):
    small.save(str(tmp_path))
    again, images = load_detector("frozen_clip", str(tmp_path), "float32"), [Image.open(f) for f in photos.iterdir()]

    def detect(detector, images):
        features = detector.features([detector.preprocess(each) for each in images])
        return detector.detect(
            features, [each.size for each in images], detector.vocabulary(["cat", "cup"], ["cup"]), 5
        )

    torch.testing.assert_close(detect(again, images)[0][:3], detect(small, images[:1])[0][:3], atol=0.05, rtol=0)


@pytest.mark.parametrize("base", [False, True])
def test_the_base_head_is_kept_through_training_and_saving_and_has_half_the_say(small, base, tmp_path):
    pixels, box = torch.randint(256, (1, 3, 64, 64)).byte(), tidy(torch.rand(1, 4))
    target, start = replace(EMPTY, boxes=box, classes=torch.tensor([0])), copy.deepcopy(small.region_head)
    learner = Learner(small, Course(["person"], base=base), TrainConfig(rate=0.01), 3)
    for step in range(3):
        learner.step(step, [Batch([Sample("", Input(pixels=pixels[0]), target)], Group([target]))])
    learner.finish()
    small.save(str(tmp_path))
    again = load_detector("frozen_clip", str(tmp_path), "float32")
    again.merges = False

    def scores():
        return again.scored_boxes(pixels, again.vocabulary(["person", "cat"]))[1]

    both, again.base_head = scores(), None
    trained, again.region_head = scores(), start
    assert not torch.allclose(trained, scores())
    torch.testing.assert_close(both, trained if base else (trained * scores()).sqrt())


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("train.scope=all", "heads alone"),
        ("detector.masks=true", "does not apply"),
        ("detector.image_size=100", "32"),
        ("detector.clip={vit}", "not a ResNet"),
    ],
)
def test_what_it_cannot_do_is_refused(tiny_clips, setting, cause):
    with pytest.raises(BFDetError, match=cause):
        build(setting.format(**tiny_clips))


def test_on_real_clip_it_learns_known_boxes_and_a_name_from_a_pseudo_box(photos):
    detector, names = build("detector.image_size=256", "detector.rois=16"), ["person", "cup", "zzz"]
    boxes = {"astronaut.png": [20, 15, 365, 510], "coffee.png": [170, 16, 410, 306], "chelsea.png": [0, 0, 440, 298]}
    samples = []
    for column, (file, box) in enumerate(boxes.items()):
        image, own = Image.open(photos / file), (torch.tensor([box]).float(), torch.tensor([column]))
        target = (
            Targets(image.size, *own, NONE, NONE, NO_CLASSES)
            if column < 2
            else Targets(image.size, NONE, NO_CLASSES, NONE, *own)
        )
        samples.append(Sample(file, Input(detector.features([detector.preprocess(image)])[0]), target))
    learner = Learner(detector, Course(names[:2], names[2:]), TrainConfig(rate=3e-3), 100)
    for step in range(100):
        learner.step(step, [Batch(samples, Group([each.targets for each in samples]), step)])
    learner.finish()
    detector.merges = False
    with torch.no_grad():
        features = torch.stack([each.input.features for each in samples])
        found = detector.detect(features, [each.targets.size for each in samples], detector.vocabulary(names))
    assert [int(each.classes[0]) for each in found] == [0, 1, 2]
    overlaps = box_iou(torch.stack([each.boxes[0] for each in found]), torch.tensor(list(boxes.values()))).diagonal()
    assert overlaps[:2].min() > 0.7


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_and_detects_on_a_gpu(tiny_clips):
    detector, box = build(f"detector.clip={tiny_clips['resnet']}", "detector.image_size=64"), tidy(torch.rand(1, 4))
    target = Targets((1, 1), box, torch.tensor([0]), NONE, box / 2, torch.tensor([1]))
    sample = Sample("", Input(pixels=torch.randint(256, (3, 64, 64)).byte()), target)
    learner = Learner(detector, Course(["person"], ["cat"]), TrainConfig(), 2)
    assert learner.step(0, [Batch([sample], Group([target]))])["bfdet"] > 0 and detector.device.type == "cuda"
    with torch.no_grad():
        [found] = detector.eval().detect(
            detector.features([sample.input.pixels]), [(9, 9)], detector.vocabulary(["cat"])
        )
    assert found.boxes.max() <= 9


@pytest.mark.parametrize(
    ("learned_by", "settings", "refused"),
    [
        ("guided", [], True),
        ("imported", [], True),
        ("discover", [], False),
        ("guided", ["label.vocabulary=cat"], False),
    ],
)
def test_a_model_that_was_given_a_novel_name_cannot_start_a_discovery(
    tiny_clips, tmp_path, learned_by, settings, refused
):
    shape = [f"detector.clip={tiny_clips['resnet']}", "detector.image_size=64"]
    build(*shape).save_weights(str(tmp_path))
    card = {"kind": "frozen_clip", "mode": learned_by, "known": ["person"], "learned": ["cat"]}
    storage.write_json(f"{tmp_path}/bfdet.json", card)
    given = ["data.images=x", "data.annotations=y", "detector.kind=frozen_clip", "detector.channels=32"]
    config = load_config(None, [*given, *shape, f"detector.weights={tmp_path}", *settings])
    with pytest.raises(BFDetError, match="boxes of cat") if refused else nullcontext():
        assert find_origin(config, ["cat"]).weights
