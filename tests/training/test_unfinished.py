import pytest

from bfdet_ray import BFDetError, load_config
from bfdet_ray.runtime import storage
from bfdet_ray.training.unfinished import STATE_FILE, check_resumable, in_progress


@pytest.mark.parametrize("base", [False, True])
def test_another_validation_set_is_refused_by_name_before_any_work(tmp_path, base):
    def config(*more):
        return load_config(None, [f"output={tmp_path}", "data.images=photos", "data.val_annotations=a.json", *more])

    with pytest.raises(KeyboardInterrupt), in_progress(config(), f"{tmp_path}/checkpoints/key", base):
        storage.write_bytes(f"{tmp_path}/checkpoints/key/1/{STATE_FILE}", b"state")
        raise KeyboardInterrupt
    check_resumable(config("train.workers=2"))
    for key in ("data.val_annotations", "data.val_images"):
        with pytest.raises(BFDetError, match=rf"{key} was .*decides which photos are trained on"):
            check_resumable(config(f"{key}=other"))
