import copy
from dataclasses import replace

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from benchmarks.gpu.made import write_owl
from bfdet_ray.config import TrainConfig, load_config
from bfdet_ray.data.augment import View
from bfdet_ray.detectors import load_detector
from bfdet_ray.detectors.features import FeatureCache, Input
from bfdet_ray.detectors.lessons import Course, Group
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime.hub import pin
from bfdet_ray.training.samples import make_targets
from bfdet_ray.training.step import Batch, Learner, Sample, rate_factor
from tests.tiny import REAL_OWL

COFFEE = Image.fromarray(skimage.data.coffee())
NAMES = ["spoon", "fork", "cup", "saucer"]


def batch(detector, cache=None, empty=False):
    known, pseudo = [{"box": [324, 66, 426, 326], "class": 0}], [{"box": [170, 16, 410, 306], "class": 2}]
    targets = make_targets(View((0, 0, *COFFEE.size)), *([[], []] if empty else [known, pseudo]), [])
    record = {"file_name": "coffee.png", "stamp": "1", "position": 0}
    sample = Sample("coffee.png", Input.fetch(cache, record, False, lambda: detector.preprocess(COFFEE)), targets)
    return [Batch([sample], Group([targets]))]


def learner(folder, annotated=True, steps=6, **settings):
    return Learner(
        load_detector("owl", folder), Course(NAMES[:2], NAMES[2:], annotated=annotated), TrainConfig(**settings), steps
    )


def train(one, steps, cache=None):
    return [one.step(step, batch(one.detector, cache)) for step in steps]


def changed(one, steps=2):
    """The parts of the model that training changes."""
    before = copy.deepcopy(one.detector.model.state_dict())
    losses = train(one, range(steps))
    names = [name for name, weight in one.detector.model.state_dict().items() if not torch.equal(weight, before[name])]
    return {name.removeprefix("owlvit.").split(".")[0] for name in names}, losses


def test_cached_and_uncached_training_give_the_same_loss(tmp_path):
    folder, cache = pin(REAL_OWL).folder, FeatureCache(str(tmp_path), 10**9, 1)
    cached = learner(folder)
    assert train(cached, range(3), cache) == train(learner(folder), range(3))
    assert batch(cached.detector, cache)[0].samples[0].input.pixels is None


def test_scope_all_trains_the_real_image_tower_and_never_the_text_tower():
    parts, losses = changed(learner(pin(REAL_OWL).folder, scope="all"), steps=3)
    assert parts == {"vision_model", "layer_norm", "class_head", "box_head"}
    assert losses[-1]["total"] < losses[0]["total"]


def test_the_heads_train_alone_and_boxes_only_on_annotations(tiny):
    assert changed(learner(tiny))[0] == {"class_head", "box_head"}
    assert changed(learner(tiny, annotated=False))[0] == {"class_head"}


def test_the_total_is_eq_15(tiny):
    [losses] = train(learner(tiny, bfdet_weight=0.5), [0])
    assert losses["bfdet"] > 0
    assert losses.pop("total") == pytest.approx(0.5 * losses.pop("bfdet") + sum(losses.values()))


def test_the_weight_scales_each_loss_on_pseudo_labels_and_no_other(tiny):
    def losses(weight):
        one = learner(tiny, bfdet_weight=weight)
        owls = one.detector.losses

        def with_objectness(*arguments):
            """As a detector with a proposer has."""
            result = owls(*arguments)
            result.own["pseudo_objectness"] = torch.tensor(2.0)
            return result

        one.detector.losses = with_objectness
        return {name: loss for name, loss in train(one, [0])[0].items() if name != "total"}

    whole = losses(1)
    assert losses(0.25) == pytest.approx(whole | {"pseudo_class": whole["pseudo_class"] / 4, "pseudo_objectness": 0.5})


def test_a_batch_without_any_box_takes_a_step(tiny):
    one = learner(tiny)
    losses = one.step(0, batch(one.detector, empty=True))
    assert losses["class"] > 0 and losses["bfdet"] == losses["l1"] == 0


@pytest.mark.parametrize("stop", np.random.default_rng(0).permutation(5)[:3] + 1)
def test_a_resumed_run_equals_an_unbroken_one(tiny, stop):
    first, second = learner(tiny), learner(tiny)
    losses = train(first, range(stop))
    second.load_state_dict(first.state_dict())
    assert losses + train(second, range(stop, 6)) == train(learner(tiny), range(6))


def test_the_saved_model_keeps_what_was_learned_about_each_name(tiny, tmp_path):
    one = learner(tiny)
    before = one.detector.embed_names([*NAMES, "cat"])
    train(one, range(3))
    one.finish()
    one.detector.save(str(tmp_path))
    after = load_detector("owl", str(tmp_path)).embed_names(["Spoon", *NAMES[1:], "cat"])
    assert one.offsets.abs().min() > 0
    torch.testing.assert_close(after, before + torch.cat([one.offsets.detach(), torch.zeros_like(before[4:])]))


def test_divergence_names_the_step_and_the_images(tiny):
    one = learner(tiny)
    one.detector.model.class_head.dense0.weight.data.fill_(torch.nan)
    with pytest.raises(BFDetError, match=r"step 4.*coffee\.png"):
        train(one, [1, 2, 3])


def test_one_bad_batch_is_skipped(tiny):
    one, [bad] = learner(tiny), batch(load_detector("owl", tiny))
    before = copy.deepcopy(one.parameters)
    poisoned = replace(bad.samples[0], input=Input(torch.full((36, 32), torch.nan).half()))
    assert one.step(0, [replace(bad, samples=[poisoned])]) == {"skipped": 1}
    assert all(map(torch.equal, before, one.parameters)) and train(one, [1])[0]["total"] > 0


def test_the_paper_has_l_bfdet_alone(tiny):
    assert "pseudo_class" in train(learner(tiny), [0])[0]
    assert set(train(learner(tiny, pseudo_losses=False), [0])[0]) == {"total", "bfdet", "class", "l1", "giou"}


def test_the_rate_warms_up_and_decays():
    assert [rate_factor(step, 100, TrainConfig()) for step in (0, 4, 50, 100)] == pytest.approx([0.1, 0.5, 0.5, 0])
    assert rate_factor(0, 1, TrainConfig()) == 1


def test_the_papers_schedule_drops_after_6000_and_8000_steps():
    train = load_config("configs/ov_coco/base.yaml").train
    factors = [rate_factor(step, train.steps, train) for step in (499, 999, 5999, 6000, 7999, 8000)]
    assert factors == pytest.approx([0.5, 1, 1, 0.1, 0.1, 0.01])


@pytest.mark.parametrize(("optimiser", "rate"), [("sgd", 0.25), ("adamw", 0.5)])
def test_the_rate_follows_the_batch(tiny, optimiser, rate):
    assert learner(tiny, optimiser=optimiser, rate=1, rate_batch=32, batch_size=8).peak_rates[1] == rate


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_whole_model_trains_on_a_gpu(tmp_path):
    one = learner(write_owl(tmp_path, small=False), scope="all", rate=1e-5)
    losses = train(one, range(6))
    assert one.detector.device.type == "cuda" and losses[-1]["total"] < losses[0]["total"]
