import bfdet_ray
from bfdet_ray.data.images import load_photo
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.model_folder import publish_model
from tests.faults.store import BUCKET
from tests.shipping.conftest import CARD

ROOT = f"s3://{BUCKET}/predict"


def map_here(run, title, index, make_worker, folder):
    """Stands for Ray Data: the session's cluster started without this store's keys."""
    records = index.rows(0)
    loaded = [load_photo(f"{index.summary['images']}/{each['file_name']}") for each in records]
    return [make_worker()(0, records, loaded)], []


def test_the_model_the_photos_and_the_results_may_be_on_s3(store, tiny, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("bfdet_ray.runtime.shards.map_photos", map_here)
    publish_model(tiny, f"{ROOT}/model", CARD | {"kind": "owl"})
    expected = bfdet_ray.predict(f"{ROOT}/model", photos, min_score=0)
    for name in ("astronaut.png", "chelsea.png"):
        storage.write_bytes(f"{ROOT}/photos/{name}", (photos / name).read_bytes())
    for most in (3, 2):
        monkeypatch.setattr("bfdet_ray.prediction.MOST_WITHOUT_RAY", most)
        images, out = [f"{ROOT}/photos", photos / "coffee.png"], f"{ROOT}/out-{most}"
        assert bfdet_ray.predict(f"{ROOT}/model", images, None, 0, f"{out}/found.json", out) == expected
        assert set(storage.list_files(out)) == {"found.json", *(f"{name}.boxes.jpg" for name in expected)}
