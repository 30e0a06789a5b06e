"""No real checkpoint is at hand: each is rebuilt from stock parts, and both networks look at the same pixels."""

import json
import sys
import types
from fractions import Fraction
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from detectron2.structures import Boxes, ImageList
from torch import nn
from torch.nn import functional as F
from torchvision.ops import clip_boxes_to_image, roi_align

from bfdet_ray.detectors.blueprint import Blueprint
from bfdet_ray.detectors.detectron.assembly import new_detector, open_detector
from bfdet_ray.detectors.detectron.regions import ImageRegions
from bfdet_ray.detectors.detectron.released import load_released, load_released_proposer
from bfdet_ray.detectors.detectron.released.checkpoint import read_checkpoint
from bfdet_ray.detectors.origin import Origin
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.hub import ModelFiles
from tests.detectron import released_models as theirs
from tests.tiny import WIDTH

PIXELS = torch.randint(256, (3, 64, 96), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
BOXES = torch.tensor([[4.0, 6, 50, 40], [30, 10, 90, 62]])


@pytest.fixture(autouse=True)
def repeatable():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


@pytest.fixture
def blueprint(tiny_clips):
    def make(kind, host, **changes):
        clip = tiny_clips["resnet" if kind == "clip_c4" else "vit"]
        settings = {"variant": "coco", "backbone": "resnet50", "masks": False, "image_size": 64, "rois": 512} | changes
        config = json.loads(Path(clip, "open_clip_config.json").read_text())
        return Blueprint(kind, host, clip=clip, channels=theirs.CHANNELS, clip_config=config, **settings)

    return make


@pytest.fixture
def saved(tmp_path):
    file = tmp_path / "released.pth"

    def save(content, **options):
        torch.save(content, file, **options)
        return ModelFiles(str(file), "0")

    yield save
    file.unlink(missing_ok=True)


def see(network, pixels=PIXELS):
    return ImageRegions(network.eval(), [pixels], "float32")


def assert_same(ours, expected):
    assert expected.std() > 0
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-4 * float(expected.abs().max()))


def assert_same_proposals(regions, model):
    images = ImageList(theirs.caffe_pixels(PIXELS), [(64, 96)])
    (expected,), _ = model.proposal_generator(images, model.backbone(images.tensor))
    (boxes,), (logits,) = regions.network.proposer.select(regions.dense, regions.sizes)
    assert_same(logits[:8], expected.objectness_logits[:8])
    assert_same(boxes[:8], expected.proposal_boxes.tensor[:8])


def assert_same_stages(regions, stages):
    """`stages` are their predictors, each with what gives it the features of boxes."""
    boxes = BOXES
    for (projected, (refined,)), (predictor, read) in zip(regions.steps([BOXES]), stages, strict=True):
        features = read([Boxes(boxes)])
        boxes = predictor.box2box_transform.apply_deltas(predictor.bbox_pred(features), boxes)
        boxes = clip_boxes_to_image(boxes, regions.sizes[0][::-1])
        assert_same(projected, predictor.cls_score.linear(features))
        assert_same(refined, boxes)


def test_detic_on_c4_computes_the_same(blueprint, saved):
    model = theirs.detic_c4()
    tensors = model.state_dict() | {"text_encoder.positional_embedding": torch.ones(77, 2)}
    files = saved({"model": tensors, "optimizer": {"state": {0: torch.ones(2)}}, "iteration": 89_999})
    regions = see(load_released(blueprint("faster_rcnn_c4", "detic"), files, False))
    maps, heads = model.backbone(theirs.caffe_pixels(PIXELS))["res4"], model.roi_heads
    assert_same(regions.maps["res4"], maps)
    assert_same_proposals(regions, model)
    assert_same_stages(regions, [(heads.box_predictor, lambda at: heads.res5(heads.pooler([maps], at)).mean((2, 3)))])


@pytest.mark.parametrize(("host", "backbone"), [("base", "resnet50"), ("vldet", "swin_t")])
def test_centernet2_computes_the_same(blueprint, saved, host, backbone):
    is_swin = backbone == "swin_t"
    model = theirs.detic_centernet2(theirs.Swin() if is_swin else theirs.TimmResNet())
    tensors = {theirs.detic_swin_name(name): tensor for name, tensor in model.state_dict().items()}
    if host == "vldet":
        tensors["roi_heads.box_predictor.2.cls_score.detection_weight"] = torch.ones(WIDTH, 1204)
        tensors["rn50_model.logit_scale"] = torch.ones(())
    # No level of Swin is then a whole number of windows, and each is more than one.
    pixels = torch.randint(256, (3, 256, 288), dtype=torch.uint8) if is_swin else PIXELS
    wanted = blueprint("centernet2", host, backbone=backbone, masks=True, variant="lvis")
    regions = see(load_released(wanted, saved({"model": tensors}), False), pixels)
    maps, head = model.backbone(theirs.rgb_pixels(pixels)), model.proposal_generator.centernet_head
    for level, name in enumerate(["p3", "p4", "p5", "p6", "p7"]):
        assert_same(regions.maps[name], maps[name])
        tower = head.bbox_tower(maps[name])
        torch.testing.assert_close(regions.dense.logits[level], head.agn_hm(tower).flatten(1), rtol=0, atol=1e-3)
        sides = F.relu(head.bbox_pred(tower) * head.scales[level].scale).flatten(2).mT
        torch.testing.assert_close(regions.dense.codes[level], sides, rtol=0, atol=1e-3)
    heads, levels = model.roi_heads, [maps[name] for name in ("p3", "p4", "p5")]
    readers = [lambda at, layers=layers: layers(heads.box_pooler(levels, at)) for layers in heads.box_head]
    assert_same_stages(regions, zip(heads.box_predictor, readers, strict=True))
    assert_same(regions.mask_logits([BOXES]), heads.mask_head.layers(heads.mask_pooler(levels, [Boxes(BOXES)]))[:, 0])


@pytest.mark.parametrize("settings", [theirs.C4, theirs.PYRAMID], ids=["coco", "lvis"])
def test_a_released_proposer_proposes_the_same(blueprint, saved, settings):
    model = theirs.as_if_trained(theirs.first_stage(settings))
    files = saved({"model": model.state_dict() | {"roi_heads.box_predictor.cls_score.weight": torch.ones(49, 2)}})
    assert_same_proposals(see(load_released_proposer(blueprint("clip_c4", "regionclip"), files, False)), model)


@pytest.mark.parametrize("variant", ["coco", "lvis"])
def test_regionclip_computes_the_same_and_is_saved_whole(blueprint, saved, tmp_path, variant):
    lvis = variant == "lvis"
    proposer = theirs.as_if_trained(theirs.first_stage(theirs.JITTERED if lvis else theirs.C4))
    model = theirs.regionclip(proposer, masks=lvis)
    wanted = blueprint("clip_c4", "regionclip", variant=variant, masks=lvis)
    files = saved({"model": model.state_dict()})
    detector = new_detector(Origin(wanted, ModelFiles(wanted.clip, "0"), files, None, None, False, 0, "float32")).cpu()
    if lvis:
        detector.save_weights(str(tmp_path))
        detector = open_detector(str(tmp_path))
    regions, clip = see(detector.network), model.backbone
    assert detector.network.blueprint.frozen_proposer
    assert_same_proposals(regions, proposer)
    pixels = theirs.rgb_pixels(PIXELS / 255, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    maps = clip.layer3(clip.layer2(clip.layer1(clip.stem(pixels))))
    pooled = clip.layer4(roi_align(maps, [BOXES], 14, 1 / 16, aligned=True))
    vectors, corrections = regions.read(detector.network.stages[0], [BOXES])
    assert_same(vectors, clip.attnpool(pooled))
    assert_same(corrections, model.roi_heads.box_predictor.bbox_pred(clip.attnpool(pooled)))
    if lvis:
        assert_same(regions.mask_logits([BOXES]), model.roi_heads.mask_head.layers(pooled)[:, 0])


def test_baron_computes_the_same(blueprint, saved):
    model = theirs.baron_c4()
    tensors, head, rpn = model.state_dict(), model.roi_head.bbox_head, model.rpn_head
    network = load_released(blueprint("faster_rcnn_c4", "baron"), saved({"meta": {}, "state_dict": tensors}), False)
    regions, maps = see(network), nn.Sequential(*model.backbone.children())(theirs.caffe_pixels(PIXELS))
    hidden = rpn.rpn_conv(maps).relu()
    assert_same(regions.dense.logits[0], rpn.rpn_cls(hidden).permute(0, 2, 3, 1).reshape(1, -1))
    assert_same(regions.dense.codes[0], rpn.rpn_reg(hidden).permute(0, 2, 3, 1).reshape(1, -1, 4))
    anchors = [
        [16 * scale / ratio**0.5, 16 * scale * ratio**0.5] for scale in (2, 4, 8, 16, 32) for ratio in (0.5, 1, 2)
    ]
    assert_same(regions.dense.places[0][:15], torch.cat([-torch.tensor(anchors), torch.tensor(anchors)], 1) / 2)
    features = model.roi_head.shared_head.layer4(roi_align(maps, [BOXES], 14, 1 / 16, aligned=True)).mean((2, 3))
    words, corrections = regions.read(network.stages[0], [BOXES])
    assert_same(words, head.fc_cls(features))
    assert_same(corrections, head.fc_reg(features))
    assert_same(network.host.background, head.bg_embedding(torch.ones(1)))

    captioned = {name: tensor for name, tensor in tensors.items() if "bg_embedding" not in name}
    captioned["roi_head.bbox_head.bg_embedding"] = torch.zeros(1, WIDTH)
    captioned["roi_head.bbox_head.cls_bias"] = torch.tensor([-17.0])
    network = load_released(blueprint("faster_rcnn_c4", "baron", captioned=True), saved(captioned), False)
    assert network.host.training_bias == -17


def test_each_fault_is_named_as_in_the_file(blueprint, saved):
    tensors = theirs.detic_centernet2(theirs.TimmResNet()).state_dict()
    del tensors["backbone.bottom_up.base.layer2.0.downsample.1.running_var"]
    tensors["roi_heads.box_predictor.0.cls_score.cls_bias"] = torch.ones(1)
    tensors["proposal_generator.centernet_head.scales.3.scale"] = torch.ones(2)
    with pytest.raises(BFDetError) as refusal:
        load_released(blueprint("centernet2", "detic", masks=True), saved({"model": tensors}), False)
    assert "1 missing (backbone.bottom_up.base.layer2.0.downsample.1.running_var)" in str(refusal.value)
    assert "1 unexpected (roi_heads.box_predictor.0.cls_score.cls_bias)" in str(refusal.value)
    assert "1 mis-shaped (proposal_generator.centernet_head.scales.3.scale is [2], not [1])" in str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "host", "changes", "names", "message"),
    [
        ("mask_rcnn_fpn", "baron", {}, [], "FPN model has other heads"),
        ("mask_rcnn_fpn", "base", {}, [], "no checkpoint was released for the host base on mask_rcnn_fpn"),
        ("faster_rcnn_c4", "baron", {}, ["neck.a", "roi_head.bbox_head.a"], "is BARON's FPN model"),
        ("faster_rcnn_c4", "baron", {}, ["roi_head.bbox_head.cls_bias"], "set data.captions"),
        ("faster_rcnn_c4", "baron", {"captioned": True}, ["roi_head.bbox_head.bg_embedding.bias"], "captions unset"),
        ("faster_rcnn_c4", "baron", {"variant": "lvis"}, ["roi_head.bbox_head.a"], "detector.variant=coco"),
        ("clip_c4", "regionclip", {}, ["backbone.attnpool.a", "teacher_backbone.a"], "only pretrained"),
    ],
)
def test_a_model_that_cannot_be_held_is_refused(blueprint, saved, kind, host, changes, names, message):
    with pytest.raises(BFDetError, match=message):
        load_released(blueprint(kind, host, **changes), saved({"model": dict.fromkeys(names, torch.ones(1))}), False)


@pytest.mark.parametrize("zipped", [True, False])
def test_training_logs_need_neither_trust_nor_mmengine(saved, monkeypatch, zipped):
    module = types.ModuleType("mmengine.logging.history_buffer")
    exec("class HistoryBuffer:\n def mean(self): pass", vars(module))
    log = module.HistoryBuffer()
    vars(log).update(_log_history=np.arange(3.0), statistics_methods={"mean": module.HistoryBuffer.mean})
    content = {"state_dict": {"a": torch.ones(2)}, "meta": {"seed": np.int64(1)}, "message_hub": {"loss": log}}
    with monkeypatch.context() as patch:
        for name in ("mmengine", "mmengine.logging", module.__name__):
            patch.setitem(sys.modules, name, module)
        files = saved(content, _use_new_zipfile_serialization=zipped)
    assert list(read_checkpoint(files.source, False).tensors) == ["a"]


def test_any_other_object_needs_trust(saved):
    files = saved({"model": {"a": torch.ones(2)}, "rate": Fraction(1, 50)})
    with pytest.raises(BFDetError, match=r"fractions\.Fraction.*detector\.trust_pickle=true.*runs any code"):
        read_checkpoint(files.source, False)
    assert list(read_checkpoint(files.source, True).tensors) == ["a"]


@pytest.mark.parametrize("trust", [False, True])
def test_a_damaged_file_is_not_blamed_on_trust(saved, trust):
    file = Path(saved({"model": {"a": torch.ones(200)}}).source)
    for content in (file.read_bytes()[:-300], b"", b"<html>Quota exceeded</html>"):
        file.write_bytes(content)
        with pytest.raises(BFDetError, match="is damaged"):
            read_checkpoint(str(file), trust)
    file.unlink()
    with pytest.raises(BFDetError, match="cannot read"):
        read_checkpoint(str(file), trust)


@pytest.mark.parametrize(
    ("content", "message"), [(torch.ones(48, 2), "no named tensors"), ({"epoch": 3}, "epoch is not a named tensor")]
)
def test_a_file_of_something_else_is_refused(saved, content, message):
    with pytest.raises(BFDetError, match=message):
        read_checkpoint(saved(content).source, False)
