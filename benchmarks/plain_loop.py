"""The baseline: OWL-ViT in the loop that a competent user writes with transformers.

One prompt a class, embedded once; float32; each box takes its best name; NMS at 0.4 within a name.

    python benchmarks/plain_loop.py IMAGES ANNOTATIONS.json NAMES.json OUTPUT.json
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from PIL import Image
from torchvision.ops import batched_nms, box_convert
from transformers import OwlViTForObjectDetection, OwlViTProcessor

CHECKPOINT = "google/owlvit-base-patch32"
MIN_SCORE = 0.01


@torch.inference_mode()
def label(folder: Path, images: Iterable[dict], names: list[str], checkpoint=CHECKPOINT, device="cpu") -> dict:
    processor = OwlViTProcessor.from_pretrained(checkpoint)
    model = OwlViTForObjectDetection.from_pretrained(checkpoint).to(device).eval()
    tokens = processor.tokenizer([f"a photo of a {name}" for name in names], padding=True, return_tensors="pt")
    queries = model.owlvit.get_text_features(**tokens.to(device)).pooler_output[None]
    annotations = []
    for record in images:
        image = Image.open(folder / record["file_name"]).convert("RGB")
        grid, _ = model.image_embedder(processor(images=image, return_tensors="pt").pixel_values.to(device))
        features = grid.flatten(1, 2)
        scores, classes = model.class_predictor(features, queries)[0][0].sigmoid().max(-1)
        boxes = box_convert(model.box_predictor(features, grid)[0], "cxcywh", "xyxy") * grid.new_tensor(image.size * 2)
        keep = batched_nms(boxes, scores, classes, 0.4)
        keep = keep[scores[keep] > MIN_SCORE]
        boxes = box_convert(boxes[keep], "xyxy", "xywh")
        for box, score, index in zip(boxes.tolist(), scores[keep].tolist(), classes[keep].tolist(), strict=True):
            annotations.append({"image_id": record["id"], "category_id": index, "bbox": box, "score": score})
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    return {"categories": categories, "annotations": annotations}


if __name__ == "__main__":
    folder, annotations, names, output = map(Path, sys.argv[1:])
    images = json.loads(annotations.read_bytes())["images"]
    output.write_text(json.dumps(label(folder, images, json.loads(names.read_bytes())) | {"images": images}))
