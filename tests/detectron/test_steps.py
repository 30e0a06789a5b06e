"""Every pairing of a detector and a host, on one worker and on two."""

import io
import math
from dataclasses import replace

import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks

from bfdet_ray.data.images import load_photo
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.features import feature_batches
from bfdet_ray.errors import BFDetError
from tests.detectron.small import PAIRINGS, small_job
from tests.detectron.workers import second_gradients, work

HOST_LOSSES = {
    ("faster_rcnn_c4", "detic"): {"max_size", "caption"},
    ("centernet2", "detic"): {"max_size"},
    ("faster_rcnn_c4", "vldet"): {"matching", "caption"},
    ("centernet2", "vldet"): {"matching", "caption"},
    ("faster_rcnn_c4", "baron"): {"caption"},
    ("mask_rcnn_fpn", "baron"): {"bags", "bag_regions"},
    ("mask_rcnn_fpn", "vild"): {"distillation"},
}


@pytest.fixture(scope="module")
def on_two_workers(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    jobs = {pairing: small_job(small(*pairing)) for pairing in PAIRINGS}
    torch.multiprocessing.spawn(work, (jobs, folder), nprocs=2)
    return lambda pairing: torch.load(folder / "-".join(pairing))


@pytest.fixture
def one_thread():
    """As the workers have. Other rounding could reorder proposals, and other regions would then be sampled."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("pairing", PAIRINGS, ids="-".join)
def test_one_worker_and_two_give_the_same_losses_and_gradients(small, on_two_workers, one_thread, pairing):
    losses, gradients = second_gradients(small_job(small(*pairing)))
    expected = {"total", "bfdet", "class", "pseudo_class", "box", *HOST_LOSSES.get(pairing, ())}
    expected |= set() if pairing[0] == "clip_c4" else {"objectness", "pseudo_objectness", "proposal_box"}
    assert set(losses) == expected | (set() if pairing[0].endswith("c4") else {"mask"})
    assert all(0 < loss < math.inf for loss in losses.values())
    their_losses, theirs = on_two_workers(pairing)
    assert their_losses == pytest.approx(losses, rel=1e-5)
    assert gradients.norm() > 0.1
    assert (theirs - gradients).abs().max() < 1e-4 and (theirs - gradients).norm() < 1e-5 * gradients.norm()


@pytest.mark.parametrize("pairing", [each for each in PAIRINGS if each[1] not in ("base", "vldet")], ids="-".join)
def test_a_trained_detector_is_saved_whole_and_takes_any_vocabulary(small, photos, tmp_path, pairing):
    settings = "precision=mixed", "detector.masks=true", "detector.variant=lvis", "train.augment=large_jitter"
    learner, batches = small_job(small(*pairing, *settings)).start()
    text = [each.clone() for each in learner.detector.network.host.text.parameters()]
    assert math.isfinite(learner.step(0, batches.share(0))["total"])
    learner.finish()
    assert all(map(torch.equal, text, learner.detector.network.host.text.parameters()))
    learner.detector.save(str(tmp_path))
    image, found = Image.open(photos / "chelsea.png"), []
    for detector in (learner.detector, load_detector(pairing[0], str(tmp_path))):
        with torch.no_grad():
            features = detector.features([detector.preprocess(image)])
            found += detector.detect(features, [image.size], detector.vocabulary(["owl", "person"], ["person"]), 5)
            [proposals] = detector.propose(features, [image.size], 3)
            assert not len(detector.detect(features, [image.size], detector.vocabulary(["owl"]), 5, 99)[0].masks)
        assert 1 <= len(proposals.boxes) <= 3 and (proposals.boxes <= torch.tensor(image.size * 2) + 1e-3).all()
    torch.testing.assert_close(found[0][:3], found[1][:3], rtol=0, atol=0)
    assert found[0].masks == found[1].masks and len(found[0].masks) == len(found[0].boxes)
    assert all(coco_masks.decode({"size": [300, 451], "counts": each}).shape == (300, 451) for each in found[0].masks)


def test_a_resumed_run_equals_an_unbroken_one_with_its_queues(small):
    job = small_job(small("mask_rcnn_fpn", "baron", "train.batch_size=2"))
    (first, batches), (second, _) = job.start(), job.start()
    first.step(0, batches.share(0))
    second.load_state_dict(torch.load(_saved(first.state_dict()), weights_only=True))
    assert len(second.memories[0].vectors) > 0
    for step in (1, 2):
        assert first.step(step, batches.share(step)) == second.step(step, batches.share(step))


def _saved(state):
    torch.save(state, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("kind", ["faster_rcnn_c4", "centernet2", "mask_rcnn_fpn"])
def test_a_batch_without_any_box_takes_a_step(small, kind):
    learner, batches = small_job(small(kind, "base")).start()
    [batch, *_] = batches.share(0)
    [target] = batch.group.targets
    fields = (
        "boxes",
        "classes",
        "pseudo_boxes",
        "pseudo_classes",
        "mask_boxes",
        *["masks"] * (target.masks is not None),
    )
    empty = replace(target, **{name: getattr(target, name)[:0] for name in fields})
    losses = learner.step(0, [replace(batch, group=replace(batch.group, targets=[empty]))])
    assert losses["class"] > 0 and losses["objectness"] > 0 and losses["box"] == losses["bfdet"] == 0
    crowded = replace(empty, crowds=torch.tensor([[-1e4, -1e4, 1e4, 1e4]]))
    assert learner.step(1, [replace(batch, group=replace(batch.group, targets=[crowded]))])["total"] == 0


def test_a_photos_results_do_not_depend_on_its_neighbours(small, photos):
    detector = small_job(small("centernet2", "base")).open_detector()
    seen = [load_photo(f"{photos}/{name}.png") for name in ("coffee", "coffee", "astronaut", "chelsea")]

    def scores(size):
        batches = feature_batches(detector, None, [{}] * 4, seen, size)
        return [features.dense.logits[0][image] for _, features in batches for image in range(len(features.sizes))]

    torch.testing.assert_close(scores(4), scores(1), atol=1e-4, rtol=0)


def test_a_separate_proposer_learns_only_with_the_base_detector(small):
    job = small_job(small("clip_c4", "regionclip"))
    for base in (True, False):
        learner, _ = replace(job, course=replace(job.course, base=base)).start()
        trained = {
            name.split(".")[0] for name, each in learner.detector.network.named_parameters() if each.requires_grad
        }
        assert trained == {"backbone", "stages", *["proposer", "proposer_backbone"] * base}


@pytest.mark.parametrize("kind", ["faster_rcnn_c4", "centernet2"])
def test_divergence_is_named(small, kind):
    learner, batches = small_job(small(kind, "vldet")).start()
    learner.parameters[-1].data.fill_(math.nan)
    with pytest.raises(BFDetError, match=r"diverged at step 4.*train\.rate"):
        learner.step(3, batches.share(3))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("pairing", PAIRINGS, ids="-".join)
def test_it_trains_on_a_gpu(small, pairing):
    learner, batches = small_job(small(*pairing, "precision=mixed")).start()
    assert learner.detector.device.type == "cuda"
    assert all(math.isfinite(learner.step(step, batches.share(step))["total"]) for step in range(2))
