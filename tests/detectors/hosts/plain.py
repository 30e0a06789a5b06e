"""Arithmetic one number at a time, open_clip's own text encoder, and a detector's stand-in."""

import math
from contextlib import nullcontext

import numpy as np
import open_clip
import torch

from bfdet_ray.detectors.lessons import Targets
from tests.tiny import WIDTH

KNOWN = ["cat", "dog", "cup"]
SIZE = (200, 100)
WHOLE = [0, 0, *SIZE]


def unit(vector):
    vector = np.array(vector.tolist())
    return vector / math.sqrt(sum(vector**2))


def cosine(one, other):
    return float(sum(unit(one) * unit(other)))


def sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


def bce(logit, positive):
    return -math.log(sigmoid(logit if positive else -logit))


def softmax(logits):
    return [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def units(count):
    return torch.nn.functional.normalize(torch.randn(count, WIDTH), dim=-1)


def as_boxes(rows):
    return torch.tensor(rows, dtype=torch.float32).reshape(-1, 4)


def target(boxes=(), **more):
    classes = torch.zeros(len(boxes), dtype=torch.long)
    return Targets(SIZE, as_boxes(boxes), classes, as_boxes([]), as_boxes([]), classes[:0], **more)


def numbers(losses):
    return {name: loss.item() for name, loss in losses.items()}


class Reader:
    """open_clip's `encode_text` at its full length of 77 tokens."""

    def __init__(self, folder):
        self.model = open_clip.create_model(f"local-dir:{folder}").eval().requires_grad_(False)
        self.tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")

    def sentence(self, text):
        return self.model.encode_text(self.tokenizer([text]))[0]

    def words(self, words):
        """For vectors [L, W] in place of a sentence's tokens: its vector, its raw end state, and each word's vector."""
        model, seen, end = self.model, [], len(words) + 1
        hooks = [
            model.token_embedding.register_forward_hook(
                lambda _, __, tokens: torch.cat([tokens[:, :1], words[None], tokens[:, end:]], dim=1)
            ),
            model.ln_final.register_forward_hook(lambda _, raw, normed: seen.extend([raw[0][0], normed[0]])),
        ]
        vector = self.sentence("x " * len(words))
        for hook in hooks:
            hook.remove()
        return vector, seen[0][end], seen[1][1:end] @ model.text_projection


class FakeRegions:
    """Each image has the given proposals, best first, and each box has a fixed random feature at each stage."""

    fast = nullcontext

    def __init__(self, proposals, objectness=None, width=WIDTH, stages=1):
        self.boxes, self.width, self.stages, self.features = proposals, width, stages, {}
        self.objectness = objectness or [[0.5] * len(each) for each in proposals]
        self.sizes = [SIZE] * len(proposals)
        self.pixels = [torch.randint(256, (3, *SIZE[::-1]), dtype=torch.uint8) for _ in proposals]

    def feature(self, image, box, stage=0):
        key = (image, stage, *(round(edge, 2) for edge in box))
        return self.features.setdefault(key, torch.randn(self.width) * 0.05)

    def proposals(self, most):
        return [as_boxes(each[:most]) for each in self.boxes], [torch.tensor(each[:most]) for each in self.objectness]

    def pool(self, boxes, stage=0):
        return torch.stack([self.feature(i, box, stage) for i, each in enumerate(boxes) for box in each.tolist()])

    def cascade(self, boxes):
        return (self.pool(boxes, stage) for stage in range(self.stages))
