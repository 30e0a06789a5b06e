"""The networks against the libraries' own, with real weights, and the sampling of regions."""

from dataclasses import replace

import numpy as np
import open_clip
import pytest
import safetensors.torch
import timm
import torch
from detectron2.layers import paste_masks_in_image
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from torch.testing import assert_close
from torchvision.ops import box_iou, roi_align
from torchvision.transforms.v2.functional import normalize, pil_to_tensor

from bfdet_ray.config.detector import IMAGENET_WEIGHTS
from bfdet_ray.config.labelling import CLIP_RESNET
from bfdet_ray.data.augment import View
from bfdet_ray.data.images import Photo
from bfdet_ray.data.masks import pasted
from bfdet_ray.detectors.detectron.backbones import resnet
from bfdet_ray.detectors.detectron.box_losses import IGNORED, label_boxes, mask_targets
from bfdet_ray.detectors.detectron.c4_heads import Res5Head
from bfdet_ray.detectors.detectron.detector import TwoStageDetector
from bfdet_ray.detectors.detectron.regions import IMAGENET
from bfdet_ray.detectors.origin import find_origin
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.hub import pin
from bfdet_ray.training.samples import make_targets, with_masks

WHOLE = [torch.tensor([[0.0, 0, 224, 224]])]
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def pixels(photos):
    return pil_to_tensor(Image.open(photos / "chelsea.png").resize((224, 224)))


def pretrained(backbone, architecture):
    model = timm.create_model(architecture)
    tensors = safetensors.torch.load_file(f"{pin(IMAGENET_WEIGHTS[backbone]).folder}/model.safetensors")
    assert not model.load_state_dict(tensors, strict=False).missing_keys
    return model.eval()


def test_resnet50_c4_computes_timms_features(small, pixels):
    features = find_origin(small("faster_rcnn_c4", "base", "detector.backbone=resnet50")).build().features([pixels])
    expected = pretrained("resnet50", "resnet50").forward_features(normalize(pixels / 255, **IMAGENET)[None])
    assert_close(features.pool(WHOLE), expected, atol=1e-3, rtol=1e-3)


def test_swin_computes_timms_features(small, pixels):
    swin = find_origin(small("centernet2", "base", "detector.backbone=swin_t")).build().network.backbone.bottom_up
    # At 448 pixels every stage shifts its windows, as all must for a detector's images.
    images, model = torch.randn(1, 3, 448, 448), pretrained("swin_t", "swin_tiny_patch4_window7_224")
    model.set_input_size((448, 448), window_size=(7, 7))
    model.norm = torch.nn.LayerNorm(768)
    assert_close(swin(images)["res5"], model.forward_features(images).permute(0, 3, 1, 2), atol=1e-3, rtol=1e-3)
    assert swin(torch.randn(1, 3, 96, 160))["res3"].shape == (1, 192, 12, 20)


def test_an_untrained_clip_c4_reads_a_whole_image_as_clip_does(small, pixels):
    detector = find_origin(small("clip_c4", "regionclip", f"detector.clip={CLIP_RESNET}")).build()
    clip = open_clip.create_model(f"local-dir:{pin(CLIP_RESNET).folder}").eval()
    expected = clip.encode_image(
        normalize(pixels / 255, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)[None]
    )
    vector = next(detector.features([pixels]).cascade(WHOLE))
    assert_close(vector, expected, atol=1e-3, rtol=1e-3)
    assert (vector @ detector.embed_names(["bus", "cat"]).T).argmax() == 1


@pytest.mark.parametrize("stride_in_1x1", [False, True])
def test_opening_res5_before_the_pooling_changes_nothing(small, stride_in_1x1):
    blueprint = find_origin(small("faster_rcnn_c4", "base")).blueprint
    _, res5 = resnet(replace(blueprint, backbone="resnet50", stride_in_1x1=stride_in_1x1), ["res4"])
    for name, buffer in res5.named_buffers():
        buffer.uniform_(0.5, 1) if "var" in name else buffer.normal_(0, 0.5)
    maps, boxes = torch.randn(2, 1024, 6, 9), [torch.tensor([[3.0, 9, 70, 50]]), torch.tensor([[-60.0, 0, 200, 99]])]
    expected = res5(roi_align(maps, boxes, 14, 1 / 16, aligned=True))
    assert_close(Res5Head(res5).reader(maps)(boxes), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_nothing_on_a_pseudo_box_is_background_or_an_object(small, seed):
    torch.manual_seed(seed)
    corners = torch.rand(4000, 2) * 200
    boxes = torch.cat([corners, corners + 40 + torch.rand(4000, 2) * 60], dim=1)
    known, pseudo = [{"box": [0, 0, 70, 70], "class": 1}], [{"box": [120, 120, 200, 200], "class": 5}]
    target = make_targets(View((0, 0, 300, 300)), known, pseudo, [])
    on_pseudo, on_known = box_iou(boxes, target.pseudo_boxes)[:, 0], box_iou(boxes, target.boxes)[:, 0]
    classes, _ = label_boxes(boxes, target, 0.5, 3)
    assert classes.tolist() == torch.where(on_known >= 0.5, 1, torch.where(on_pseudo > 0.5, IGNORED, 3)).tolist()
    assert (classes == IGNORED).any()
    rpn = find_origin(small("faster_rcnn_c4", "base")).build().network.proposer
    objects, background, wanted = rpn.sample(boxes, target)
    assert on_pseudo[torch.cat([objects, background])].max() <= 0.3 and (wanted == target.boxes).all()


@pytest.mark.parametrize("augment", ["jitter", "large_jitter"])
def test_mask_targets_follow_the_pixels(augment):
    random, triangle, checked = np.random.default_rng(0), [40, 30, 260, 60, 90, 190], 0
    known = [{"box": [40, 30, 260, 190], "class": 0, "segmentation": str([triangle])}]
    ImageDraw.Draw(image := Image.new("RGB", (300, 200))).polygon(triangle, "white")
    for _ in range(30):
        view = View.draw(augment, image.size, random)
        target = with_masks(make_targets(view, known, [], []), view, known)
        if len(target.boxes):
            seen = view.image(Photo(image, image.size))
            box = target.boxes[0] * seen.width / view.size[0]
            expected = np.asarray(seen.convert("L").resize((28, 28), box=box.tolist())) > 127
            assert (
                mask_targets(target.masks, target.mask_boxes, target.boxes, 28)[0].numpy() != expected
            ).mean() < 0.03
            checked += 1
    assert checked > 20


def test_a_mask_is_pasted_as_detectron2_does():
    torch.manual_seed(0)
    corners = torch.rand(30, 2) * 100
    boxes, masks = torch.cat([corners, corners + 1 + torch.rand(30, 2) * 150], dim=1), torch.rand(30, 28, 28)
    for mask, box, expected in zip(masks, boxes, paste_masks_in_image(masks, boxes, (150, 200)), strict=True):
        found = coco_masks.decode({"size": [150, 200], "counts": pasted(mask.numpy(), box.tolist(), (200, 150))})
        assert (found != expected.numpy()).sum() <= 1


def test_no_strided_convolution_sees_a_map_one_cell_wide(small):
    """Its weight gradient would be garbage on a CPU in bfloat16."""
    features = find_origin(small("centernet2", "base")).build().features([torch.zeros(3, 200, 9, dtype=torch.uint8)])
    assert features.maps["p6"].shape[3] == 2


def test_weights_of_another_shape_are_refused_by_setting(small, tmp_path):
    find_origin(small("faster_rcnn_c4", "base")).build().save(str(tmp_path))
    find_origin(small("faster_rcnn_c4", "detic", f"detector.weights={tmp_path}", "detector.rois=64")).build()
    for settings, problem in {
        ("faster_rcnn_c4", "base", "detector.masks=true"): r"detector\.masks=False",
        ("centernet2", "base"): r"detector\.kind=faster_rcnn_c4",
        ("faster_rcnn_c4", "baron"): r"detector\.host=base",
    }.items():
        with pytest.raises(BFDetError, match=problem):
            find_origin(small(*settings, f"detector.weights={tmp_path}"))


def test_a_c4_detector_lends_its_proposer(small, tmp_path):
    lender = find_origin(small("faster_rcnn_c4", "base", "seed=1")).build()
    lender.save(str(tmp_path))
    network = find_origin(small("clip_c4", "regionclip", f"detector.proposer={tmp_path}")).build().network
    assert network.blueprint.frozen_proposer
    TwoStageDetector(network).save(str(tmp_path))
    assert (
        find_origin(small("clip_c4", "regionclip", f"detector.weights={tmp_path}"))
        .build()
        .network.blueprint.frozen_proposer
    )
    assert_close(network.proposer.state_dict(), lender.network.proposer.state_dict())
    assert_close(network.proposer_backbone.state_dict(), lender.network.backbone.state_dict())
