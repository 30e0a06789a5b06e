"""Tiny random checkpoints, for tests that need a model's shape and not its knowledge."""

import json
from pathlib import Path

import open_clip
import safetensors.torch
import torch
import transformers

from bfdet_ray.runtime.hub import pin

REAL_OWL = "google/owlvit-base-patch32"
SIDE, PATCH, WIDTH = 96, 16, 32


def tiny_owl(folder, family="owlvit", seed=0):
    """Save an "owlvit" or "owlv2" checkpoint that gives 36 boxes an image, and return its folder as text."""
    prefix = {"owlvit": "OwlViT", "owlv2": "Owlv2"}[family]
    tokenizer = transformers.AutoTokenizer.from_pretrained(pin(REAL_OWL).folder)
    tower = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{prefix}Config")(
        text_config={**tower, "vocab_size": len(tokenizer)},
        vision_config={**tower, "image_size": SIDE, "patch_size": PATCH},
        projection_dim=WIDTH,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = getattr(transformers, f"{prefix}ForObjectDetection")(config)
        # transformers' own initialisation saturates the heads, which leaves every box empty or as large as the image.
        for name, module in model.named_modules():
            if "_head." in name and isinstance(module, torch.nn.Linear):
                module.reset_parameters()
    processor = getattr(transformers, f"{prefix}ImageProcessor")(size={"height": SIDE, "width": SIDE})
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return str(folder)


def tiny_clip(folder, resnet=False):
    """Save an open_clip checkpoint whose text space has WIDTH dimensions, and return its folder as text."""
    vision = {"layers": [1] * 4, "width": 8} if resnet else {"layers": 1, "width": 64, "patch_size": 32}
    settings = {
        "quick_gelu": True,
        "embed_dim": WIDTH,
        "vision_cfg": {"image_size": 224, **vision},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": WIDTH, "heads": 2, "layers": 2},
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        safetensors.torch.save_file(open_clip.CLIP(**settings).state_dict(), f"{folder}/open_clip_model.safetensors")
    statistics = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD}
    Path(folder, "open_clip_config.json").write_text(json.dumps({"model_cfg": settings, "preprocess_cfg": statistics}))
    return str(folder)
