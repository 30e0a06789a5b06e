import json
from pathlib import Path

import open_clip
import pytest
import torch
from torch.testing import assert_close

from bfdet_ray.vlm import text
from tests.tiny import WIDTH

SENTENCES = ["a photo of a zebra.", "", "a cat", "far too long " * 40, "a cat", "Café & bar"]


@pytest.fixture(scope="module")
def clip(tiny_clips):
    return open_clip.create_model(f"local-dir:{tiny_clips['vit']}").eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tower(tiny_clips, clip):
    tower = text.TextTower(json.loads(Path(tiny_clips["vit"], "open_clip_config.json").read_text())["model_cfg"])
    assert not tower.model.load_state_dict(clip.state_dict(), strict=False).missing_keys
    return tower


@pytest.mark.parametrize("batch", [2, 128])
def test_sentences_get_open_clip_s_vectors(clip, tower, monkeypatch, batch):
    monkeypatch.setattr(text, "BATCH", batch)
    assert_close(tower.embed(SENTENCES), clip.encode_text(open_clip.tokenize(SENTENCES), normalize=True))


def test_raw_vectors_are_what_enters_the_final_norm(clip, tower):
    tokens, states = open_clip.tokenize(SENTENCES), []
    with clip.ln_final.register_forward_pre_hook(lambda _, given: states.extend(given[0])):
        clip.encode_text(tokens)
    ends = [state[row.index(49407)] for state, row in zip(states, tokens.tolist(), strict=True)]
    assert_close(tower.embed(SENTENCES, raw=True), torch.stack([end / end.norm() for end in ends]))


def test_kept_words_are_read_as_the_sentence_that_they_make(clip, tower):
    words = clip.token_embedding(open_clip.tokenize(["a big red bus"] * 3)[:, 1:5]).requires_grad_()
    kept = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 1, 0]]).bool()
    ends, states = tower.read_words(words, kept)
    tokens = open_clip.tokenize(["a big red bus", "big bus", "red"])
    assert_close(tower.project(ends), clip.encode_text(tokens))
    whole = clip.transformer(clip.token_embedding(tokens) + clip.positional_embedding, attn_mask=clip.attn_mask)
    assert_close(states[kept], torch.cat([whole[0, 1:5], whole[1, 1:3], whole[2, 1:2]]))
    ends.square().sum().backward()
    assert words.grad.any(2).equal(kept)
    assert all(weight.grad is None for weight in tower.parameters())


def test_there_may_be_nothing_to_read(tower):
    ends, states = tower.read_words(torch.zeros(0, 4, WIDTH), torch.zeros(0, 4, dtype=torch.bool))
    assert tower.embed([]).shape == ends.shape == (0, WIDTH) and states.shape == (0, 4, WIDTH)
