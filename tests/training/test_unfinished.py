from functools import partial

import pytest

from bfdet_ray import BFDetError, load_config
from bfdet_ray.runtime import storage
from bfdet_ray.training.unfinished import STATE_FILE, check_resumable, in_progress


def settings(output, *more):
    return load_config(None, [f"output={output}", "data.images=photos", "data.val_annotations=a.json", *more])


def interrupt(output, base):
    """Leaves an unfinished run, and gives the function that makes its settings, with any changes."""
    with pytest.raises(KeyboardInterrupt), in_progress(settings(output), f"{output}/checkpoints/key", base):
        storage.write_bytes(f"{output}/checkpoints/key/1/{STATE_FILE}", b"state")
        raise KeyboardInterrupt
    return partial(settings, output)


@pytest.mark.parametrize("base", [False, True])
def test_another_validation_set_is_refused_by_name_before_any_work(tmp_path, base):
    config = interrupt(tmp_path, base)
    check_resumable(config("train.workers=2"))
    for key in ("data.val_annotations", "data.val_images"):
        with pytest.raises(BFDetError, match=rf"{key} was .*decides which photos are trained on"):
            check_resumable(config(f"{key}=other"))


@pytest.mark.parametrize("key", ["train.tau", "label.min_score", "llm.temperature"])
def test_a_setting_of_the_second_training_binds_it_and_not_the_base(tmp_path, key):
    check_resumable(interrupt(tmp_path / "base", base=True)(f"{key}=0.123"))
    with pytest.raises(BFDetError, match=rf"{key} was .*, and is 0.123"):
        check_resumable(interrupt(tmp_path / "second", base=False)(f"{key}=0.123"))


def test_changed_inputs_are_refused_until_the_run_is_finished(tmp_path):
    config = interrupt(tmp_path, base=False)()

    def train(key):
        with in_progress(config, f"{tmp_path}/checkpoints/{key}", base=False):
            pass

    with pytest.raises(BFDetError, match="labels or models have changed"):
        train("other")
    train("key")
    train("other")
