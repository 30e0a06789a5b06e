import json
from pathlib import Path

import pytest
import safetensors.torch
import skimage.data
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from bfdet_ray.detectors import load_detector, owl
from bfdet_ray.detectors.lessons import Course, Group, Targets, Totals
from bfdet_ray.detectors.linears import can_pack
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.hub import pin
from tests.tiny import REAL_OWL, SIDE, tiny_owl

CAT = Image.fromarray(skimage.data.chelsea())
NAMES = ["cat", "traffic light", "eye"]
COURSE = Course(NAMES[:2], NAMES[2:])


@pytest.fixture(scope="module", params=["owlvit", "owlv2"])
def folder(request, tmp_path_factory):
    return tiny_owl(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def detector(folder):
    return load(folder)


def load(folder):
    return load_detector("owl", str(folder), "float32").cpu()


def features(detector, *images):
    return detector.features(torch.stack([detector.preprocess(image) for image in images]))


def compare_with_transformers(detector, folder, image):
    """Features are rounded to float16 as the cache holds them, which sets the tolerances."""
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(NAMES, padding=True, return_tensors="pt")
    with torch.no_grad():
        output = model(**tokens, **processor(image, return_tensors="pt"))
    [expected] = processor.post_process_object_detection(output, threshold=-1, target_sizes=[image.size[::-1]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owl, "TEMPLATES", ["{}"])
        names = detector.embed_names(NAMES)
    ours = features(detector, image)
    [proposals] = detector.propose(ours, [image.size])
    assert_close(proposals.logits(names), output.logits[0], atol=0.02, rtol=0)
    assert_close(
        proposals.boxes, expected["boxes"].clamp(min=0).minimum(torch.tensor(image.size * 2)), atol=0.2, rtol=0
    )
    return ours


@pytest.mark.parametrize("size", [(SIDE, SIDE), (SIDE, 50), (40, SIDE)], ids=["square", "wide", "tall"])
def test_boxes_and_logits_equal_transformers_own(detector, folder, size):
    compare_with_transformers(detector, folder, CAT.resize(size))


def test_a_large_photo_is_shrunk_almost_as_transformers_does(detector):
    # OWLv2's own processor blurs before it shrinks, where we use an antialiased resize.
    expected = detector.processor(CAT, do_normalize=False, return_tensors="pt")["pixel_values"][0] * 255
    assert (detector.preprocess(CAT) - expected).abs().mean() < 1


def test_the_real_model_equals_transformers_own_and_finds_the_cat():
    folder = pin(REAL_OWL).folder
    detector = load(folder)
    ours = compare_with_transformers(detector, folder, CAT)
    [(boxes, scores, classes, _)] = detector.detect(ours, [CAT.size], detector.vocabulary(["dog", "Cat", "bus"]))
    assert classes[0] == 1
    assert (boxes[0, 2:] - boxes[0, :2]).prod() > CAT.width * CAT.height / 2
    assert scores.tolist() == sorted(scores.tolist(), reverse=True)


def test_the_likeliest_boxes_are_the_first_of_all_of_them(detector):
    images = [CAT, CAT.rotate(90, expand=True)]
    given = features(detector, *images), [image.size for image in images]
    for every, few in zip(detector.propose(*given), detector.propose(*given, 5), strict=True):
        assert_close(vars(few), vars(every[every.objectness.topk(5).indices]), atol=1e-3, rtol=0)


def test_a_frozen_tower_gives_the_features_of_one_in_training_and_follows_its_changes(folder, monkeypatch):
    monkeypatch.setattr(owl, "PACK_AFTER", 0)
    detector = load_detector("owl", str(folder), "mixed").cpu()
    keys, tower = list(detector.state_dict()), detector.towers.vision_model
    before = features(detector, CAT)
    tower.requires_grad_().encoder.layers[0].mlp.fc2.weight.data.mul_(3)
    trained = features(detector, CAT)
    assert trained.requires_grad and not torch.allclose(trained, before, atol=0.1)
    tower.requires_grad_(False)
    assert_close(features(detector, CAT), trained, atol=0.05, rtol=0)
    assert list(detector.state_dict()) == keys


@pytest.mark.skipif(not can_pack(torch.device("cpu")), reason="needs an x86 CPU")
def test_8_bit_layers_are_near_float32_from_the_first_photo_on(monkeypatch):
    folder = pin(REAL_OWL).folder
    monkeypatch.setattr(owl, "has_bfloat16", lambda _: False)
    exact, mixed = load(folder), load_detector("owl", str(folder), "mixed").cpu()
    assert not mixed.hurry()  # So `fast` keeps its features for training.
    expected, first = features(exact, CAT).float(), features(mixed, CAT)
    errors = (first - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert 0 < errors.median() < 0.03
    monkeypatch.setattr(owl, "PACK_AFTER", 0)
    assert torch.equal(features(mixed, CAT), first)


@pytest.mark.skipif(not can_pack(torch.device("cpu")), reason="needs an x86 CPU")
def test_another_checkpoint_has_8_bit_layers_only_in_a_hurry(folder):
    detector = load_detector("owl", str(folder), "mixed").cpu()
    before = features(detector, CAT)
    assert detector.hurry()
    after = features(detector, CAT)
    assert not torch.equal(after, before)
    assert_close(after, before, atol=0.1, rtol=0)


def test_an_images_boxes_do_not_depend_on_its_batch(detector):
    images = [CAT, CAT.rotate(90, expand=True)]
    together = detector.propose(features(detector, *images), [image.size for image in images])
    for image, proposals in zip(images, together, strict=True):
        assert_close(
            proposals.boxes, detector.propose(features(detector, image), [image.size])[0].boxes, atol=0.1, rtol=0
        )


def test_a_names_vector_depends_on_its_key_alone(detector, monkeypatch):
    alone = detector.embed_names(["hot dog"])
    monkeypatch.setattr(owl, "TEXT_BATCH", 4)
    vectors = detector.embed_names(["very " * 30 + "long", "Hot_Dog", "hot dog<|endoftext|>"])
    assert_close(vectors[1], alone[0])
    assert_close(vectors.norm(dim=1), torch.ones(3))
    assert not torch.allclose(vectors[2], alone[0], atol=1e-3)


def test_training_lowers_the_loss_and_what_was_learnt_is_saved(folder, tmp_path):
    detector = load(folder)
    names, frozen = detector.embed_names(NAMES), features(detector, CAT)
    known, pseudo = torch.tensor([[[20.0, 30, 200, 250]], [[300, 20, 400, 120]]])
    target = Targets(CAT.size, known, torch.tensor([0]), torch.zeros(0, 4), pseudo, torch.tensor([2]))
    optimiser = torch.optim.Adam(
        [weight.requires_grad_() for group, _ in detector.begin(COURSE)[0] for weight in group], 1e-2
    )
    totals = []
    for _ in range(15):
        losses, embeddings, classes = detector.losses(frozen, Group([target]), names, Totals(1, 1))
        totals.append(sum(losses.values()))
        optimiser.zero_grad()
        totals[-1].backward()
        optimiser.step()
    assert totals[-1] < totals[0] / 2
    assert (embeddings.shape, embeddings.requires_grad, classes.tolist()) == ((1, names.shape[1]), True, [2])

    detector.save(str(tmp_path))
    loaded = load(tmp_path)
    assert_close(
        loaded.detect(features(loaded, CAT), [CAT.size], loaded.vocabulary(NAMES)),
        detector.detect(frozen, [CAT.size], detector.vocabulary(NAMES)),
    )
    assert not {file.suffix for file in tmp_path.iterdir()} - {".json", ".txt", ".safetensors"}


def test_the_image_tower_can_train_and_text_vectors_cannot(folder):
    detector = load(folder)
    expected = features(detector, CAT)
    heads, backbone = (
        {weight for group, _ in detector.begin(COURSE)[0] for weight in group},
        set(detector.begin(COURSE)[1]),
    )
    assert heads.isdisjoint(backbone) and (heads | backbone).isdisjoint(detector.towers.text_model.parameters())
    for weight in backbone:
        weight.requires_grad_()
    trainable = features(detector, CAT)
    assert_close(trainable, expected)
    trainable[..., 0].float().sum().backward()
    assert detector.towers.vision_model.embeddings.patch_embedding.weight.grad.any()


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(BFDetError, match=r"not an OWL-ViT or OWLv2 checkpoint.*llama"):
        load(tmp_path)


@pytest.mark.parametrize("damage", [{}, {"box_head.dense2.bias": torch.zeros(5)}], ids=["missing", "mis-shaped"])
def test_a_checkpoint_with_a_wrong_tensor_is_refused(folder, tmp_path, damage):
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    del tensors["box_head.dense2.bias"]
    safetensors.torch.save_file(tensors | damage, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes(Path(folder, "config.json").read_bytes())
    with pytest.raises(BFDetError, match=r"1 missing or mis-shaped tensors, such as box_head\.dense2\.bias"):
        load(tmp_path)
