"""The strict track's baseline: CLIP on two crops of each of a photo's 100 proposals, in one batch.

A box's score is the root of its objectness times its best name's probability; NMS at 0.4 within a name. A box that
repeats one of a record's known `boxes` (x, y, width, height) is dropped, by the product's rule.
"""

from collections.abc import Iterable
from pathlib import Path

import open_clip
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_convert, clip_boxes_to_image

from bfdet_ray.method.matching import repeats
from bfdet_ray.method.regions import expand
from bfdet_ray.runtime.devices import autocast

PROPOSALS, CROP_SIZES = 100, (1.0, 1.5)


@torch.no_grad()
def label(folder: Path, images: Iterable[dict], names: list[str], proposer, clip_folder: str, precision: str) -> dict:
    """`proposer` is one of the product's detectors."""
    device, source = proposer.device, f"local-dir:{clip_folder}"
    clip, _, prepare = open_clip.create_model_and_transforms(source, device=device, image_resize_mode="squash")
    tokens = open_clip.get_tokenizer(source)([f"a photo of a {name}." for name in names])
    texts, annotations = clip.eval().encode_text(tokens.to(device), normalize=True), []
    for record in images:
        image = Image.open(folder / record["file_name"]).convert("RGB")
        [found] = proposer.propose(proposer.features([proposer.preprocess(image)]), [image.size], PROPOSALS)
        grown = torch.cat([clip_boxes_to_image(expand(found.boxes, size), image.size[::-1]) for size in CROP_SIZES])
        windows = [(x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)) for x1, y1, x2, y2 in grown.round().int().tolist()]
        crops = torch.stack([prepare(image.crop(window)) for window in windows])
        with autocast(device, precision):
            vectors = clip.encode_image(crops.to(device), normalize=True)
        vectors = F.normalize(vectors.float().unflatten(0, (len(CROP_SIZES), -1)).sum(0), dim=-1)
        chances, classes = (100 * vectors @ texts.T).softmax(-1).max(-1)
        scores = (chances * found.objectness).sqrt()
        keep = batched_nms(found.boxes, scores, classes, 0.4)
        known = box_convert(found.boxes.new_tensor(record.get("boxes", [])).reshape(-1, 4), "xywh", "xyxy")
        keep = keep[~repeats(found.boxes[keep], known, known.new_zeros(len(keep), len(known), dtype=torch.bool))]
        boxes = box_convert(found.boxes[keep], "xyxy", "xywh")
        for box, score, index in zip(boxes.tolist(), scores[keep].tolist(), classes[keep].tolist(), strict=True):
            annotations.append({"image_id": record["id"], "category_id": index, "bbox": box, "score": score})
    return {"categories": [{"id": index, "name": name} for index, name in enumerate(names)], "annotations": annotations}
