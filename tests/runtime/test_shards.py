import os
from functools import partial
from pathlib import Path

import pytest
import ray.data
import torch

from bfdet_ray import BFDetError, load_config
from bfdet_ray.config import ClusterConfig
from bfdet_ray.runtime.capacity import NOT_LLM
from bfdet_ray.runtime.cluster import is_private
from bfdet_ray.runtime.ray_data import _numbers
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.shards import map_shards, on_worker


def new_run(tmp_path, private, *settings):
    """One that is `private` takes the tests' cluster for its own."""
    run = Run(load_config(None, [f"output={tmp_path}/run", "data.images=photos", *settings]))
    run.is_private = private
    return run


@pytest.mark.parametrize("private", [False, True])
def test_a_stage_resumes_at_the_shard(cluster, tmp_path, private):
    def work(broken, shard):
        if shard == broken:
            raise BFDetError("cut short")
        with Path(tmp_path, "calls").open("a") as calls:
            calls.write(str(shard))
        return (shard, "done")

    index, folder = Stage("key", "", {"shard_sizes": [1] * 5}), str(tmp_path / "stage")
    with new_run(tmp_path, private) as run:
        with pytest.raises(BFDetError, match="cut short"):
            list(map_shards(run, "work", index, partial(work, 4), folder))
        finished = {file.stem[-1] for file in Path(folder).glob("*.json")}
        results = list(map_shards(run, "work", index, partial(work, None), folder))
    assert sorted(results) == [[shard, "done"] for shard in range(5)]
    assert finished and all((tmp_path / "calls").read_text().count(shard) == 1 for shard in finished)


@pytest.mark.parametrize(
    ("private", "photos", "gpu", "here"),
    [(True, 2000, False, True), (True, 2001, False, False), (False, 1, False, False), (True, 1, True, False)],
)
def test_only_a_small_job_on_private_cpus_stays_in_this_process(
    cluster, tmp_path, monkeypatch, private, photos, gpu, here
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpu)
    with new_run(tmp_path, private) as run:
        [process] = map_shards(run, "work", Stage("", "", {"shard_sizes": [photos]}), lambda _: os.getpid(), None)
        assert (process == os.getpid()) == here == ("cluster" not in vars(run))
        assert (on_worker(run, "work", os.getpid) == os.getpid()) == (private and not gpu)


@pytest.mark.parametrize("private", [False, True])
def test_a_failure_is_one_line_with_its_cause(cluster, tmp_path, private):
    with new_run(tmp_path, private) as run, pytest.raises(BFDetError, match=r"^work failed.*ZeroDivisionError"):
        list(map_shards(run, "work", Stage("", "", {"shard_sizes": [1]}), lambda shard: 1 / shard, None))
    assert not private or "1 / shard" in (tmp_path / "run/logs/traceback.txt").read_text()


@pytest.mark.parametrize(("quota", "threads"), [("max", 4), ("250000", 2), ("50000", 1), ("900000", 4)])
def test_this_process_keeps_to_a_containers_cpus(tmp_path, monkeypatch, request, quota, threads):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr("bfdet_ray.runtime.shards.CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    with new_run(tmp_path, True) as run:
        assert (on_worker(run, "work", torch.get_num_threads), torch.get_num_threads()) == (threads, 4)


def test_a_plug_in_never_runs_in_this_process_which_would_keep_its_old_code(cluster, tmp_path):
    with new_run(tmp_path, True, "detector.kind=examples.faster_rcnn:FasterRcnn", "data.annotations=a.json") as run:
        assert on_worker(run, "work", os.getpid) != os.getpid()


def test_a_joined_or_a_named_cluster_is_not_private(cluster, monkeypatch):
    assert not is_private(ClusterConfig())
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    assert is_private(ClusterConfig()) and not is_private(ClusterConfig(address="auto"))
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert not is_private(ClusterConfig())


def test_only_the_stages_own_datasets_avoid_the_llms_nodes(cluster):
    assert _numbers([0]).context.execution_options.label_selector == NOT_LLM
    assert not ray.data.DataContext.get_current().execution_options.label_selector
