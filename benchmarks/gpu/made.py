"""Made-up photos, and checkpoints with random weights in the forms that the product opens."""

import json
from pathlib import Path

import numpy as np
import open_clip
import safetensors.torch
import torch
import transformers
from PIL import Image

PHOTOS, SIZE = 64, (640, 480)
# The side of a shrunk model's input.
SMALL_SIDE = 128


def write_photos(folder: Path) -> list[Path]:
    """Blurred noise with grain, which takes about as many bytes as a COCO photo."""
    random, files = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(PHOTOS)]
    for file in files:
        blurred = np.asarray(Image.fromarray(random.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize(SIZE))
        Image.fromarray((blurred + random.normal(0, 15, blurred.shape)).clip(0, 255).astype(np.uint8)).save(
            file, quality=90
        )
    return files


def write_owl(folder: Path, small: bool) -> str:
    """transformers' defaults are OWL-ViT B/32's. Its tokenizer is CLIP's, which open_clip ships."""
    shrunk = {"num_hidden_layers": 1} if small else {}
    vision = shrunk | ({"image_size": SMALL_SIDE} if small else {})
    model = transformers.OwlViTForObjectDetection(transformers.OwlViTConfig(text_config=shrunk, vision_config=vision))
    for name, module in model.named_modules():  # transformers' own initialisation saturates the heads.
        if "_head." in name and isinstance(module, torch.nn.Linear):
            module.reset_parameters()
    words, side = open_clip.SimpleTokenizer(), model.config.vision_config.image_size
    ends = {"bos_token": "<start_of_text>", "eos_token": "<end_of_text>", "unk_token": "<end_of_text>"}
    tokenizer = transformers.CLIPTokenizer(vocab=words.encoder, merges=list(words.bpe_ranks), pad_token="!", **ends)
    for part in (model, tokenizer, transformers.OwlViTImageProcessor(size={"height": side, "width": side})):
        part.save_pretrained(folder)
    return str(folder)


def write_clip(folder: Path, architecture: str, small: bool) -> str:
    settings = open_clip.get_model_config(architecture)
    if small:
        is_resnet = isinstance(settings["vision_cfg"]["layers"], list)
        settings["vision_cfg"] |= {"layers": [1] * 4, "width": 8} if is_resnet else {"layers": 1, "width": 64}
        settings["text_cfg"] |= {"layers": 1, "width": 64}
    folder.mkdir()
    safetensors.torch.save_file(open_clip.CLIP(**settings).state_dict(), folder / "open_clip_model.safetensors")
    statistics = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": settings, "preprocess_cfg": statistics}))
    return str(folder)
