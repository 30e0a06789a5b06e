"""Tiny random checkpoints, for tests that need a model's shape and not its knowledge."""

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
