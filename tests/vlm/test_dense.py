import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from bfdet_ray.config.labelling import CLIP_RESNET
from bfdet_ray.runtime.hub import pin
from bfdet_ray.vlm.clip import Clip
from bfdet_ray.vlm.dense import DenseClip
from bfdet_ray.vlm.grids import box_means, pool_grid


@pytest.mark.parametrize("seed", range(5))
def test_a_grid_on_cell_edges_is_average_pooling_and_a_small_one_interpolates(seed):
    torch.manual_seed(seed)
    maps, (x, y) = torch.randn(2, 12, 12, 3), torch.randint(0, 4, [2]).tolist()
    box = (torch.tensor([x, y, x + 8, y + 4]) / 12).expand(2, 1, 4)
    window = maps[:, y : y + 4, x : x + 8]
    torch.testing.assert_close(pool_grid(maps, box, 2)[:, 0], window.reshape(2, 2, 2, 2, 4, 3).mean((2, 4)))
    torch.testing.assert_close(box_means(maps, box)[:, 0], window.mean((1, 2)))
    point = torch.rand(2, 1, 1, 2)
    sampled = F.grid_sample(maps.permute(0, 3, 1, 2), 2 * point - 1, align_corners=False)[..., 0, 0]
    torch.testing.assert_close(box_means(maps, point[:, 0].repeat(1, 1, 2))[:, 0], sampled)


def test_the_maps_are_clips_own(tiny_clips):
    dense, plain = DenseClip(tiny_clips["resnet"], "float32", 64), Clip(tiny_clips["resnet"], "float32")
    pixels, visual = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8), plain.model.visual
    middle = visual.layer3(visual.layer2(visual.layer1(visual.stem(plain._normalised(pixels)))))
    maps = dense.maps(dense.features(pixels))
    for ours, theirs in ((maps.middle, middle), (maps.coarse, visual.layer4(middle))):
        torch.testing.assert_close(ours, theirs.permute(0, 2, 3, 1), atol=1e-3, rtol=2e-3)


def test_one_pass_names_each_half_of_a_photo(photos):
    clip, both = DenseClip(pin(CLIP_RESNET).folder), Image.new("RGB", (800, 400))
    for place, name in enumerate(("chelsea.png", "coffee.png")):
        both.paste(Image.open(photos / name).resize((400, 400)), (400 * place, 0))
    halves = torch.tensor([[[0, 0, 0.5, 1], [0.5, 0, 1, 1]]], device=clip.device)
    vectors = clip.embed_boxes(clip.maps(clip.features(clip.square(both)[None])), halves)[0].cpu()
    assert (vectors @ clip.embed_names(["dog", "cat", "cup", "bus"]).T).argmax(1).tolist() == [1, 2]
