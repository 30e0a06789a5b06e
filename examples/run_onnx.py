"""Run an exported detector with onnxruntime, numpy and Pillow alone: python run_onnx.py detector.onnx photo.jpg"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def detect(session, image):
    """Each object's name, score and box (x1, y1, x2, y2), best first."""
    card = json.loads(session.get_modelmeta().custom_metadata_map["bfdet"])
    image = ImageOps.exif_transpose(image).convert("RGB")
    size = np.array(image.size, np.float32)
    image.thumbnail((1280, 1280))
    if card["pad"]:
        image = image.crop((0, 0, max(image.size), max(image.size)))
    pixels = np.asarray(image.resize((card["side"], card["side"]), Image.Resampling[card["resample"]]))
    boxes, scores, classes = session.run(None, {"pixels": pixels, "size": size})
    return [(card["classes"][c], float(s), b.tolist()) for b, s, c in zip(boxes, scores, classes, strict=True)]


if __name__ == "__main__":
    for name, score, box in detect(onnxruntime.InferenceSession(sys.argv[1]), Image.open(sys.argv[2])):
        print(name, f"{score:.2f}", [round(edge) for edge in box])
