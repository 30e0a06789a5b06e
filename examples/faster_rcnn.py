"""torchvision's Faster R-CNN, classifying against CLIP's text: `detector.kind=faster_rcnn:FasterRcnn`."""

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models import detection, get_model
from torchvision.ops import FrozenBatchNorm2d, clip_boxes_to_image, nms
from torchvision.transforms.functional import to_tensor

from bfdet_ray.detectors.plugin import Losses, PluginDetector, Proposals, has_area

SCALE, BIAS = 20.0, -4.0  # From a cosine to a logit.


class FasterRcnn(PluginDetector):
    def __init__(self, blueprint, precision):
        super().__init__(blueprint, precision)
        resnet = get_model(blueprint.backbone, norm_layer=FrozenBatchNorm2d)
        layers = {f"layer{level + 1}": str(level) for level in range(4)}
        widths = [resnet.fc.in_features // each for each in (8, 4, 2, 1)]
        self.rcnn = detection.FasterRCNN(
            detection.backbone_utils.BackboneWithFPN(resnet, layers, widths, blueprint.channels),
            box_predictor=nn.Linear(1024, self.text.output_width + 4 + 1),
            min_size=self.side,
            rpn_post_nms_top_n_test=blueprint.rois,
            box_batch_size_per_image=blueprint.rois,
        )
        self.rcnn.rpn.assign_targets_to_anchors = self.assign_anchors

    def load_backbone(self, tensors):
        self.rcnn.backbone.body.load_state_dict({key: each for key, each in tensors.items() if key[:3] != "fc."})

    def preprocess(self, image, side=None):
        return to_tensor(image)

    def features(self, pixels):
        images, _ = self.rcnn.transform([each.to(self.device) for each in pixels])
        return images, self.rcnn.backbone(images.tensors)

    def read(self, features, boxes):
        """For all the images' boxes: unit vectors in CLIP's space, corrections, and logits of being an object."""
        (images, maps), heads = features, self.rcnn.roi_heads
        outputs = heads.box_predictor(heads.box_head(heads.box_roi_pool(maps, boxes, images.image_sizes)))
        return F.normalize(outputs[:, :-5], dim=1), outputs[:, -5:-1], outputs[:, -1]

    def propose(self, features, sizes, most=None):
        rough, found = self.rcnn.rpn(*features)[0], []
        outputs = [each.split([len(boxes) for boxes in rough]) for each in self.read(features, rough)]
        seen = features[0].image_sizes  # Each is (height, width), and each of `sizes` is (width, height).
        for size, shape, start, vectors, moves, logit in zip(sizes, seen, rough, *outputs, strict=True):
            boxes = clip_boxes_to_image(self.rcnn.roi_heads.box_coder.decode_single(moves, start), shape)
            boxes = detection.transform.resize_boxes(boxes.where(has_area(boxes)[:, None], start), shape, size[::-1])
            scale, bias = torch.full_like(logit, SCALE), torch.full_like(logit, BIAS)
            found.append(Proposals(boxes, vectors, scale, bias, logit.sigmoid())[nms(boxes, logit, 0.7)[:most]])
        return found

    def begin(self, course):
        self.known = len(course.known)
        heads = nn.ModuleList([self.rcnn.backbone.fpn, self.rcnn.rpn, self.rcnn.roi_heads])
        return [(list(heads.parameters()), 1.0)], list(self.rcnn.backbone.body.parameters())

    def assign_anchors(self, anchors, targets):
        """As torchvision does, but an anchor on a pseudo-box or in a crowd is not background."""
        truth = [{"boxes": each.boxes} for each in targets]
        labels, boxes = detection.rpn.RegionProposalNetwork.assign_targets_to_anchors(self.rcnn.rpn, anchors, truth)
        for label, target, own in zip(labels, targets, anchors, strict=True):
            label[(label == 0) & target.excuses(own)] = -1
        return labels, boxes

    def losses(self, features, group, names, totals):
        sizes = features[0].image_sizes
        targets = [each.resized(size[::-1], self.device) for each, size in zip(group.targets, sizes, strict=True)]
        rough, losses = self.rcnn.rpn(*features, targets)
        truth = [{"boxes": each.boxes, "labels": each.classes + 1} for each in targets]
        boxes, _, labels, wanted = self.rcnn.roi_heads.select_training_samples(rough, truth)
        vectors, moves, objectness = self.read(features, boxes)
        labels = torch.cat(labels)
        found = labels > 0
        counted = found | ~torch.cat([each.excuses(own) for each, own in zip(targets, boxes, strict=True)])
        # Column 0 says that there is an object, and the others which known class it has.
        logits = torch.cat([objectness[:, None], SCALE * vectors @ names[: self.known].T + BIAS], dim=1)
        right = torch.cat([found[:, None], F.one_hot(labels, 1 + self.known)[:, 1:]], dim=1).float()
        errors = F.binary_cross_entropy_with_logits(logits, right, reduction="none")
        losses["class"] = errors[counted].sum() / len(labels)
        losses["box"] = (moves - torch.cat(wanted))[found].abs().sum() / len(labels)
        # The loop computes L_BFDet from the pseudo-boxes' vectors.
        regions = self.read(features, [each.pseudo_boxes for each in targets])[0]
        classes = torch.cat([each.pseudo_classes for each in targets])
        return Losses({name: loss * group.share for name, loss in losses.items()}, regions, classes)
