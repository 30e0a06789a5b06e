import open_clip
import torch
from torch.testing import assert_close
from torchvision.transforms.v2.functional import normalize

from bfdet_ray.vlm.clip import Clip


def test_patches_are_the_last_tokens_normed_and_projected_as_the_image_s_own_is(tiny_clips):
    torch.manual_seed(0)
    clip, crops, tokens = Clip(tiny_clips["vit"], "float32"), torch.randint(256, (2, 3, 224, 224)).byte(), []
    pixels = normalize(crops / 255, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD).to(clip.device)
    with clip.model.visual.ln_post.register_forward_hook(lambda _, __, normed: tokens.append(normed)):
        expected = clip.model.encode_image(pixels)
    wholes, patches = clip.embed_patches(list(crops))
    assert_close(wholes, expected)
    for row, column in [(0, 0), (1, 5), (6, 2)]:
        assert_close(patches[:, :, row, column], tokens[0][:, 1 + 7 * row + column] @ clip.model.visual.proj)
